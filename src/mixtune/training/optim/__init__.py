"""An optimizer is the module here of its name, with a subclass of `Recipe`."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from mixtune.config.optimizer import Optimizer
from mixtune.config.training import Train
from mixtune.errors import UserError

Parameters = Mapping[str, torch.nn.Parameter]


class Recipe(ABC):
    """How to build an optimizer, and what a backend must know of it."""

    name: str  # For the line that starts a run.
    # The tensors that it keeps for every parameter, each of that parameter's shape. DeepSpeed needs these.
    state: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()  # The backends on which it would compute something else.

    def __init__(self, settings: Optimizer, train: Train) -> None:
        self.settings, self.train = settings, train

    @abstractmethod
    def build(self, parameters: Parameters, model: Any, dtype: torch.dtype) -> torch.optim.Optimizer:
        """Under FSDP the parameters are DTensors. DeepSpeed swaps each group's for one flat shard.

        `dtype` is that of the model's matmuls."""

    def groups(self, parameters: Iterable[torch.Tensor]) -> list[dict[str, Any]]:
        """Biases and norms get no weight decay."""
        listed = list(parameters)
        groups = [
            {"params": [p for p in listed if p.ndim > 1], "weight_decay": self.train.weight_decay},
            {"params": [p for p in listed if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]

    def check_backend(self, kind: str) -> None:
        if kind in self.refused:
            taken = " or ".join(name for name in ("single", "ddp", "fsdp") if name not in self.refused)
            raise UserError(
                f"{self.name} needs whole tensors, and backend={kind} gives it parts. Use backend={taken}."
            )


class Partial(torch.optim.Optimizer, ABC):
    """Updates the matrices in `group` itself, and leaves all other parameters to the optimizer `rest`."""

    def __init__(self, group: dict[str, Any], rest: torch.optim.Optimizer | None) -> None:
        super().__init__([group], {})
        self._rest = rest
        if rest:
            self.param_groups += rest.param_groups
            rest.state = self.state

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if self._rest:
            self._rest.step()
        group = self.param_groups[0]
        matrices = [p for p in group["params"] if p.grad is not None]
        self.step_own(matrices, group["lr"], group["weight_decay"])

    @abstractmethod
    def step_own(self, matrices: list[torch.Tensor], lr: float, weight_decay: float) -> None: ...


def create(settings: Optimizer, train: Train) -> Recipe:
    module = importlib.import_module(f"{__name__}.{'custom' if settings._target_ else settings.kind}")
    return module.Recipe(settings, train)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def set_step(optimizer: torch.optim.Optimizer, step: int) -> None:
    """Set the number of updates so far, for an optimizer that counts them."""
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] *= 0  # It may be a number or a tensor.
            state["step"] += step


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Allocate it by a no-op step, so that a checkpoint can be loaded and no update needs new memory."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
    set_lr(optimizer, 0.0)
    optimizer.step()
    optimizer.zero_grad()
    set_step(optimizer, 0)
    for parameter in list(optimizer.state):  # Some add the weight decay to the gradient, and so to this.
        for value in saved_state(optimizer, parameter).values():
            value.zero_()


def saved_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """The optimizer state of `parameter` that a checkpoint holds."""
    state = optimizer.state.get(parameter, {})
    return {part: value for part, value in state.items() if part != "step" and torch.is_tensor(value)}
