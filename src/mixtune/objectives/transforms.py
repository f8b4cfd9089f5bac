"""A step is draw, annotate, update. A transform annotates: it adds columns to the batch that was drawn."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mixtune.launch.world import World
from mixtune.mixing.batches import Batch


class Policy(Protocol):
    """The model that is being trained. Each call is a collective, on the batch of all ranks."""

    world: World

    def logprobs(self, batch: Batch, what: str) -> np.ndarray:
        """[pieces], the summed log-probability of each one's supervised tokens. `what` names it in errors."""

    def evaluate(self, batch: Batch, what: str) -> np.ndarray:
        """[pieces, 1 + measures], each one's summed loss and measures."""


class Origin(NamedTuple):
    """For a transform that caches what the model computed before its first step."""

    cache_dir: str
    fingerprint: Any  # Of the weights, the precision and the device. Only rank 0's is read.


class Transform:
    def start(self, batches: Iterable[Batch], policy: Policy) -> str | None:
        """Called with the batches to come, before the first update. May return a notice."""
        return None

    def __call__(self, batch: Batch, policy: Policy) -> Batch:
        """`batch.step` is 0 in an evaluation."""
        raise NotImplementedError
