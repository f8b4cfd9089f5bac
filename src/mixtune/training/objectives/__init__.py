"""What is minimised. An objective is one module here, with a subclass of `Objective`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mixtune.mixing.batches import Batch
from mixtune.training import micro_batches
from mixtune.training.micro_batches import MicroBatch, Splitter
from mixtune.training.world import World


class Objective(torch.nn.Module, ABC):
    """The model and its loss as one module: all that the loop and the backends know of either.

    The loss of a step is the mean of its terms, such as one per supervised token.
    """

    model: Any  # Of transformers.
    compute_dtype: torch.dtype
    notes: Sequence[str] = ()  # Notices for the start of the run.

    @abstractmethod
    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        """What collates a batch into micro-batches of at most `tokens` tokens, or of `rows` rows."""

    @abstractmethod
    def count(self, batch: Batch, sources: int) -> np.ndarray:
        """[sources], how many terms of the loss each source has in the batch of all ranks."""

    @abstractmethod
    def forward(
        self, batch: MicroBatch, weight: float = 1.0, loss_scale: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`weight` times the sum of the terms, and the terms themselves, detached and as `batch.sources`.

        `loss_scale` is what the backend will multiply that sum by. Every micro-batch must call the same
        modules in the same order, as sharded backends communicate around each call.
        """

    def describe(self, precision: str) -> list[str]:
        """A few words on each fast path that it takes, for the line that starts a run."""
        return []

    def idle_batch(self) -> MicroBatch:
        """The smallest micro-batch. It has no gradient, and keeps a rank in step with the others."""
        return micro_batches.idle()
