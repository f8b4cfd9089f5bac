"""From what a pilot measured to the run's shares.

Epochs (`passes`) here are weighted by the learning rate: one at half the peak rate counts as half.
"""

import statistics
from collections.abc import Mapping

import numpy as np

from mixtune.config.training import Train
from mixtune.errors import UserError
from mixtune.mixing.calibration import Stages
from mixtune.mixing.rates import peak_share
from mixtune.mixing.samplers import listed
from mixtune.mixing.samplers.adaptive.findings import FILLER, LIKE, Finding, Verdict
from mixtune.mixing.samplers.adaptive.overfitting import DEFAULT_EPOCHS

_POINTS = 1000  # At which a long run's learning rate is looked up.
_FOR_SCORES = 2  # Times the epochs. Overconfidence raises a loss long before it costs right answers.
_FEW = 128  # Rows.
_TILTS = (0.65, 2.2)  # On the odds of a source of worth 1. Under a decaying rate they about cancel.
_UNEQUAL = 0.1
_SPARE = 1e-9  # The share of a source that is drawn only to make up for another's `max_epochs`.
_HEDGE = 0.25  # Worths are estimates. By this, one of 0.8 gets 41% of the rows of one of 1, and 0.5 gets 6%.
_AMOUNTS = np.geomspace(1e-9, 1, 600)  # At which a source's marginal worth is looked up.
_ROUNDS = 30
_TRIFLE = 0.01  # Of the rows of all that are no target.


def mean_rate(train: Train, steps: int) -> float:
    """The run's mean learning rate, over its peak."""
    rate, points = peak_share(train, steps), min(steps, _POINTS)
    return statistics.fmean(rate(1 + (2 * at + 1) * steps // (2 * points)) for at in range(points))


def allocate(
    findings: Mapping[str, Finding],
    rows: Mapping[str, int],
    total: float,
    by_score: bool,
    limits: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Shares of `total` weighted rows, for trained sources of so many `rows`. Some shares have `limits`."""
    worths = np.array(
        [[_worth(target, finding, name, rows) for name in rows] for target, finding in findings.items()]
    )
    measured = [finding.passes for finding in findings.values() if finding.passes]
    usual = min(DEFAULT_EPOCHS, statistics.geometric_mean(measured or [DEFAULT_EPOCHS]))
    passes = np.array([(name in findings and findings[name].passes) or usual for name in rows])
    passes *= _FOR_SCORES if by_score else 1
    sizes = np.array(list(rows.values())) / total
    most = np.array([(limits or {}).get(name, np.inf) for name in rows])
    if np.minimum(sizes * passes, most)[worths.any(0)].sum() < 1:  # What is known to be sound would overfit.
        guesses = [[each.guess(x) if x in each.sources else 0 for x in rows] for each in findings.values()]
        worths = np.maximum(worths, guesses)
    if most[worths.any(0)].sum() < 1 - 1e-9:  # Equal shares for all that may be sound are the safest rule.
        worths = np.maximum(worths, [FILLER * (not _is_wrong(name, findings)) for name in rows])
    if (room := most[worths.any(0)].sum()) < 1 - 1e-9:
        wrong = [name for name in rows if _is_wrong(name, findings)]
        raise UserError(
            f"sampler=adaptive found that the replies of {listed(wrong)} do not fit the target, and "
            + (
                f"max_epochs lets the others fill only {room:.0%} of the run. Train for less, or raise that."
                if room
                else "there is no other source. Check them with task=audit, or choose another sampler."
            )
        )
    amounts = dict(zip(rows, _best_amounts(worths, sizes, passes, most).tolist(), strict=True))
    trifle = _TRIFLE * max((amount for name, amount in amounts.items() if name not in findings), default=0)
    kept = {x: amount for x, amount in amounts.items() if x in findings or amount >= max(trifle, 1e-4)}
    spare = {
        name: _SPARE for name, is_usable in zip(rows, worths.max(0), strict=True) if is_usable and limits
    }
    return shares(spare | {name: amount for name, amount in kept.items() if amount})


def _is_wrong(name: str, findings: Mapping[str, Finding]) -> bool:
    verdicts = {each.verdict(name) for each in findings.values() if name in each.sources}
    return bool(verdicts & {Verdict.CONTRADICTS, Verdict.UNFIT}) and not any(
        _worth(x, each, name, {x: 1}) for x, each in findings.items()
    )


def stages(amounts: Mapping[str, float], findings: Mapping[str, Finding], steps: int) -> Stages:
    """What is worth most to a target grows in the second half of the run.

    It must not have the end to itself: a small target then overfits, and its helpers are forgotten."""
    worths = {
        x: max(each.worth(x) if x in each.sources else x == name for name, each in findings.items())
        for x in amounts
    }
    if steps < 2 or max(worths.values()) - min(worths.values()) < _UNEQUAL:
        return [(steps, dict(amounts))]
    ends = zip((steps // 2, steps), _TILTS, strict=True)
    return [
        (end, shares({x: amount * tilt ** worths[x] for x, amount in amounts.items()})) for end, tilt in ends
    ]


def _worth(target: str, finding: Finding, name: str, rows: Mapping[str, int]) -> float:
    if name not in finding.sources:
        return float(name == target)
    if target in rows or finding.worth(name):
        return finding.worth(name)
    # This target lives on other sources alone. The one that is its own may be too small for a verdict.
    is_helped = any(finding.verdict(other) is Verdict.HELPS for other in finding.sources)
    is_own = rows[name] <= _FEW and finding.sources[name].likeness > LIKE
    return finding.guess(name, boldly=not is_helped) if is_own or not is_helped else 0.0


def _best_amounts(worths: np.ndarray, sizes: np.ndarray, passes: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Each source's share of the weighted rows. `worths` is by target and source, and `sizes` are shares too.

    A target's loss falls with the logarithm of its useful rows. A row has its source's worth in the first
    epoch, which falls to 0 at `passes`, and does harm after that. The best rows of all sources are taken."""
    epochs, widths = _AMOUNTS / sizes[:, None], np.diff(np.minimum(_AMOUNTS, most[:, None]), prepend=0)
    fresh = 1 - np.log(epochs.clip(1)) / np.log(passes.clip(1.1))[:, None]
    hedged = fresh.clip(0) * _AMOUNTS**-_HEDGE
    useful = np.ones(len(worths))
    for _ in range(_ROUNDS if len(worths) > 1 else 1):
        demand = (worths / useful[:, None]).sum(0)[:, None]
        values = np.where(demand > 0, demand * hedged + np.sqrt(demand) * fresh.clip(max=0), -np.inf)
        order = np.argsort(-values, axis=None, kind="stable")
        filled = np.cumsum(widths.flat[order])
        taken = (values >= values.flat[order[np.searchsorted(filled, 1 - 1e-6)]]) * widths
        useful = np.sqrt(useful * (worths @ (taken * hedged).sum(1)).clip(1e-12))
    return taken.sum(1)


def shares(weights: Mapping[str, float]) -> dict[str, float]:
    """Without the sources of weight 0."""
    return {name: weight / sum(weights.values()) for name, weight in weights.items() if weight}
