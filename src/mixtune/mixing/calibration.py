"""What a sampler is given, and gives back, if it tries the model before it chooses the shares.

Its folder then has a module `pilot`, with `check(brief)` and `calibrate(trainer, brief)`. Every rank calls
the latter. If it also `steers`, the module has `steering(trainer, brief, calibration)`.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from mixtune.config.objective import Format
from mixtune.config.sources import Mixture
from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.batches import Batch
from mixtune.mixing.schedule import Schedule

Stages = list[tuple[int, dict[str, float]]]  # Each stage's last step and shares.


class Scored(NamedTuple):
    """The records of `inference.data` that are not reported, as examples of a source."""

    name: str
    examples: PreparedSource
    has_replies: bool  # Their labels, if they have any.
    place: int  # Of a source that they can stand in for in a batch.

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Scored":
        return Scored(**values)._replace(examples=PreparedSource.from_dict(values["examples"]))


class Brief(NamedTuple):
    sampler: Any
    train: Train
    form: Format
    mixture: Mixture
    schedule: Schedule
    sources: Mapping[str, PreparedSource]
    scored: Scored | None = None  # If `train.select_by` is a score of those.

    @staticmethod
    def of(
        config: Any, schedule: Schedule, sources: Mapping[str, PreparedSource], scored: Scored | None = None
    ) -> "Brief":
        return Brief(
            config.sampler, config.train, config.objective.examples, config.mixture, schedule, sources, scored
        )


class Calibration(NamedTuple):
    stages: Stages
    cost: float  # As a share of the run's.
    targets: dict[str, Any]  # What was learnt of each, for the plan and the report.


class Trainer(Protocol):
    """The part of `training.stepper.Stepper` that a pilot uses."""

    def start(self, batches: Iterable[Batch]) -> list[str]: ...

    def train_on(self, batch: Batch, lr: float) -> float: ...

    def measure(self, batch: Batch, what: str) -> tuple[Batch, np.ndarray]: ...

    def plain_losses(self, batch: Batch, what: str) -> np.ndarray: ...

    def count(self, batch: Batch) -> np.ndarray: ...

    def restoring(self) -> AbstractContextManager[Callable[[], None]]: ...


class Steering(Protocol):
    """Revises the shares during the run. Its state must suit JSON, and is in every checkpoint."""

    period: int  # Steps between two revisions.
    state: dict[str, Any]

    def most_share(self, name: str) -> float:
        """Of the whole run."""

    def observe(self, record: Mapping[str, Any]) -> None:
        """After each step, with its line of metrics."""

    def revise(self, done: int, drawn: Mapping[str, int]) -> Stages:
        """A collective: the stages of the steps after `done`, by which `drawn` rows were taken."""
