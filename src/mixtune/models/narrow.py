"""Read checkpoints that were published in FP8 or MXFP4 as plain, lazy tensors.

transformers can dequantise them too, but only all at once and in memory.
"""

from typing import Any

import torch

from mixtune.errors import UserError
from mixtune.models import lazy

Tensor = torch.Tensor


def widened(state: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """`settings` is the checkpoint's `quantization_config`."""
    plain = {key: state[key] for key in state if not key.endswith(("activation_scale", "input_scale"))}
    for name in state:
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            plain[stem] = _from_mxfp4(plain.pop(name), plain.pop(f"{stem}_scales"))
        elif name.endswith("_scale_inv"):
            stem = name.removesuffix("_scale_inv")
            plain[stem] = _from_fp8(stem, state[stem], plain.pop(name), settings.get("weight_block_size"))
    if left := [name for name, value in plain.items() if value.is_floating_point() and value.itemsize == 1]:
        raise UserError(
            f"model.name: {left[0]} is in FP8, with no scale that mixtune knows. Name the original model."
        )
    return plain


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, outputs, groups, size = blocks.shape
    return lazy.of(
        (experts, groups * size * 2, outputs),
        lambda: convert_moe_packed_tensors(lazy.read(blocks), lazy.read(scales), dtype=torch.float32),
    )


def _from_fp8(name: str, codes: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    if not (codes.is_floating_point() and scales.is_floating_point()):
        raise UserError(
            f"model.name: {name} is packed in a way that mixtune cannot read. Name the original model."
        )

    def read() -> Tensor:
        factors = lazy.read(scales).float()
        for axis, size in zip((-2, -1), block or (), strict=False):
            if factors.ndim > 1:  # The last block may be partial.
                factors = factors.repeat_interleave(size, axis).narrow(axis, 0, codes.shape[axis])
        return lazy.read(codes).float() * factors

    return lazy.of(codes.shape, read)
