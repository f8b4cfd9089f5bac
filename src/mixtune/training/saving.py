"""Decides when to save a checkpoint. `checkpoints/` writes it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from mixtune.config.training import Train, is_due
from mixtune.launch.world import AllRanksFailed
from mixtune.training.backends.base import Backend
from mixtune.training.best_step import BestStep, Record
from mixtune.training.checkpoints import Checkpoints, WriteFailed
from mixtune.training.checkpoints.space import DiskSpace


@dataclass
class Saver:
    """Every method is a collective."""

    train: Train
    steps: int
    backend: Backend
    checkpoints: Checkpoints
    best_step: BestStep
    space: DiskSpace

    def __post_init__(self) -> None:
        self._world, self._saved_at = self.backend.world, 0.0
        if self.train.schedule == "wsd":  # For `train.extend` to go on from.
            self.checkpoints.pinned.add(self.train.steady_steps(self.steps))

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._saved_at = time.perf_counter()
        try:
            yield
        except AllRanksFailed:
            self._wait()
            raise

    def is_due(self, step: int) -> bool:
        return is_due(step, self.train.checkpoint_every, self.steps) or step in self.checkpoints.pinned

    def wants(self, record: Record) -> bool:
        step = record["step"]
        is_best = self.best_step.selected == step or self.checkpoints.is_among_best(record.get("eval/loss"))
        return self.is_due(step) or is_best or self._is_overdue()

    def _is_overdue(self) -> bool:
        """Whether `train.checkpoint_minutes` have passed, by rank 0's clock."""
        seconds = 60 * self.train.checkpoint_minutes if self.train.checkpoint_every else 0
        return bool(seconds) and self._world.from_main(time.perf_counter() - self._saved_at > seconds)

    def save_if(self, wanted: bool, record: Record) -> None:
        self.checkpoints.raise_if_failed()
        if wanted:
            self.checkpoints.save(self.backend, record["step"], record.get("eval/loss"))
            self._saved_at = time.perf_counter()

    def save_last(self, record: Record) -> None:
        """The export takes priority for disk space, as this checkpoint only matters if exporting fails."""
        with self._tolerating_write_failure():
            self.checkpoints.wait()
        if self._world.from_main(self._world.is_main and self.space.leaves_no_room_for_export()):
            self._world.notice("the last step gets no checkpoint, as it would leave no room for the model.")
            return
        with self._tolerating_write_failure():
            self.checkpoints.save(self.backend, record["step"], record.get("eval/loss"))
            self.checkpoints.wait()

    @contextmanager
    def _tolerating_write_failure(self) -> Iterator[None]:
        try:
            yield
        except WriteFailed as error:
            self._world.notice(f"{error} Training is over, so the model is exported all the same.")

    def stop(self, step: int, ending: BaseException) -> NoReturn:
        self._wait()
        self._world.notice(f"stopped after step {step}, which is saved.")
        raise ending

    def _wait(self) -> None:
        self.checkpoints.wait()
        # torchrun ends every rank once one has exited, so none leaves before rank 0.
        self._world.gather(None)
