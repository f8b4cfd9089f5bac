"""From what a pilot measured to the stages of the run.

Epochs (`passes`) here are weighted by the learning rate: one at half the peak rate counts as half.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Collection, Mapping

import numpy as np

from mixtune.mixing.calibration import Stages
from mixtune.mixing.caps import share_out

_POINTS = 1000  # At which a long run's learning rate is looked up.
_HELPER_EPOCHS = 2  # The most, while another source that helped has rows left.
_NOISE = 1.2  # Random letters have about 1.35 times the loss of prose, and shuffled words 1.8.
_HELPERS_WORTH = 0.05  # Of all helpers together, beside a target's first epoch.
# If the pilot cannot test a target, it assumes that overfitting starts after three epochs.
_DEFAULT_EPOCHS = 3.0  # distilgpt2 overfits after 2.3 to 5.5, on reviews, Spanish, chats and sums.
_HALF_TRUSTED = 400  # Measured on this many tokens, the estimate is often off by a half.
_BEYOND = 2
_BISECTION_STEPS = 60


@dataclasses.dataclass
class Finding:
    """What the pilot learnt of one target."""

    curve: list[tuple[float, float]]  # Its loss after so many epochs; empty if repeats were not tried.
    passes: float | None  # The epochs before it overfits; None if the run hardly repeats it.
    effects: dict[str, float]  # The fall of its loss in a trial on each other source.
    losses: dict[str, float] = dataclasses.field(default_factory=dict)  # Its own and theirs, untrained.


@dataclasses.dataclass(frozen=True)
class Run:
    rows: Mapping[str, int]  # Of the trained sources.
    steps: int
    batch_size: int
    rate: Callable[[int], float]  # A step's learning rate, over the peak.

    def tails(self) -> tuple[np.ndarray, np.ndarray]:
        """Some numbers of last steps, rising to all, and the weighted rows that those steps train on."""
        lengths = np.unique(np.linspace(0, self.steps, min(self.steps, _POINTS) + 1).round().astype(np.int64))
        middles = self.steps - (lengths[:-1] + lengths[1:] - 1) // 2
        rates = np.array([self.rate(step) for step in middles.tolist()])
        return lengths[1:], np.cumsum(rates * np.diff(lengths)) * self.batch_size

    @property
    def weighted_rows(self) -> float:
        return float(self.tails()[1][-1])


def epochs_before_overfitting(curve: list[tuple[float, float]], tokens: int) -> float:
    """From the loss curve. An estimate from few `tokens` is shrunk towards the default."""
    trust = tokens / (tokens + _HALF_TRUSTED)
    return best_passes(curve) ** trust * _DEFAULT_EPOCHS ** (1 - trust) if curve else _DEFAULT_EPOCHS


def best_passes(curve: list[tuple[float, float]]) -> float:
    """Where the loss is lowest, by a parabola in the logarithm of the passes. The curve starts at 0."""
    at = min(range(1, len(curve)), key=lambda index: curve[index][1])
    if at == 1:
        # 0 has no logarithm, so this parabola is in the passes themselves.
        passes, losses = zip(*curve[:3], strict=True)
        bend, slope, _ = np.polyfit(passes, losses, 2)
        return float(np.clip(-slope / (2 * bend), 1, 2)) if bend > 0 else 1.0
    # If the loss was still falling when the trial ended, the parabola is followed only so far.
    latest = curve[at + 1][0] if at + 1 < len(curve) else _BEYOND * curve[at][0]
    passes, losses = zip(*curve[1 : at + 2][-3:], strict=True)
    if len(passes) < 3:
        return latest
    bend, slope, _ = np.polyfit(np.log(passes), losses, 2)
    return math.exp(min(-slope / (2 * bend), math.log(latest))) if bend > 0 else latest


def _mean_effects(findings: Mapping[str, Finding]) -> dict[str, float]:
    """Of the sources that were tried and are no target, the best first."""
    tried = [name for name in next(iter(findings.values())).effects if name not in findings]
    means = {name: statistics.fmean(finding.effects[name] for finding in findings.values()) for name in tried}
    return dict(sorted(means.items(), key=lambda pair: -pair[1]))


def noise(findings: Mapping[str, Finding]) -> list[str]:
    """The sources that the model predicts far worse than the targets and than the easier of the others.

    A short trial overrates noise, which teaches a little of the format."""
    losses = {name: loss for finding in findings.values() for name, loss in finding.losses.items()}
    effects = _mean_effects(findings)
    if not (losses and effects):
        return []
    easy = float(np.quantile([losses[name] for name in effects], 0.25))
    limit = _NOISE * max(easy, *(losses[name] for name in findings))
    return [name for name in effects if losses[name] > limit]


def helpers(findings: Mapping[str, Finding], run: Run) -> dict[str, float]:
    """Weights for the sources that are no target: the best by its mean effect, and those close to it."""
    left_out = noise(findings)
    effects = {name: mean for name, mean in _mean_effects(findings).items() if name not in left_out}
    if not effects:
        return {name: 1.0 for name in run.rows if name not in findings}
    floor = statistics.median(effects.values())
    above = {name: (effect - floor) ** 2 for name, effect in effects.items() if effect > floor}
    return above or {name: 1.0 for name, effect in effects.items() if effect == floor}


def amounts(findings: Mapping[str, Finding], run: Run) -> dict[str, float]:
    """Each source's share of the weighted rows.

    The mean loss is lowest where each target's rows are in proportion to its worth, which is what doubling
    them would gain. Targets are taken to be of equal worth until repeats wear it down."""
    filler, total = helpers(findings, run), run.weighted_rows
    trained = {name: finding.passes for name, finding in findings.items() if name in run.rows}
    # The helpers stand in for a target that is only evaluated, and else wait until all targets repeat.
    waiting_worth = _HELPERS_WORTH if all(trained.values()) else 0.0
    worth = (len(findings) - len(trained) or waiting_worth) if filler else 0

    def given(scale: float) -> dict[str, float]:
        return {name: _rows_at(scale, run.rows[name], passes) for name, passes in trained.items()}

    low, high = 0.0, total / _HELPERS_WORTH
    for _ in range(_BISECTION_STEPS):
        scale = (low + high) / 2
        low, high = (scale, high) if sum(given(scale).values()) + worth * scale < total else (low, scale)
    taken = {*filler, *noise(findings)}
    spare = [name for name, effect in _mean_effects(findings).items() if effect > 0 and name not in taken]
    return shares(given(scale) | _fill(worth * scale, filler, spare, run))


def _fill(rows: float, filler: Mapping[str, float], spare: list[str], run: Run) -> dict[str, float]:
    """Share `rows` among the helpers. What would repeat them too often goes to each of `spare` in turn."""
    parts = share_out([_HELPER_EPOCHS * run.rows[name] for name in filler], rows, list(filler.values()))
    given, left = dict(zip(filler, map(float, parts), strict=True)), rows - float(sum(parts))
    for name in spare:
        given[name] = min(left, _HELPER_EPOCHS * run.rows[name])
        left -= given[name]
    return {name: share * rows for name, share in shares(given).items()}


def _rows_at(scale: float, rows: int, passes: float | None) -> float:
    """The rows that are `scale` times the worth: 1 up to one pass, and falling to 0 at `passes`."""
    if passes is None or scale <= rows:
        return scale
    worth = np.linspace(1, 1e-9, _POINTS)
    drawn = rows * passes ** (1 - worth)
    return float(np.interp(-1 / scale, -worth / drawn, drawn))


def arrange(amounts: Mapping[str, float], last: Collection[str], run: Run) -> Stages:
    """Stages that give each source its share of the weighted rows, with the sources `last` at the end."""
    late = shares({name: amount for name, amount in amounts.items() if name in last})
    early = shares({name: amount for name, amount in amounts.items() if name not in last})
    if not (late and early):
        return [(run.steps, late or early)]
    lengths, weighted = run.tails()
    wanted = sum(amounts[name] for name in late) * float(weighted[-1])
    # A row that is twice in one batch teaches no more than once.
    most = min(1.0, *(run.rows[name] / run.batch_size / late[name] for name in late))
    at = min(int(np.searchsorted(weighted * most, wanted)), len(lengths) - 1)
    part = wanted / float(weighted[at])
    end = {name: share * part for name, share in late.items()}
    end |= {name: share * (1 - part) for name, share in early.items()}
    first = run.steps - int(lengths[at])
    return [(first, early), (run.steps, end)] if first else [(run.steps, end)]


def shares(weights: Mapping[str, float]) -> dict[str, float]:
    """Without the sources of weight 0."""
    return {name: weight / sum(weights.values()) for name, weight in weights.items() if weight}
