"""The pilot of `sampler=adaptive`: short trials on the model itself, each undone afterwards.

A target is judged on rows that no trial trains on. They are training rows where it has some, so the holdout
that the run reports stays unseen. Every rank makes the same calls and gets the same numbers.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from mixtune.mixing import steering
from mixtune.mixing.batches import Batch, gather
from mixtune.mixing.order import Order
from mixtune.training.backends import WEIGHT
from mixtune.training.loop import Loop
from mixtune.training.rates import peak_share

_BUDGET = 0.25  # Of the rows that the run trains on.
_FORWARD = 1 / 3  # What evaluating a row costs, beside training on it.
_MOST_JUDGING_ROWS = 64
_MOST_TRIAL_STEPS = 20
_PLANNED_PASSES = 5  # The rows that are repeated are as many as the budget allows for so many passes.
_SAFE_PASSES = 1.0  # So few need no trial.
_UNTRIED_PASSES = 2.0  # For a target that is too small or a run that is too short for a trial.


class Pilot:
    def __init__(self, loop: Loop, targets: Sequence[str]) -> None:
        self.loop, self.names, self.targets = loop, loop.schedule.names, list(targets)
        schedule, shares = loop.schedule, loop.schedule.shares
        self.run = steering.Run(
            {name: rows for name, rows in zip(self.names, schedule.rows, strict=True) if shares[name]},
            schedule.steps,
            schedule.batch_size,
            peak_share(loop.train, schedule.steps),
        )
        self.spent = 0.0  # In rows.
        self._budget = _BUDGET * schedule.steps * schedule.batch_size
        self._order = Order(self.names, schedule.rows, schedule.seed)
        self._start: dict[str, torch.Tensor] = {}
        self._steps = 0

    @property
    def cost(self) -> float:
        """As a share of the run's."""
        return self.spent / (self.run.steps * self.run.batch_size)

    def findings(self) -> dict[str, steering.Finding]:
        """Make the trials, and leave the weights and the optimizer as they were before the first step."""
        found = {name: steering.Finding([], None, {}) for name in self.targets}
        trained = [name for name in self.targets if name in self.run.rows]
        others = [name for name in self.run.rows if name not in found]
        # From the smallest up, as what a small target cannot use goes to the larger ones.
        left, parts = self.run.weighted_rows, len(trained)
        for name in sorted(trained, key=self.run.rows.__getitem__):
            reach = left / parts / self.run.rows[name]
            if reach > _SAFE_PASSES:
                budget = (self._budget * (0.6 if others else 1) - self.spent) / parts
                found[name].curve = curve = self._repeat(name, reach, budget)
                passes = steering.best_passes(curve) if curve else _UNTRIED_PASSES
                found[name].passes = passes if passes < reach else None
            left -= (found[name].passes or reach) * self.run.rows[name]
            parts -= 1
        for source, effects in self._try_sources(others):
            for name, effect in effects.items():
                found[name].effects[source] = effect
        self._undo()
        return found

    def _repeat(self, name: str, reach: float, budget: float) -> list[tuple[float, float]]:
        """The target's loss after each pass over some of its rows, until it has risen or is at `reach`."""
        rows, size = self.run.rows[name], self.run.batch_size
        count = min(rows // 2, max(size, int(budget / _PLANNED_PASSES / (1 + _FORWARD)) // size * size))
        judging = min(count, _MOST_JUDGING_ROWS)
        each = count + judging * _FORWARD
        if not count or 2 * each + judging * _FORWARD > budget:
            return []
        self._undo()
        end, judged = self.spent + budget, self._rows(name, rows - judging, judging)
        curve = [(0.0, self._losses(judged)[name])]
        while self.spent + each <= end and curve[-1][0] < reach:
            # At a low rate the turn is many passes away, so later passes are taken at a higher one.
            speed = max(1.0, curve[-1][0] / 3)
            for first in range(0, count, size):
                self._train(self._rows(name, first, min(size, count - first)), speed)
            curve.append((curve[-1][0] + speed, self._losses(judged)[name]))
            if len(curve) > 2 and curve[-1][1] > curve[-2][1]:
                break
        return curve

    def _try_sources(self, sources: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
        """By how much a few steps on each source lower each target's loss."""
        each = (self._budget - self.spent) / (len(sources) + _FORWARD)
        size = min(self.run.batch_size, int(each / (1 + _FORWARD)))
        if not (size and sources):
            return
        steps = int(np.clip(each / (1 + _FORWARD) // size, 1, _MOST_TRIAL_STEPS))
        judged = self._judged(max(1, int((each - steps * size) / _FORWARD / len(self.targets))))
        self._undo()
        before = self._losses(*judged)
        for source in sources:
            self._undo()
            for step in range(steps):
                self._train(self._rows(source, step * size, size), 1.0)
            after = self._losses(*judged)
            yield source, {name: before[name] - after[name] for name in before}

    def _judged(self, most: int) -> list[Batch]:
        """Up to `most` rows of each target."""
        batches = []
        for name in self.targets:
            rows = self.loop.sources[self.names.index(name)].rows
            count = min(most, rows, _MOST_JUDGING_ROWS)
            batches.append(self._rows(name, rows - count, count))
        return batches

    def _rows(self, name: str, first: int, count: int) -> Batch:
        """That stretch of the source's shuffled rows."""
        sources = np.full(count, self.names.index(name))
        indices = self._order.rows(sources, np.arange(first, first + count))
        return gather([source.train for source in self.loop.sources], sources, indices)

    def _train(self, batch: Batch, speed: float) -> None:
        if not self._start:
            self._keep_start()
        self._steps += 1
        self.spent += len(batch)
        loop, what = self.loop, "a step of the sampler's pilot"
        weight = 1 / max(1, int(loop.backend.objective.count(batch, len(self.names)).sum()))
        loop.update(loop.accumulator.split(batch), weight, loop.train.lr * speed, -self._steps, what)

    def _losses(self, *batches: Batch) -> dict[str, float]:
        sums, counts = np.zeros(len(self.names)), np.zeros(len(self.names))
        for batch in batches:
            self.spent += len(batch) * _FORWARD
            counts += self.loop.backend.objective.count(batch, len(self.names))
            sums += self.loop.accumulator.evaluate(batch, "the sampler's pilot")
        totals = zip(self.names, sums.tolist(), counts.tolist(), strict=True)
        return {name: total / count for name, total, count in totals if count}

    def _keep_start(self) -> None:
        """On rank 0's host. The other ranks keep only the names."""
        is_main = self.loop.world.is_main
        for key, value in self.loop.backend.state_dict(weights_only=True):
            self._start[key.partition("/")[2]] = value.to("cpu", copy=True) if is_main else torch.empty(0)

    def _undo(self) -> None:
        backend, world = self.loop.backend, self.loop.world

        def state() -> Iterator[tuple[str, torch.Tensor]]:
            for part, (name, shape) in itertools.product(backend.parts, backend.shapes.items()):
                if part != WEIGHT:
                    value = torch.zeros(shape, device=world.device)
                else:
                    value = world.broadcast(self._start[name] if world.is_main else torch.empty(shape))
                yield f"{part}/{name}", value

        if self._steps:
            backend.load_state_dict(state(), 0)
            self._steps = 0
