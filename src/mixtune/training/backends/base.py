"""A backend spreads the model over the ranks, steps it, and says which part of its state each rank holds."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mixtune.config.ranks import BackendConfig
from mixtune.config.training import Train
from mixtune.launch import stop
from mixtune.launch.world import World
from mixtune.models import lazy
from mixtune.objectives.base import Objective
from mixtune.objectives.micro_batches import MicroBatch
from mixtune.training.optim import Recipe
from mixtune.training.shards import Shard, local, whole

WEIGHT = "weight"
FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_WINDOW = 1000  # Steps between attempts to double the fp16 loss scale.

Shapes = dict[str, torch.Size]  # By the name of a parameter.
Shards = dict[str, Shard]  # By the keys of `Backend.layout`.
Fill = Callable[[Shards], None]  # Overwrites their values. All ranks call it with the same keys.


class Backend(ABC):
    """All ranks make the same calls in the same order, and start from rank 0's weights, which may be lazy."""

    module: Any  # The objective, wrapped.
    local_parameters: int  # How many of the model's parameters this rank keeps.
    settings: Any  # The subclass of `BackendConfig` that its folder declares.

    def __init__(
        self, objective: Objective, optimizer: Recipe, train: Train, settings: BackendConfig, world: World
    ) -> None:
        self.objective, self.train, self.settings, self.world = objective, train, settings, world
        self.shapes = {name: value.shape for name, value in trainable(objective).items()}
        optimizer.check_backend(settings.kind)
        parts = {WEIGHT: self.shapes, **self.start(optimizer)}
        # The shape of each tensor of the state, by `<part>/<parameter name>`, the weights first.
        self.layout = {f"{part}/{name}": shape for part in parts for name, shape in parts[part].items()}

    @property
    def state_bytes(self) -> int:
        return 4 * sum(shape.numel() for shape in self.layout.values())

    @abstractmethod
    def start(self, optimizer: Recipe) -> dict[str, Shapes]:
        """Wrap the objective, and build the optimizer. Returns the shapes in each part of its state."""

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

    @abstractmethod
    def shards(self) -> Shards:
        """This rank's shards of the state, valid until the next update. The weights are in fp32."""

    @abstractmethod
    def load(self, fill: Fill, step: int) -> None:
        """Load the state as it was after `step` updates."""

    @abstractmethod
    def full_tensor(self, key: str) -> torch.Tensor:
        """One full tensor of the state. It is a collective if the state is sharded."""

    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A collective: every parameter, trained or not, as the forward pass would see it on this rank."""
        for name, value in self.objective.model.named_parameters():
            yield name, whole(local(value), value)

    @contextmanager
    def gathered(self) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the state on rank 0, as lazy full tensors. The other ranks send shards until it exits."""
        world, sharded = self.world, self.settings.is_sharded

        def read(key: str) -> torch.Tensor:
            with stop.block_signals():  # The others must not be left halfway through.
                return self.full_tensor(world.from_main(key) if sharded else key).cpu().contiguous()

        if not world.is_main:
            while sharded and (asked := world.from_main("")):
                self.full_tensor(asked)
            yield {}
            return
        try:
            yield {
                key: lazy.of(self.layout[key], functools.partial(read, key), shard.values.dtype)
                for key, shard in self.shards().items()
            }
        finally:
            if sharded:
                world.from_main("")

    def close(self) -> None:  # noqa: B027
        """Undo whatever would keep the model's memory alive once the backend is dropped."""


def restarting(weight: Callable[[str, Shard], None]) -> Fill:
    """Clears the optimizer's state, and has `weight` fill the shard of each parameter, given its name."""

    def fill(shards: Shards) -> None:
        for key, shard in shards.items():
            part, _, name = key.partition("/")
            if part == WEIGHT:
                weight(name, shard)
            else:
                shard.values.zero_()

    return fill


def create(
    objective: Objective, optimizer: Recipe, train: Train, settings: BackendConfig, world: World
) -> Backend:
    return settings.implementation("backend").create(objective, optimizer, train, settings, world)


def trainable(objective: Objective) -> dict[str, torch.nn.Parameter]:
    return {name: value for name, value in objective.model.named_parameters() if value.requires_grad}


class BackwardProgress:
    """Which parameters have their gradient of the current micro-batch. Clear `done` before each."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.done: set[int] = set()
        done = self.done
        for parameter in trainable(objective).values():
            parameter.register_post_accumulate_grad_hook(lambda parameter: done.add(id(parameter)))

    def finish(self, device: torch.device) -> None:
        """Give the others a gradient from an idle micro-batch, in the order of any backward pass."""
        if rest := [param for param in trainable(self.objective).values() if id(param) not in self.done]:
            with torch.enable_grad():
                loss, _ = self.objective(self.objective.idle_batch().to(device))
            loss.backward(inputs=rest)
