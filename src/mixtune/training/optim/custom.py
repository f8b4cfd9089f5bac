"""The class in `optimizer._target_`. A few steps on a small matrix test resuming and sharding with it."""

import copy
from typing import Any

import torch

from mixtune.config.optimizer import Optimizer
from mixtune.config.training import Train
from mixtune.data.readers.streams import blame
from mixtune.errors import UserError
from mixtune.imports import load_target
from mixtune.models.compiler import differ
from mixtune.training import optim

Tensor = torch.Tensor

_KEY = "optimizer._target_"
_SIDE = 160  # Some optimizers treat only large matrices in their own way.
_STEPS, _STOP, _LR = 4, 2, 1e-2


class Recipe(optim.Recipe):
    def __init__(self, settings: Optimizer, train: Train) -> None:
        super().__init__(settings, train)
        self.name = str(settings._target_)
        self._class = load_target(self.name, _KEY)
        draw = torch.Generator().manual_seed(0)
        self._start, *self._gradients = torch.randn(1 + _STEPS, _SIDE, _SIDE, generator=draw)
        with blame(f"{_KEY}: {self.name}"):
            expected, optimizer = self._run_steps([self._start.clone()], range(_STEPS))
            resumed = self._run_with_resume()
        if train.weight_decay and "weight_decay" not in optimizer.defaults:
            raise UserError(f"{_KEY}: {self.name} has no weight decay. Set train.weight_decay=0.")
        kept = optim.saved_state(optimizer, optimizer.param_groups[0]["params"][0])
        if differ(resumed, expected, 1e-4) or any(value.dtype != torch.float32 for value in kept.values()):
            raise UserError(
                f"{_KEY}: {self.name} cannot be used, as a run with it could not be continued. A checkpoint "
                "holds the number of steps and fp32 tensors that start at 0, and it needs more."
            )
        self.state = tuple(kept)
        same_shape = all(value.shape == self._start.shape for value in kept.values())
        if not (same_shape and self._is_elementwise(expected)):
            self.refused = ("fsdp", "deepspeed")

    def build(self, parameters: optim.Parameters, model: Any, dtype: torch.dtype) -> torch.optim.Optimizer:
        with blame(f"{_KEY}: {self.name}"):
            return self._create(self.groups(parameters.values()))

    def _create(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return self._class(groups, lr=self.train.lr, **copy.deepcopy(self.settings.args))

    def _run_steps(
        self, parts: list[Tensor], steps: range, optimizer: torch.optim.Optimizer | None = None
    ) -> tuple[Tensor, torch.optim.Optimizer]:
        """How far these `parts` of the matrix are from its start after the `steps`."""
        optimizer = optimizer or self._create([{"params": parts, "weight_decay": self.train.weight_decay}])
        for step in steps:
            for part, gradient in zip(parts, self._gradients[step].chunk(len(parts)), strict=True):
                part.grad = gradient.reshape(part.shape).clone()
            optim.set_lr(optimizer, _LR / (1 + step))
            optimizer.step()
        return torch.cat([part.flatten() for part in parts]) - self._start.flatten(), optimizer

    def _run_with_resume(self) -> Tensor:
        """The same steps, with the state saved and restored halfway."""
        matrix, saved = self._start.clone(), dict[str, Tensor]()
        for steps in (range(_STOP), range(_STOP, _STEPS)):
            optimizer = self._run_steps([matrix], range(0))[1]
            optim.allocate_state(optimizer)
            for part, value in saved.items():
                optimizer.state[matrix][part].copy_(value)
            optim.set_step(optimizer, steps.start)
            moved, _ = self._run_steps([matrix], steps, optimizer)
            saved = optim.saved_state(optimizer, matrix)
        return moved

    def _is_elementwise(self, expected: Tensor) -> bool:
        halves = [half.flatten().clone() for half in self._start.chunk(2)]
        try:
            return not differ(self._run_steps(halves, range(_STEPS))[0], expected, 1e-4)
        except (RuntimeError, ValueError, AssertionError, IndexError):  # It wants matrices.
            return False
