"""What a sampler is given, and gives back, if it tries the model before it chooses the shares.

Its folder then has a module `pilot`, with `check(train, sources)` and
`calibrate(trainer, train, schedule, sources)`. Every rank calls the latter.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.batches import Batch

Stages = list[tuple[int, dict[str, float]]]  # Each stage's last step and shares.


class Calibration(NamedTuple):
    stages: Stages
    cost: float  # As a share of the run's.
    targets: dict[str, Any]  # What was learnt of each, for the plan and the report.


class Trainer(Protocol):
    """The part of `training.stepper.Stepper` that a pilot uses."""

    @property
    def has_token_loss(self) -> bool: ...

    def start(self, batches: Iterable[Batch]) -> list[str]: ...

    def train_on(self, batch: Batch, lr: float) -> float: ...

    def measure(self, batch: Batch, what: str) -> tuple[Batch, np.ndarray]: ...

    def count(self, batch: Batch) -> np.ndarray: ...

    def restoring(self) -> AbstractContextManager[Callable[[], None]]: ...


def evaluated(train: Train, sources: Mapping[str, PreparedSource]) -> list[str]:
    """The sources whose mean loss is `eval/loss`, or all if none has a holdout."""
    held_out = [name for name, source in sources.items() if len(source.holdout)]
    return list(dict.fromkeys(train.eval_sources or held_out or sources))
