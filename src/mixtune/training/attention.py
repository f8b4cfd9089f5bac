"""Attention within each piece of a packed sequence, so that examples cannot see each other.

It is registered with transformers as an attention implementation. transformers then builds no mask,
and the cost follows the pieces' own lengths rather than the row's.
"""

import functools
import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from mixtune.training.micro_batches import MicroBatch, from_pieces

NAME = "mixtune_packed"
# Up to this many keys, a block's probabilities take less memory than its layer's other activations.
_MOST_KEYS_BY_PRODUCTS = 1024


class Pieces:
    """Where the pieces of one forward pass lie. What is derived from that is shared by all layers."""

    def __init__(self, batch: MicroBatch, varlen: bool = False) -> None:
        self.varlen, self.device = varlen, batch.input_ids.device
        self.positions = batch.position_ids[0]
        # A piece has a key for each of its inputs, but no query for those of a shared prefix.
        self.keys = batch.lengths
        self.queries = [
            length - left for length, left in zip(batch.lengths, batch.prefix_lengths, strict=True)
        ]
        self.key_index = batch.context if any(batch.prefix_lengths) else None
        self.windowed = False  # Whether any layer has asked for a sliding window.
        self._masks: dict[Any, list[torch.Tensor | None]] = {}

    @functools.cached_property
    def offsets(self) -> torch.Tensor:
        """Where each piece's queries start, and its keys."""
        return self._on_device([[0, *itertools.accumulate(sizes)] for sizes in (self.queries, self.keys)])

    @functools.cached_property
    def blocks(self) -> list[slice]:
        """Neighbouring short pieces share one masked call, as a call per piece would cost more."""
        limit = 1024 if self.device.type == "cuda" else 96
        starts, size = [], limit
        for piece, length in enumerate(self.keys):
            if size + length > limit:
                starts.append(piece)
                size = 0
            size += length
        return [slice(start, end) for start, end in itertools.pairwise([*starts, len(self.keys)])]

    def masks(self, window: int | None, dtype: torch.dtype, groups: int) -> list[torch.Tensor | None]:
        """Per block, 0 where a query sees a key and -inf elsewhere; None if SDPA can do without."""
        if (window, dtype, groups) not in self._masks:
            positions = self.positions.split([sum(self.queries[block]) for block in self.blocks])
            masks: list[torch.Tensor | None] = []
            for block, position in zip(self.blocks, positions, strict=True):
                queries, keys = self.queries[block], self.keys[block]
                if _by_products(self.device, dtype, sum(keys)):
                    masks.append(self._mask(queries, keys, position, window, dtype).repeat(groups, 1))
                elif queries == keys and len(keys) == 1 and (window is None or keys[0] <= window):
                    masks.append(None)
                else:
                    masks.append(self._mask(queries, keys, position, window, dtype))
            self._masks[window, dtype, groups] = masks
        return self._masks[window, dtype, groups]

    def _mask(
        self,
        queries: list[int],
        keys: list[int],
        position: torch.Tensor,
        window: int | None,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        first_key = self._on_device(np.repeat(np.cumsum(keys) - keys, queries))
        back = (first_key + position)[:, None] - torch.arange(sum(keys), device=self.device)
        reach = position.clamp(max=window - 1) if window else position
        return torch.where((back >= 0) & (back <= reach[:, None]), 0.0, -torch.inf).to(dtype)

    def _on_device(self, values: Any) -> torch.Tensor:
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
    pieces.windowed |= sliding_window is not None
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
    if pieces.key_index is not None:
        key, value = key.index_select(2, pieces.key_index), value.index_select(2, pieces.key_index)
    if pieces.varlen and not dropout and query.shape[-1] == value.shape[-1]:
        return _varlen(query, key, value, pieces, scale, window)
    if (groups := query.shape[1] // key.shape[1]) > 1 and query.is_cuda:
        # CUDA's fused kernel for masks does not take grouped heads.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    queries, keys = (
        [sum(sizes[block]) for block in pieces.blocks] for sizes in (pieces.queries, pieces.keys)
    )
    masks = pieces.masks(window, value.dtype, query.shape[1] // key.shape[1])
    parts = zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), masks, strict=True)
    return torch.cat([_block(*part, scale, dropout).transpose(1, 2) for part in parts], 1)


def _by_products(device: torch.device, dtype: torch.dtype, keys: int) -> bool:
    """On a CPU, SDPA's bf16 kernel is several times slower than plain matrix products."""
    return device.type == "cpu" and dtype is torch.bfloat16 and keys <= _MOST_KEYS_BY_PRODUCTS


def _block(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    dropout: float,
) -> torch.Tensor:
    if mask is None or not _by_products(value.device, value.dtype, key.shape[2]):
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, mask is None, scale=scale, enable_gqa=grouped
        )
    # The heads that share a key head act as that head's queries, so no key is copied.
    rows = query.reshape(key.shape[1], -1, query.shape[3])
    scores = torch.baddbmm(mask, rows, key.squeeze(0).mT, alpha=scale or query.shape[3] ** -0.5)
    return torch.bmm(F.dropout(scores.softmax(-1), dropout), value.squeeze(0)).view(*query.shape[:3], -1)


def _varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pieces: Pieces,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    longest = max(pieces.keys)
    q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    output = varlen_attn(
        q,
        k,
        v,
        pieces.offsets[0],
        pieces.offsets[1],
        max(pieces.queries),
        longest,
        scale=scale,
        window_size=(window - 1 if window and window < longest else -1, 0),
        enable_gqa=q.shape[1] != k.shape[1],
    )
    assert isinstance(output, torch.Tensor)
    return output[None]


def varlen_problem(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why variable-length FlashAttention cannot be used here, or None if it matches SDPA both ways."""
    # Three pieces, of which the last shares 10 inputs with the first.
    ids, lengths = np.array([*range(14), 0, 0, *range(10), *[0] * 9]), np.array([14, 2, 19])
    batch = from_pieces(ids, ids >= 0, np.cumsum(lengths) - lengths, lengths, lengths * 0, True).to(device)
    tokens, results = batch.input_ids.numel(), []
    try:
        for varlen in (True, False):
            torch.manual_seed(0)
            inputs = [
                torch.randn(1, heads, tokens, head_size, device=device, dtype=dtype, requires_grad=True)
                for heads in (4, 2, 2)
            ]
            query, key, value = inputs
            output = _attend(query, key, value, Pieces(batch, varlen), None, 0.0, None)
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    except (RuntimeError, ValueError, ImportError) as error:
        return str(error).strip().splitlines()[0]
    agree = all((ours - theirs).norm() <= 0.05 * theirs.norm() for ours, theirs in zip(*results, strict=True))
    return None if agree else "it disagrees with SDPA"


AttentionInterface.register(NAME, attend)
