"""Training's attention within each piece of a packed sequence, so that examples cannot see each other.

The cost follows the pieces' own lengths rather than the row's.
"""

import functools
import inspect
import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from mixtune.models.attention import repeat_kv

Tensor = torch.Tensor

# Up to this many keys, a block's probabilities take less memory than its layer's other activations.
_MOST_KEYS_BY_PRODUCTS = 1024
_WIDEST_FLASH_HEAD = 256


def flash_takes(query_size: int, value_size: int) -> bool:
    """Whether FlashAttention has a kernel for heads of these sizes. A model's layers may differ in them."""
    return query_size == value_size <= _WIDEST_FLASH_HEAD and query_size % 8 == 0


class PackedLayout:
    """Where the pieces of one micro-batch lie. What is derived from that is shared by all layers.

    `positions` is [tokens], each counted within its piece. A piece has `lengths` keys, but no queries for its
    `shared` first tokens, which an earlier piece holds. `key_index` says where each piece's keys then lie.
    """

    def __init__(
        self,
        positions: Tensor,
        lengths: list[int],
        shared: list[int] | None = None,
        key_index: Tensor | None = None,
        varlen: bool = False,
    ) -> None:
        shared = shared or [0] * len(lengths)
        self.varlen, self.device, self.positions = varlen, positions.device, positions
        self.keys = lengths
        self.queries = [length - left_out for length, left_out in zip(lengths, shared, strict=True)]
        self.key_index = key_index if any(shared) else None
        self._masks: dict[Any, list[Tensor | None]] = {}

    @torch.compiler.disable
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        """All four tensors are [tokens, heads, dim]."""
        if self.key_index is not None:
            key, value = key.index_select(0, self.key_index), value.index_select(0, self.key_index)
        if self.varlen and not dropout and flash_takes(query.shape[-1], value.shape[-1]):
            return self._flash(query, key, value, scale, window)
        if query.is_cuda:
            key, value = repeat_kv(key, query.shape[1]), repeat_kv(value, query.shape[1])
        queries, keys = ([sum(sizes[block]) for block in self.blocks] for sizes in (self.queries, self.keys))
        masks = self.masks(window, value.dtype, query.shape[1] // key.shape[1])
        parts = zip(query.split(queries), key.split(keys), value.split(keys), masks, strict=True)
        return torch.cat([_block(*part, scale, dropout) for part in parts])

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        longest = max(self.keys)
        options: dict[str, Any] = {"window_size": (window - 1 if window and window < longest else -1, 0)}
        if _has_gqa_flag(varlen_attn):  # Before it, the kernel took grouped heads unasked.
            options["enable_gqa"] = query.shape[1] != key.shape[1]
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        of_queries, of_keys = self.offsets
        output = varlen_attn(
            query, key, value, of_queries, of_keys, max(self.queries), longest, scale=scale, **options
        )
        assert isinstance(output, Tensor)
        return output

    @functools.cached_property
    def offsets(self) -> Tensor:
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

    def masks(self, window: int | None, dtype: torch.dtype, groups: int) -> list[Tensor | None]:
        """Per block, 0 where a query sees a key and -inf elsewhere; None if SDPA can do without."""
        if (window, dtype, groups) not in self._masks:
            positions = self.positions.split([sum(self.queries[block]) for block in self.blocks])
            masks: list[Tensor | None] = []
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
        position: Tensor,
        window: int | None,
        dtype: torch.dtype,
    ) -> Tensor:
        first_key = self._on_device(np.repeat(np.cumsum(keys) - keys, queries))
        back = (first_key + position)[:, None] - torch.arange(sum(keys), device=self.device)
        reach = position.clamp(max=window - 1) if window else position
        return torch.where((back >= 0) & (back <= reach[:, None]), 0.0, -torch.inf).to(dtype)

    def _on_device(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)


@functools.cache
def _has_gqa_flag(kernel: Any) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters


def _by_products(device: torch.device, dtype: torch.dtype, keys: int) -> bool:
    """On a CPU, SDPA's bf16 kernel is several times slower than plain matrix products."""
    return device.type == "cpu" and dtype is torch.bfloat16 and keys <= _MOST_KEYS_BY_PRODUCTS


def _block(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
) -> Tensor:
    query, key, value = (each.transpose(0, 1) for each in (query, key, value))
    if mask is None or not _by_products(value.device, value.dtype, key.shape[1]):
        grouped = len(query) != len(key)
        output = F.scaled_dot_product_attention(
            query[None], key[None], value[None], mask, dropout, mask is None, scale=scale, enable_gqa=grouped
        )
        return output.squeeze(0).transpose(0, 1)
    # The heads that share a key head act as that head's queries, so no key is copied.
    scores = torch.baddbmm(mask, query.reshape(len(key), -1, query.shape[2]), key.mT, alpha=scale)
    return torch.bmm(F.dropout(scores.softmax(-1), dropout), value).view(*query.shape[:2], -1).transpose(0, 1)
