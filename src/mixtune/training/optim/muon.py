"""Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for all else.

Updates are scaled to the size of AdamW's (Liu et al., 2025), so one rate serves both. torch's own Muon takes
neither sharded matrices nor stacks of experts, and always rounds to bf16, so that backends would disagree.
"""

from typing import Any

import torch
import torch.distributed as dist
from transformers.pytorch_utils import Conv1D

from mixtune.models import load
from mixtune.training import optim, shards
from mixtune.training.optim import adamw

Tensor = torch.Tensor

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_RMS = 0.2


def orthogonalised(matrices: Tensor) -> Tensor:
    """[..., rows, columns], with each matrix's singular values brought near 1 by Newton-Schulz."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    a, b, c = _COEFFICIENTS
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = stack @ stack.mT
        stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), stack, beta=a)
    return stack.view(matrices.shape)


class Muon(optim.Partial):
    def __init__(
        self, group: dict[str, Any], rest: torch.optim.Optimizer | None, momentum: float, dtype: torch.dtype
    ) -> None:
        super().__init__(group, rest)
        self._momentum, self._dtype = momentum, dtype

    def step_own(self, matrices: list[Tensor], lr: float, weight_decay: float) -> None:
        # Each rank orthogonalises one matrix of each group, and sends it to the others.
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        for start in range(0, len(matrices), ranks):
            group = matrices[start : start + ranks]
            updates = [self._direction(m) for m in group]
            if rank < len(group):
                updates[rank] = orthogonalised(updates[rank]).contiguous()
            for owner, (matrix, update) in enumerate(zip(group, updates, strict=True)):
                if ranks > 1:
                    dist.broadcast(update, owner)
                local, scale = shards.local(matrix), _ADAMW_RMS * max(matrix.shape[-2:]) ** 0.5
                local.mul_(1 - lr * weight_decay)
                local.add_(shards.part_of(update, matrix).to(local.device), alpha=-lr * scale)

    def _direction(self, matrix: Any) -> Tensor:
        """The Nesterov momentum, gathered from all shards."""
        if not (state := self.state[matrix]):
            state["momentum_buffer"] = torch.zeros_like(matrix)
        gradient, kept = shards.local(matrix.grad), shards.local(state["momentum_buffer"])
        ahead = gradient.lerp(kept.lerp_(gradient, 1 - self._momentum), self._momentum).to(self._dtype)
        return shards.whole(ahead, matrix).contiguous()


class Recipe(adamw.Recipe):
    name, refused = "Muon", ("deepspeed",)

    def build(self, parameters: optim.Parameters, model: Any, dtype: torch.dtype) -> torch.optim.Optimizer:
        inside = {
            id(value)
            for layer in load.layers(model)
            for name, module in layer.named_modules()
            for value in module.parameters(recurse=False)
            if (value.ndim == 2 and isinstance(module, torch.nn.Linear | Conv1D))
            or (value.ndim == 3 and "expert" in name)
        }
        matrices = [value for value in parameters.values() if id(value) in inside]
        group, rest = self.divide(parameters, matrices, model, dtype)
        # Small gradients would underflow in fp16.
        return Muon(group, rest, self.settings.momentum, dtype if dtype is torch.bfloat16 else torch.float32)
