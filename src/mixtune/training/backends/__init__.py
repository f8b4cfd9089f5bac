"""A backend spreads the model over the ranks, steps it, and hands its state over as whole tensors."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from mixtune.config import training as sections
from mixtune.training.micro_batches import MicroBatch
from mixtune.training.objectives import Objective
from mixtune.training.optim import Optimizer
from mixtune.training.world import World

WEIGHT = "weight"
FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_WINDOW = 1000  # Steps without an overflow before the fp16 loss scale doubles.


class Backend(ABC):
    """All ranks make the same calls in the same order, and start from rank 0's weights."""

    module: Any  # The objective, wrapped.
    local_parameters: int  # How many of the model's parameters this rank keeps.

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        train: sections.Train,
        settings: sections.Backend,
        world: World,
    ) -> None:
        self.objective, self.train, self.settings, self.world = objective, train, settings, world
        self.shapes = {name: value.shape for name, value in trainable(objective).items()}
        self.parts = (WEIGHT, *optimizer.STATE)  # What the state has for each trainable tensor.
        self.start(optimizer)

    @abstractmethod
    def start(self, optimizer: Optimizer) -> None:
        """Wrap the objective, and build the optimizer."""

    @abstractmethod
    def accumulate(self, batch: MicroBatch, weight: float, last: bool) -> torch.Tensor:
        """Add the gradient of `weight` times the loss of all ranks. Returns the terms of this rank's loss."""

    @torch.no_grad()
    def evaluate(self, batch: MicroBatch, last: bool) -> torch.Tensor:
        """The terms of this rank's loss."""
        return self.module(batch.to(self.world.device))[1]

    @abstractmethod
    def update(self, lr: float) -> float:
        """Clip, step and clear the gradients. Returns their norm; if it is not finite nothing changed."""

    def why_no_retry(self, error: torch.OutOfMemoryError) -> str | None:
        """Why this rank cannot `catch_up` after `error`; None if it can."""
        return None

    def catch_up(self, failed: int, count: int, training: bool) -> None:
        """On a rank that ran out of memory in micro-batch `failed` of `count`, and only there.

        The other ranks have gone on, so take part in each of their collectives up to the end of the last
        micro-batch, exactly once. What is sent may even be NaN, as `zero_grad` follows.
        """
        for index in range(failed, count if training else 0):
            self.accumulate(self.objective.idle_batch(), 0.0, last=index == count - 1)

    @abstractmethod
    def zero_grad(self) -> None:
        """Drop all that was accumulated since the last update."""

    def save_memory(self) -> bool:
        """Give up any memory that only buys speed. Returns whether there was any."""
        return False

    def state_dict(self, weights_only: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        """Each `<part>/<parameter name>` with its whole fp32 tensor, one at a time, the weights first."""
        for part in (WEIGHT,) if weights_only else self.parts:
            for name in self.shapes:
                yield f"{part}/{name}", self.full_tensor(name, part)

    @abstractmethod
    def full_tensor(self, name: str, part: str) -> torch.Tensor:
        """One entry of `state_dict`."""

    @abstractmethod
    def load_state_dict(self, state: Iterable[tuple[str, torch.Tensor]], step: int) -> None:
        """Take what `state_dict` gave after `step` updates, in that order and on this rank's device."""

    def close(self) -> None:  # noqa: B027
        """Undo whatever would keep the model's memory alive once the backend is dropped."""


def create(
    objective: Objective,
    optimizer: Optimizer,
    train: sections.Train,
    settings: sections.Backend,
    world: World,
) -> Backend:
    module = importlib.import_module(f"{__name__}.{settings.kind}")
    return module.create(objective, optimizer, train, settings, world)


def trainable(objective: Objective) -> dict[str, torch.nn.Parameter]:
    return {name: value for name, value in objective.model.named_parameters() if value.requires_grad}
