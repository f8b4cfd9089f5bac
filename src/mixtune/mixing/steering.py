"""From what a pilot measured to the stages of the run.

Passes here are weighted by the learning rate: a pass at half the peak rate counts as half.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from mixtune.mixing.caps import share_out

_POINTS = 1000  # At which a long run's learning rate is looked up.


@dataclasses.dataclass
class Finding:
    """What the pilot learnt of one target."""

    curve: list[tuple[float, float]]  # Its loss after so many passes; empty if repeats were not tried.
    passes: float | None  # After which repeats stop paying, if the run could get there.
    effects: dict[str, float]  # The fall of its loss in a trial on each other source.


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


def best_passes(curve: list[tuple[float, float]]) -> float:
    """Where the loss is lowest, by a parabola through the lowest point and its neighbours."""
    at = min(range(1, len(curve)), key=lambda index: curve[index][1])
    if at == len(curve) - 1:
        return 2 * curve[at][0]  # It was still falling when the pilot had to end.
    passes, losses = zip(*curve[at - 1 : at + 2], strict=True)
    bend, slope, _ = np.polyfit(passes, losses, 2)
    return float(np.clip(-slope / (2 * bend), passes[1] / 2, passes[2])) if bend > 0 else passes[1] / 2


def helpers(findings: Mapping[str, Finding], others: list[str]) -> dict[str, float]:
    """Weights for the sources that are no target: the best by its mean effect, and those close to it."""
    tried = [name for name in others if all(name in finding.effects for finding in findings.values())]
    if not tried:
        return dict.fromkeys(others, 1.0)
    effects = np.array([[finding.effects[name] for name in tried] for finding in findings.values()]).mean(0)
    floor = float(np.median(effects)) if len(tried) > 2 else float(effects.min())
    weights = np.maximum(effects - floor, 0) ** 2 if effects.max() > floor else effects == effects.max()
    return {name: float(weight) for name, weight in zip(tried, weights, strict=True) if weight}


def stages(findings: Mapping[str, Finding], run: Run) -> list[tuple[int, dict[str, float]]]:
    """Each stage's last step and shares. The targets come last, and other sources fill the steps before."""
    filler = _shares(helpers(findings, [name for name in run.rows if name not in findings]))
    lengths, weighted = run.tails()
    total = float(weighted[-1])
    # The part of a target that is only evaluated goes to the other sources.
    limits = {
        name: min(total, (found.passes or math.inf) * run.rows.get(name, math.inf))
        for name, found in findings.items()
        if filler or name in run.rows
    }
    given = dict(zip(limits, share_out(list(limits.values()), total, [1] * len(limits)), strict=True))
    aimed = _shares({name: float(rows) for name, rows in given.items() if name in run.rows})
    wanted = float(sum(given[name] for name in aimed))
    if not (aimed and filler) or wanted == total:
        return [(run.steps, aimed or filler)]
    # A row that is twice in one batch teaches no more than once.
    most = min(1.0, *(run.rows[name] / run.batch_size / aimed[name] for name in aimed))
    at = min(int(np.searchsorted(weighted * most, wanted)), len(lengths) - 1)
    part = wanted / float(weighted[at])
    last = {name: share * part for name, share in aimed.items()}
    last |= {name: share * (1 - part) for name, share in filler.items()}
    first = run.steps - int(lengths[at])
    return [*[(first, filler)] * bool(first), (run.steps, last)]


def _shares(weights: Mapping[str, float]) -> dict[str, float]:
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}
