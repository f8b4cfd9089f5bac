"""Shares that follow the run: those of rewarded sources, and of the sources in `sampler.keep`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mixtune.config.objective import Format
from mixtune.mixing.calibration import Brief, Calibration, Stages, Trainer
from mixtune.mixing.samplers.adaptive import aim
from mixtune.mixing.samplers.adaptive.allocation import shares
from mixtune.mixing.samplers.adaptive.findings import Estimate, Finding
from mixtune.mixing.samplers.adaptive.probes import FORWARD
from mixtune.mixing.samplers.adaptive.rewards import History

KEEPING = 0.08  # What the checks of the kept sources cost, beside the run.
_REVISIONS, _CHECKS = 50, 10
_MIN_CHECKED, _MAX_CHECKED = 4, 256  # Rows of a source.
_FIRST_KEPT, _LEAST_KEPT, _MOST_KEPT = 0.2, 0.03, 0.6  # Of all kept sources together.
_STEP = 1.5  # The most by which a check multiplies or divides a share.
_FLOOR = 0.1  # Of the rewarded rows go to all alike, so that a source which begins to teach is noticed.


class Steering:
    def __init__(self, trainer: Trainer, brief: Brief, calibration: Calibration) -> None:
        """Make it while the model has its first weights."""
        self._trainer, self._planned, schedule = trainer, calibration.stages, brief.schedule
        self._steps, kept = schedule.steps, brief.sampler.keep
        follows = brief.form is Format.PROMPTS
        trained = self._planned[0][1] if follows else {}
        self._rewarded = [name for name in trained if brief.mixture.sources[name].is_rewarded]
        self._importance = _importance(self._rewarded, calibration)
        least = -(-len(self._rewarded) // schedule.batch_size)
        self.period = max(least, math.ceil(self._steps / (_REVISIONS if follows else _CHECKS)))
        self._checked_every = self.period * max(1, round(self._steps / _CHECKS / self.period))
        rows = KEEPING * self._steps * schedule.batch_size / (FORWARD * _CHECKS * max(1, len(kept)))
        pools = {name: aim.pool(brief, name) for name in kept}
        # The run reaches these rows last.
        self._checked = {
            name: pool.last(min(int(np.clip(rows, _MIN_CHECKED, _MAX_CHECKED)), -(-pool.size // 3)))
            for name, pool in pools.items()
        }
        self._fresh = {name: pool.size - len(self._checked[name]) for name, pool in pools.items()}
        trainer.start(list(self._checked.values()))
        self._first = {name: self._losses(name)[0] for name in kept}
        self.state: dict[str, Any] = {
            "rewards": {name: vars(History()) for name in self._rewarded},
            "kept": {name: {"share": _FIRST_KEPT / len(kept), "change": None, "step": 0} for name in kept},
        }

    def most_share(self, name: str) -> float:
        spans = zip([0, *(end for end, _ in self._planned)], self._planned, strict=False)
        planned = sum((end - start) * each.get(name, 0) for start, (end, each) in spans) / self._steps
        return 1.0 if name in self._rewarded else planned + _MOST_KEPT * (name in self._checked)

    def observe(self, record: Mapping[str, Any]) -> None:
        for name, stored in self.state["rewards"].items():
            if groups := record.get(f"groups/{name}"):
                history = History(**stored)
                history.add(
                    record["step"], groups, record[f"equal_groups/{name}"], record.get(f"reward/{name}")
                )
                stored.update(vars(history))

    def revise(self, done: int, drawn: Mapping[str, int]) -> Stages:
        for name in self._checked if done and not done % self._checked_every else ():
            if drawn[name] <= self._fresh[name]:  # Rows that were trained on would hide the forgetting.
                self._check(name, done)
        kept = {name: each["share"] for name, each in self.state["kept"].items()}
        revised = []
        for end, planned in self._planned:
            free = planned | self._following(sum(planned[name] for name in self._rewarded))
            weights = {x: free.get(x, 0) * (1 - sum(kept.values())) + kept.get(x, 0) for x in free | kept}
            revised += [(end, shares(weights))] * (end > done)
        return revised

    def _following(self, total: float) -> dict[str, float]:
        if not self._rewarded:
            return {}
        histories = [History(**self.state["rewards"][name]) for name in self._rewarded]
        teaching = np.array([each.teaching / each.groups if each.groups else 1 for each in histories])
        # While no target teaches, other tasks may lead to it.
        weights = np.maximum(self._importance, 1 - 4 * (teaching * self._importance).max())
        weights = weights * [each.promise for each in histories] + 1e-12
        weights = _FLOOR / len(weights) + (1 - _FLOOR) * weights / weights.sum()
        return dict(zip(self._rewarded, (total * weights).tolist(), strict=True))

    def _check(self, name: str, step: int) -> None:
        (sums, counts), kept, number = self._losses(name), self.state["kept"][name], len(self._checked)
        if change := Estimate.of(sums - self._first[name], counts):
            # The margin is about three standard errors. It aims half of one below the first loss.
            factor = _STEP ** float(np.clip(3 * change.mean / (change.margin or 1e-9) + 0.5, -1, 1))
            share = min(max(kept["share"] * factor, _LEAST_KEPT / number), _MOST_KEPT / number)
            kept.update(share=share, change=list(change), step=step)

    def _losses(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        annotated, terms = self._trainer.measure(self._checked[name], "a check of sampler.keep")
        return terms[:, 0], self._trainer.count(annotated)


def _importance(names: list[str], calibration: Calibration) -> np.ndarray:
    """1 for a target. Where none of them is one, their likeness to the targets."""
    findings = [Finding.from_dict(values) for values in calibration.targets.values()]
    if any(name in calibration.targets for name in names):
        return np.array([float(name in calibration.targets) for name in names])
    alike = np.array([max(each.sources[name].likeness for each in findings) + 1e-9 for name in names])
    return alike / alike.max(initial=0)
