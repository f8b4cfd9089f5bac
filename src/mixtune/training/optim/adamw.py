"""AdamW (Loshchilov and Hutter, 2019), with torch's fused kernel."""

from typing import Any

import torch

from mixtune.training import optim


class Recipe(optim.Recipe):
    name, state = "fused AdamW", ("exp_avg", "exp_avg_sq")

    def build(self, parameters: optim.Parameters, model: Any, dtype: torch.dtype) -> torch.optim.Optimizer:
        (beta1, beta2), groups = self.settings.betas, self.groups(parameters.values())
        return torch.optim.AdamW(groups, self.train.lr, (beta1, beta2), self.settings.eps, fused=True)

    def divide(
        self, parameters: optim.Parameters, matrices: list[Any], model: Any, dtype: torch.dtype
    ) -> tuple[dict[str, Any], torch.optim.Optimizer | None]:
        """For an `optim.Partial`: the group of the `matrices`, and AdamW for the other parameters."""
        taken = set(matrices)
        others = {name: value for name, value in parameters.items() if value not in taken}
        group = {"params": matrices, "weight_decay": self.train.weight_decay, "lr": self.train.lr}
        return group, Recipe.build(self, others, model, dtype) if others else None
