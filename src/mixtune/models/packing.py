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
from torch.utils.checkpoint import checkpoint

from mixtune.models.attention import Scoring, repeat_kv
from mixtune.models.tiles import Tile, TiledAttention

Tensor = torch.Tensor

# Up to this many keys, a piece's probabilities take less memory than its layer's other activations.
_MOST_KEYS_KEPT = 1024
_TILE = 128  # The most queries in a tile.
_MAX_FLASH_HEAD_DIM = 256
_MAX_TILE = 512  # For attention that materialises the scores.
_LEAST_FILLED = 0.7  # Each piece fills at least this fraction of its stack's width.


def flash_takes(query_size: int, value_size: int) -> bool:
    """Whether FlashAttention has a kernel for heads of these sizes. A model's layers may differ in them."""
    return query_size == value_size <= _MAX_FLASH_HEAD_DIM and query_size % 8 == 0


class PackedLayout:
    """Where the pieces of one micro-batch lie. What is derived from that is shared by all layers.

    A piece has `lengths` keys, but no queries for its `shared` first tokens, which an earlier piece holds.
    `key_index` says where each piece's keys then lie.
    """

    def __init__(
        self,
        device: torch.device,
        lengths: list[int],
        shared: list[int] | None = None,
        key_index: Tensor | None = None,
        varlen: bool = False,
    ) -> None:
        shared = shared or [0] * len(lengths)
        self.varlen, self.device = varlen, device
        self.keys = lengths
        self.queries = [length - left_out for length, left_out in zip(lengths, shared, strict=True)]
        self.key_index = key_index if any(shared) else None
        self._masks: dict[Any, list[Tensor | None]] = {}
        self._tiles: dict[int | None, list[Tile]] = {}
        self._spanned: dict[int | None, list[tuple[Tensor, slice]]] = {}

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """All four tensors are [tokens, heads, dim]."""
        if self.key_index is not None:
            key, value = key.index_select(0, self.key_index), value.index_select(0, self.key_index)
        if not scoring.can_fuse:
            return self._scored(query, key, value, scoring)
        scale, dropout, window = scoring.scale, scoring.dropout, scoring.window
        if self.varlen and not dropout and flash_takes(query.shape[-1], value.shape[-1]):
            return self._flash(query, key, value, scale, window)
        if self.device.type == "cpu" and value.dtype is torch.bfloat16 and not dropout:
            return TiledAttention.apply(query, key, value, scale, self.tiles(window))
        if query.is_cuda:
            key, value = repeat_kv(key, query.shape[1]), repeat_kv(value, query.shape[1])
        queries, keys = ([sum(sizes[block]) for block in self.blocks] for sizes in (self.queries, self.keys))
        masks = self.masks(window, value.dtype)
        parts = zip(query.split(queries), key.split(keys), value.split(keys), masks, strict=True)
        return torch.cat([_block(*part, scoring) for part in parts])

    def _scored(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Attend a few queries at a time. The backward pass recomputes their scores."""

        def part(
            query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, span: Tensor, keys: slice
        ) -> Tensor:
            query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
            output = scoring._replace(sinks=sinks).attend(query, key, value, _seen(span, keys))
            return output.squeeze(0).transpose(0, 1)

        tiles, outputs = self._scored_tiles(scoring.window), []
        has_dropout = bool(scoring.dropout)
        queries = query.split([span.shape[1] for span, _ in tiles])
        for chunk, (span, keys) in zip(queries, tiles, strict=True):
            arguments = (chunk, key[keys], value[keys], scoring.sinks, span, keys)
            outputs.append(checkpoint(part, *arguments, use_reentrant=False, preserve_rng_state=has_dropout))
        return torch.cat(outputs)

    def _scored_tiles(self, window: int | None) -> list[tuple[Tensor, slice]]:
        """For each tile of queries, their `_spans` on the device and the keys that any of them attends to."""
        if window not in self._spanned:
            # A tile that spans several pieces scores pairs that cannot see each other.
            size = int(np.clip(sum(self.queries) // len(self.queries) // 2, _TILE, _MAX_TILE))
            first, last = spans = self._spans(window)
            keys = [
                slice(int(first[at : at + size].min()), int(last[at : at + size].max()) + 1)
                for at in range(0, len(first), size)
            ]
            self._spanned[window] = list(zip(self._on_device(spans).split(size, 1), keys, strict=True))
        return self._spanned[window]

    def _spans(self, window: int | None) -> np.ndarray:
        """[2, queries]: the first and the last key that each query attends to."""
        ends = np.cumsum(self.keys)
        last = np.concatenate([np.arange(end - n, end) for end, n in zip(ends, self.queries, strict=True)])
        first = np.maximum(np.repeat(ends - self.keys, self.queries), last + 1 - (window or ends[-1]))
        return np.stack([first, last])

    @functools.cached_property
    def stacks(self) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
        """The whole pieces, padded in stacks: their shapes, their tokens, and where each token went."""
        lengths, starts = np.array(self.keys), np.cumsum(self.keys) - self.keys
        left, shapes, keys = np.argsort(-lengths, kind="stable"), [], list[np.ndarray]()
        where = np.empty(lengths.sum(), np.int64)  # Of each key.
        while len(left):
            steps = np.arange(lengths[left[0]])
            stack, left = np.split(left, [np.count_nonzero(lengths[left] >= _LEAST_FILLED * len(steps))])
            real = (steps < lengths[stack, None]).ravel()
            picked = (starts[stack, None] + np.minimum(steps, lengths[stack, None] - 1)).ravel()
            where[picked[real]] = sum(map(len, keys)) + np.flatnonzero(real)
            shapes.append((len(stack), len(steps)))
            keys.append(picked)
        gathered = self._on_device(np.concatenate(keys))
        gathered = gathered if self.key_index is None else self.key_index.index_select(0, gathered)
        return shapes, gathered, self._on_device(where[self._spans(None)[1]])

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        longest = max(self.keys)
        options: dict[str, Any] = {"window_size": (window - 1 if window and window < longest else -1, 0)}
        if _has_gqa_flag(varlen_attn):  # Before this flag, the kernel always accepted grouped heads.
            options["enable_gqa"] = query.shape[1] != key.shape[1]
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        cu_seq_q, cu_seq_k = self.offsets
        output = varlen_attn(
            query, key, value, cu_seq_q, cu_seq_k, max(self.queries), longest, scale=scale, **options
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

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor | None]:
        """Per block, 0 where a query sees a key and -inf elsewhere; None if SDPA can do without."""
        if (window, dtype) not in self._masks:
            sizes = [sum(self.queries[block]) for block in self.blocks]
            spans, end = self._on_device(self._spans(window)).split(sizes, 1), 0
            masks: list[Tensor | None] = []
            for block, span in zip(self.blocks, spans, strict=True):
                queries, keys = self.queries[block], self.keys[block]
                start, end = end, end + sum(keys)
                if queries == keys and len(keys) == 1 and (window is None or keys[0] <= window):
                    masks.append(None)
                else:
                    masks.append(torch.where(_seen(span, slice(start, end)), 0.0, -torch.inf).to(dtype))
            self._masks[window, dtype] = masks
        return self._masks[window, dtype]

    def tiles(self, window: int | None) -> list[Tile]:
        """The blocks, with long ones cut into equal parts."""
        if window not in self._tiles:
            first, last = self._spans(window)
            tiles, done = [], 0
            for block in self.blocks:
                count, kept = sum(self.queries[block]), sum(self.keys[block]) <= _MOST_KEYS_KEPT
                for at in np.array_split(np.arange(done, done + count), -(-count // _TILE)):
                    lows, highs = first[at, None, None], last[at, None, None]
                    start, end = int(lows.min()), int(highs.max()) + 1
                    columns = np.arange(highs.min() if lows.max() == start else start, end)
                    seen = torch.from_numpy((lows <= columns) & (columns <= highs))
                    mask = torch.where(seen, 0.0, -torch.inf).bfloat16()
                    tiles.append(Tile(len(at), slice(start, end), mask, kept))
                done += count
            self._tiles[window] = tiles
        return self._tiles[window]

    def _on_device(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)


def _seen(spans: Tensor, keys: slice) -> Tensor:
    """[queries, keys]: which of `keys` lie within each query's `_spans`."""
    columns = torch.arange(keys.start, keys.stop, device=spans.device)
    return (spans[0, :, None] <= columns) & (columns <= spans[1, :, None])


@functools.cache
def _has_gqa_flag(kernel: Any) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters


def _block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    grouped = query.shape[1] != key.shape[1]
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, scoring.dropout, mask is None, scale=scoring.scale, enable_gqa=grouped
    )
    return output.squeeze(0).transpose(0, 1)
