"""Finish an interrupted backward pass, for libraries that communicate as each gradient arrives."""

import torch

from mixtune.objectives.base import Objective
from mixtune.training.backends.base import trainable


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
