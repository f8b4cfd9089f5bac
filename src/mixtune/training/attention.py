"""Attention within each piece of a packed sequence, so that examples cannot see each other.

It is registered with transformers as an attention implementation. transformers then builds no mask,
and the cost follows the pieces' own lengths rather than the row's.
"""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

NAME = "mixtune_packed"


class Pieces:
    """Where the pieces of one forward pass lie. What is derived from that is shared by all layers."""

    def __init__(self, lengths: list[int], device: torch.device, varlen: bool = False) -> None:
        self.lengths = lengths
        self.device = device
        self.varlen = varlen
        self._masks: dict[int | None, list[torch.Tensor | None]] = {}

    @functools.cached_property
    def offsets(self) -> torch.Tensor:
        return self._on_device([0, *itertools.accumulate(self.lengths)])

    @functools.cached_property
    def blocks(self) -> list[list[int]]:
        """Neighbouring short pieces share one masked call, as a call per piece would cost more."""
        limit = 1024 if self.device.type == "cuda" else 96
        blocks: list[list[int]] = []
        size = limit
        for length in self.lengths:
            if size + length > limit:
                blocks.append([])
                size = 0
            blocks[-1].append(length)
            size += length
        return blocks

    def masks(self, window: int | None) -> list[torch.Tensor | None]:
        """Per block, which keys each query sees; None where that is plainly causal."""
        if window not in self._masks:
            self._masks[window] = [self._mask(block, window) for block in self.blocks]
        return self._masks[window]

    def _mask(self, block: list[int], window: int | None) -> torch.Tensor | None:
        if len(block) == 1 and (window is None or block[0] <= window):
            return None
        reach = [min(position, (window or length) - 1) for length in block for position in range(length)]
        index = torch.arange(len(reach), device=self.device)
        back = index[:, None] - index
        return (back >= 0) & (back <= self._on_device(reach)[:, None])

    def _on_device(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    pieces: Pieces,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim], as transformers expects."""
    if attention_mask is not None or any(others.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("its attention has a bias, a cap or sinks")
    query, key = query.to(value.dtype), key.to(value.dtype)
    return _attend(query, key, value, pieces, scaling, dropout, sliding_window), None


@torch.compiler.disable
def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pieces: Pieces,
    scale: float | None,
    dropout: float,
    window: int | None,
) -> torch.Tensor:
    if pieces.varlen and not dropout and query.shape[-1] == value.shape[-1]:
        return _varlen(query, key, value, pieces, scale, window)
    if (groups := query.shape[1] // key.shape[1]) > 1:
        # SDPA's fused kernels do not all take grouped heads.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    sizes = [sum(block) for block in pieces.blocks]
    parts = zip(
        query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), pieces.masks(window), strict=True
    )
    outputs = [
        F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale).transpose(
            1, 2
        )
        for q, k, v, mask in parts
    ]
    return torch.cat(outputs, 1)


def _varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pieces: Pieces,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    longest = max(pieces.lengths)
    q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    output = varlen_attn(
        q,
        k,
        v,
        pieces.offsets,
        pieces.offsets,
        longest,
        longest,
        scale=scale,
        window_size=(window - 1 if window and window < longest else -1, 0),
        enable_gqa=q.shape[1] != k.shape[1],
    )
    assert isinstance(output, torch.Tensor)
    return output[None]


def varlen_problem(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why variable-length FlashAttention cannot be used here, or None if it matches SDPA both ways."""
    results = []
    try:
        for varlen in (True, False):
            torch.manual_seed(0)
            inputs = [
                torch.randn(1, heads, 24, head_size, device=device, dtype=dtype, requires_grad=True)
                for heads in (4, 2, 2)
            ]
            output = _attend(*inputs, Pieces([7, 1, 16], device, varlen), None, 0.0, None)
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    except (RuntimeError, ValueError, ImportError) as error:
        return str(error).strip().splitlines()[0]
    agree = all((ours - theirs).norm() <= 0.05 * theirs.norm() for ours, theirs in zip(*results, strict=True))
    return None if agree else "it disagrees with SDPA"


AttentionInterface.register(NAME, attend)
