"""The run's batches. A sampler may choose their shares on the model, before the first step and after."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from mixtune.config.objective import Format
from mixtune.config.schema import Config
from mixtune.mixing.batches import Batch, gather, iter_batches
from mixtune.mixing.calibration import Brief, Calibration, Steering
from mixtune.mixing.order import Order
from mixtune.runs import decision
from mixtune.runs.folder import RunFolder
from mixtune.training.best_step import Record
from mixtune.training.stepper import Stepper


class Course:
    """Gives the loop its batches, in stretches whose shares are settled. Every method is a collective."""

    def __init__(self, config: Config, folder: RunFolder, stepper: Stepper, brief: Brief) -> None:
        """Make it while the model has its first weights."""
        self._config, self._folder, self._world, self._brief = config, folder, stepper.world, brief
        self._rows = [source.train for source in brief.sources.values()]
        self.schedule = brief.schedule
        self.steering: Steering | None = None
        if not config.sampler.calibrates:
            return
        # Ray restarts the ranks with the job as it was first sent, when there may be a decision by now.
        self._decided = self._world.from_main((self._world.is_main and decision.read(folder)) or {})
        pilot = config.sampler.implementation("pilot")
        if not self._decided:
            if brief.form is not Format.PROMPTS:
                self._world.notice("choosing the shares in a pilot, whose steps are undone afterwards.")
            started, calibration = time.perf_counter(), pilot.calibrate(stepper, brief)
            self._decided = self._world.from_main(decision.make(config, brief.schedule, calibration))
            if self._world.is_main:
                folder.write_training(pilot_seconds=time.perf_counter() - started)
        self._adopt()
        if steered := self._decided.get("steering"):
            calibration = Calibration(steered["planned"], self._decided["cost"], self._decided["targets"])
            self.steering = pilot.steering(stepper, brief, calibration)
            self._past: list[Any] = []
            self._future: list[Any] = []

    def _adopt(self) -> None:
        self.schedule = decision.schedule(self._config, self._brief.sources, self._decided)
        if self._world.is_main:
            decision.store(self._folder, self._decided, self.schedule)

    def all_batches(self) -> Iterator[Batch]:
        """Every row that the run may train on. Unless it is steered, in the batches that it will."""
        if not self.steering:
            yield from iter_batches(self.schedule, self._rows)
            return
        names, size = self.schedule.names, self.schedule.batch_size
        order = Order(names, self.schedule.rows, self.schedule.seed)
        for place, (name, rows) in enumerate(zip(names, self.schedule.rows, strict=True)):
            share = self.steering.most_share(name)
            most = min(rows, math.ceil(share * self.schedule.steps + 4) * size) if share else 0
            for first in range(0, most, size):
                draws = np.arange(first, min(first + size, most))
                batch = gather(self._rows, draws * 0 + place, order.rows(draws * 0 + place, draws))
                batch.step = 1
                yield batch

    def stretches(self, done: int) -> Iterator[Iterator[Batch]]:
        """Of the steps after `done`. Ask for the next only when all steps of one are made."""
        while self.steering and done < self.schedule.steps:
            period = self.steering.period
            end = min(done - done % period + period, self.schedule.steps)
            if not done % period:
                self._revise(self.steering, done, end)
            yield iter_batches(self.schedule, self._rows, done + 1, end)
            done = end
        yield iter_batches(self.schedule, self._rows, done + 1)

    def _revise(self, steering: Steering, done: int, end: int) -> None:
        """A stage's batches depend only on it and on those before it, so the past stays as it was."""
        rest = steering.revise(done, self.schedule.counts(done))
        now = next(shares for last, shares in rest if last >= end)
        self._past += [*(stage for stage in rest if stage[0] < end), (end, now)]
        self._steered([stage for stage in rest if stage[0] > end])

    def _steered(self, future: list[Any]) -> None:
        assert self.steering
        self._past, self._future, self.steering.state = self._world.from_main(
            (self._past, future, self.steering.state)
        )
        self._decided = decision.revised(
            self._decided, self._config.mixture, self._past + self._future, self.steering.state
        )
        self._adopt()

    def observe(self, record: Record) -> None:
        if self.steering:
            self.steering.observe(record)

    def state_dict(self) -> dict[str, Any]:
        assert self.steering
        return {"past": self._past, "future": self._future, "state": self.steering.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self.steering
        self._past, self.steering.state = state["past"], state["state"]
        self._steered(state["future"])

    def steps_needed(self, state: dict[str, Any]) -> list[int]:
        return []
