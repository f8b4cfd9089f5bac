"""The pilot of `sampler=adaptive`: short trials on the model itself, each undone afterwards.

A target is scored on rows that no trial trains on. They are training rows where it has some, so the holdout
that the run reports stays unseen. Every rank makes the same calls and gets the same numbers.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError
from mixtune.mixing.batches import Batch, gather
from mixtune.mixing.calibration import Calibration, Trainer, evaluated
from mixtune.mixing.order import Order
from mixtune.mixing.rates import peak_share
from mixtune.mixing.samplers.adaptive import steering
from mixtune.mixing.schedule import Schedule

Sources = Mapping[str, PreparedSource]

_BUDGET = 0.25  # Of the rows that the run trains on.
_FORWARD = 1 / 3  # What evaluating a row costs, beside training on it.
_MAX_EVAL_ROWS = 64
_MAX_TRIAL_STEPS = 20
_FOR_REPEATS = (
    0.75  # Of the budget, at most. A target's number of epochs matters more than which source helps.
)
_LR_GROWTH = 0.6  # A trial reaches 1, 2, 3.2, 5.1, 8.2, ... epochs, weighted by the learning rate.
_PLANNED_EPOCHS = 4  # A trial repeats as many rows as the budget allows for this many epochs.
_MIN_REPEATED_ROWS = 4
_SAFE_EPOCHS = 1.5  # So few need no trial.


def check(train: Train, sources: Sources) -> None:
    for name in evaluated(train, sources):
        if sources[name].evaluates_all and (train.eval_part == "all" or len(sources[name].holdout) < 2):
            raise UserError(
                f"sampler=adaptive steers by examples that it does not report, and all of '{name}' is "
                f"evaluated. Set mixture.sources.{name}.holdout=0.5, or leave it out of train.eval_sources."
            )


def calibrate(trainer: Trainer, train: Train, schedule: Schedule, sources: Sources) -> Calibration:
    with trainer.restoring() as restore:
        pilot = Pilot(trainer, restore, train, schedule, sources)
        findings = pilot.findings()
    stages = steering.arrange(steering.amounts(findings, pilot.run), findings, pilot.run)
    targets = {name: dataclasses.asdict(finding) for name, finding in findings.items()}
    return Calibration(stages, pilot.cost, targets)


class Pilot:
    def __init__(
        self, trainer: Trainer, restore: Callable[[], Any], train: Train, schedule: Schedule, sources: Sources
    ) -> None:
        self.trainer, self.restore, self.train, self.sources = trainer, restore, train, list(sources.values())
        self.names, self.targets, shares = schedule.names, evaluated(train, sources), schedule.shares
        trained = {name: rows for name, rows in zip(self.names, schedule.rows, strict=True) if shares[name]}
        self.run = steering.Run(
            trained, schedule.steps, schedule.batch_size, peak_share(train, schedule.steps)
        )
        self.spent = 0.0  # In rows.
        self._budget = _BUDGET * schedule.steps * schedule.batch_size
        self._order = Order(self.names, schedule.rows, schedule.seed)
        self._steps = 0
        self._counted = 0  # The terms of the losses that were last taken.

    @property
    def cost(self) -> float:
        """As a share of the run's."""
        return self.spent / (self.run.steps * self.run.batch_size)

    def findings(self) -> dict[str, steering.Finding]:
        results = {name: steering.Finding([], None, {}) for name in self.targets}
        trained = [name for name in self.targets if name in self.run.rows]
        # From the smallest up, as what a small target cannot use goes to the larger ones.
        left, waiting = self.run.weighted_rows, sorted(trained, key=self.run.rows.__getitem__)
        for done, name in enumerate(waiting):
            part = left / (len(waiting) - done)
            if (reach := part / self.run.rows[name]) > _SAFE_EPOCHS:
                rivals = sum(part / self.run.rows[other] > _SAFE_EPOCHS for other in waiting[done:])
                budget = (_FOR_REPEATS * self._budget - self.spent) / rivals
                curve, tokens = self._repeat(name, budget)
                results[name] = steering.Finding(curve, steering.epochs_before_overfitting(curve, tokens), {})
            left -= min(results[name].passes or reach, reach) * self.run.rows[name]
        others = [name for name in self.run.rows if name not in results]
        # What the targets do for each other decides nothing, so it is measured only if nothing else is.
        budget = self._budget - self.spent if others else (1 - _FOR_REPEATS) * self._budget
        self._try_sources(others or (trained if len(results) > 1 else []), budget, results)
        return results

    def _repeat(self, name: str, budget: float) -> tuple[list[tuple[float, float]], int]:
        """The target's loss after each epoch over some of its rows, until it rises or the budget is spent.

        Also the tokens that the loss is the mean of."""
        rows, size = self.run.rows[name], self.run.batch_size
        affordable = int(budget / (_PLANNED_EPOCHS + (_PLANNED_EPOCHS + 1) * _FORWARD))
        count = min(2 * rows // 3, max(affordable, _MIN_REPEATED_ROWS))
        # The same batch again and again is learnt more slowly than the run's changing ones. So a lone
        # batch is halved, and the rate lowered as suits Adam.
        halved = 1 < count <= size < rows
        steps, gentler = (2, math.sqrt(0.5)) if halved else (-(-count // size), 1)
        held = min(count, rows - count, _MAX_EVAL_ROWS)
        epoch_cost = count + held * _FORWARD
        if not count or 2 * epoch_cost + held * _FORWARD > budget:
            return [], 0
        end, held_out = self.spent + budget, self._rows(name, rows - held, held)
        chunks = np.array_split(np.arange(count), steps)
        parts = [self._rows(name, int(chunk[0]), len(chunk)) for chunk in chunks]
        self._begin(parts, [held_out])
        curve = [(0.0, self._losses(held_out)[name])]
        while self.spent + epoch_cost <= end and not (len(curve) > 2 and curve[-1][1] > curve[-2][1]):
            # At a low learning rate overfitting is many epochs away, so later epochs use a higher one.
            speed = max(1.0, _LR_GROWTH * curve[-1][0])
            for part in parts:
                self._train(part, speed * gentler)
            curve.append((curve[-1][0] + speed, self._losses(held_out)[name]))
        return curve, self._counted

    def _try_sources(self, sources: list[str], budget: float, findings: dict[str, steering.Finding]) -> None:
        """By how much a few steps on each source lower each target's loss."""
        # Each target is evaluated once more than there are trials, on one row at least.
        least = (len(sources) + 1) * len(findings) * _FORWARD
        if not sources or (rows := int(min(budget / (1 + _FORWARD), budget - least) / len(sources))) < 1:
            return
        size = min(self.run.batch_size, rows)
        steps = min(rows // size, _MAX_TRIAL_STEPS)
        held_out = [
            self._eval_rows(name, int((budget - len(sources) * steps * size) / least)) for name in findings
        ]
        self._begin([], held_out)
        before = self._losses(*held_out)
        # Noise detection needs a per-token loss, so DPO, KTO and classification skip it.
        tells_noise = self.trainer.has_token_loss
        for source in sources:
            batches = [self._rows(source, step * size, size) for step in range(steps)]
            self._begin(batches, [])
            losses = [self._train(batch, 1.0) for batch in batches]
            for name, after in self._losses(*held_out).items():
                findings[name].losses |= {name: before[name]} if tells_noise else {}
                if name != source:
                    findings[name].effects[source] = before[name] - after
                    findings[name].losses |= {source: losses[0]} if tells_noise else {}

    def _begin(self, trained: list[Batch], held_out: list[Batch]) -> None:
        """Restore the initial weights, for a trial on these batches."""
        self.restore()
        self._steps = 0
        self.trainer.start([*held_out, *(dataclasses.replace(batch, step=-1) for batch in trained)])

    def _eval_rows(self, name: str, most: int) -> Batch:
        """Up to `most` rows of the target that the run does not report."""
        at = self.names.index(name)
        source, most = self.sources[at], min(max(most, 1), _MAX_EVAL_ROWS)
        if not source.evaluates_all:
            return self._rows(name, max(0, source.rows - most), min(most, source.rows))
        unreported = np.arange(self.train.eval_part == "even", len(source.holdout), 2)
        indices = unreported[:: -(-len(unreported) // most)]
        return gather([prepared.holdout for prepared in self.sources], np.full(len(indices), at), indices)

    def _rows(self, name: str, first: int, count: int) -> Batch:
        """`count` of the source's shuffled rows, from `first` on."""
        sources = np.full(count, self.names.index(name))
        indices = self._order.rows(sources, np.arange(first, first + count))
        return gather([source.train for source in self.sources], sources, indices)

    def _train(self, batch: Batch, speed: float) -> float:
        """One step. Returns the batch's loss before it."""
        self._steps += 1
        self.spent += len(batch)
        return self.trainer.train_on(dataclasses.replace(batch, step=-self._steps), self.train.lr * speed)

    def _losses(self, *batches: Batch) -> dict[str, float]:
        sums, counts = np.zeros((2, len(self.names)))
        for batch in batches:
            self.spent += len(batch) * _FORWARD
            annotated, terms = self.trainer.measure(batch, "the sampler's pilot")
            np.add.at(counts, annotated.piece_sources, self.trainer.count(annotated))
            np.add.at(sums, annotated.piece_sources, terms[:, 0])
        self._counted = int(counts.sum())
        totals = zip(self.names, sums.tolist(), counts.tolist(), strict=True)
        return {name: total / count for name, total, count in totals if count}
