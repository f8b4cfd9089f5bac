"""A backend wraps the model, steps it, and reads and writes its state as whole tensors."""

import importlib
from typing import Protocol

import torch

from mixtune.config.schema import Config
from mixtune.training.micro_batches import MicroBatch
from mixtune.training.objectives.causal import Objective
from mixtune.training.world import World

# What a checkpoint holds of each trainable tensor: its value and AdamW's two moments.
PARTS = ("weight", "exp_avg", "exp_avg_sq")
BETAS = (0.9, 0.999)
EPSILON = 1e-8
FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_WINDOW = 1000  # Steps without an overflow before the fp16 loss scale doubles.


class Backend(Protocol):
    """Every method is a collective. Rank 0's weights are the ones that all ranks start from."""

    module: torch.nn.Module
    shapes: dict[str, torch.Size]  # Of the trainable tensors, by their names in the model.
    held: int  # How many of the model's parameters this rank keeps.

    def accumulate(self, batch: MicroBatch, weight: float, last: bool) -> torch.Tensor:
        """Add the gradient of `weight` times the loss of all ranks. Returns each token's loss."""

    def update(self, lr: float) -> float:
        """Clip, step and clear the gradients. Returns their norm; if it is not finite nothing changed."""

    def read(self, name: str, part: str) -> torch.Tensor:
        """One of `PARTS` of a trainable tensor, whole and in fp32."""

    def write(self, name: str, part: str, value: torch.Tensor) -> None:
        """The reverse of `read`."""

    def weights_written(self, step: int) -> None:
        """Called after all weights are written and before any moment is, with the steps done."""


def create(objective: Objective, config: Config, world: World) -> Backend:
    module = importlib.import_module(f"{__name__}.{config.backend.kind}")
    return module.create(objective, config, world)


def trainable(objective: Objective) -> dict[str, torch.nn.Parameter]:
    return {name: value for name, value in objective.model.named_parameters() if value.requires_grad}


def decay_groups(shapes: dict[str, torch.Size], weight_decay: float) -> list[tuple[list[str], float]]:
    """Names with their weight decay. Biases and norms have none."""
    matrices = [name for name, shape in shapes.items() if len(shape) > 1]
    vectors = [name for name, shape in shapes.items() if len(shape) <= 1]
    return [(names, decay) for names, decay in ((matrices, weight_decay), (vectors, 0.0)) if names]
