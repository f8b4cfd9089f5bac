"""An optimizer is one module here, which every backend can use."""

import importlib
from collections.abc import Iterable
from typing import Protocol, cast

import torch

from mixtune.config.training import Train

NamedParameters = Iterable[tuple[str, torch.nn.Parameter]]


class Optimizer(Protocol):
    """What the module of an optimizer defines."""

    STATE: tuple[str, ...]  # The tensors that it keeps per parameter, each of that parameter's shape.

    def build(self, named_parameters: NamedParameters, train: Train) -> torch.optim.Optimizer:
        """Under FSDP the parameters are DTensors. DeepSpeed swaps each group's for one flat shard."""


def load(name: str) -> Optimizer:
    return cast(Optimizer, importlib.import_module(f"{__name__}.{name}"))


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def set_step(optimizer: torch.optim.Optimizer, step: int) -> None:
    """Set the number of updates so far, for an optimizer that counts them."""
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] *= 0  # It may be a number or a tensor.
            state["step"] += step
