"""AdamW with its two moments in 8 bits (Dettmers et al., 2022), by bitsandbytes' kernel.

A block of moments that share a scale never crosses from one row to the next. So the state is sharded as its
matrix is, and any number of ranks computes the same. Embeddings and narrow matrices keep fp32 moments.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from mixtune.errors import UserError
from mixtune.training import optim, shards
from mixtune.training.optim import adamw

Tensor = torch.Tensor

_BLOCK = 256  # The kernel's.
_MOMENTS = ("exp_avg", "exp_avg_sq")


def narrowed(parameters: Iterable[Tensor], model: Any) -> list[Tensor]:
    """The parameters that get 8-bit moments. An embedding's sparse, large gradients need fp32 ones."""
    tables = {x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    return [x for x in parameters if x.ndim > 1 and x.shape[-1] >= _BLOCK and x not in tables]


def state_bytes(matrix: Tensor) -> int:
    return 2 * (_BLOCK + 4) * matrix.shape[:-1].numel() * _blocks(matrix)


def _blocks(matrix: Tensor) -> int:
    return -(-matrix.shape[-1] // _BLOCK)


class AdamW(optim.Partial):
    def __init__(
        self, group: dict[str, Any], rest: torch.optim.Optimizer | None, betas: list[float], eps: float
    ) -> None:
        from bitsandbytes import functional

        super().__init__(group, rest)
        self._update, self._betas, self._eps = functional.optimizer_update_8bit_blockwise, betas, eps
        device = shards.local(group["params"][0]).device
        self._codes = [functional.create_dynamic_map(signed).to(device) for signed in (True, False)]

    def step_own(self, matrices: list[Any], lr: float, weight_decay: float) -> None:
        for matrix in matrices:
            if not (state := self.state[matrix]):
                state["step"] = 0
                for name in _MOMENTS:
                    state[f"{name}_codes"] = shards.zeros(matrix, _BLOCK * _blocks(matrix), torch.uint8)
                    state[f"{name}_scales"] = shards.zeros(matrix, _blocks(matrix), torch.float32)
            state["step"] += 1
            local, padding = shards.local(matrix), (0, -matrix.shape[-1] % _BLOCK)
            if not local.numel():
                continue
            weight, gradient = (
                F.pad(x, padding) if any(padding) else x for x in (local, shards.local(matrix.grad))
            )
            codes, scales = (
                [shards.local(state[f"{name}_{part}"]).view(-1) for name in _MOMENTS]
                for part in ("codes", "scales")
            )
            self._update(
                *("adam", gradient.reshape(-1), weight.view(-1), *codes, *self._betas, 0.0, 0.0, self._eps),
                *(state["step"], lr, *self._codes, *scales, weight_decay),
            )
            if weight is not local:
                local.copy_(weight[..., : local.shape[-1]])


class Recipe(adamw.Recipe):
    name, refused = "8-bit AdamW", ("deepspeed",)

    def build(self, parameters: optim.Parameters, model: Any, dtype: torch.dtype) -> torch.optim.Optimizer:
        if not (matrices := narrowed(parameters.values(), model)):
            raise UserError(
                f"optimizer=adamw_8bit would save nothing, as no trained matrix has {_BLOCK} columns. Use "
                "optimizer=adamw."
            )
        return AdamW(*self.divide(parameters, matrices, model, dtype), self.settings.betas, self.settings.eps)
