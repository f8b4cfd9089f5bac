"""The engine's two kinds of forward pass, prefill and decoding, and the keys and values that they keep.

The model sees a single row with no padding and no cache. That needs nothing of transformers but its attention
interface, so it works for most architectures and across versions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mixtune.generation.native import cpu
from mixtune.models import attention
from mixtune.models.attention import Scoring
from mixtune.models.products import has_wide_output

Tensor = torch.Tensor
Layers = list[tuple[Tensor, Tensor]]  # Keys and values, for each layer.

_SCORED_QUERIES = 256  # At a time, where the scores are written out.
_MIN_RAGGED_BATCH = 8  # Fewer sequences do not make up for the overhead of `cpu.Ragged`.


class Forward:
    """An `attention.Layout`. `prefix` holds the shared keys and values, [heads, tokens, dim]."""

    def __init__(self, prefix: Layers, longest: int) -> None:
        """No sequence has more than `longest` tokens after the prefix."""
        self.prefix = prefix
        self.shared = prefix[0][0].shape[1] if prefix else 0
        self.longest = self.shared + longest
        self.layer = 0
        self.windowed = False  # Whether any layer has named its window.
        self._positions = torch.empty(0)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.windowed |= scoring.window is not None
        window = scoring.window if scoring.window and scoring.window < self.longest else None
        output = self._attend(query, key, value, scoring._replace(window=window, dropout=0.0))
        self.layer += 1
        return output

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """All four are [tokens, heads, dim]."""
        raise NotImplementedError

    def _seen(self, window: int | None) -> Tensor:
        """[sequences, 1, queries, keys], with the prefix's keys first. All layers of one window share it."""
        if window not in self._masks:
            seen, queries, keys = self._own_keys()
            seen = F.pad(seen, (self.shared, 0), value=True)
            if window:
                earlier = torch.arange(self.shared, device=keys.device).expand(len(keys), -1)
                seen = seen & (queries[:, :, None] - torch.cat([earlier, keys], 1)[:, None] < window)
            self._masks[window] = seen[:, None]
        return self._masks[window]

    def _own_keys(self) -> tuple[Tensor, Tensor, Tensor]:
        """Which of its sequence's keys each query sees, and the positions of the queries and the keys."""
        raise NotImplementedError

    def run(self, model: Any, tokens: list[int], positions: list[int], keep: list[int]) -> Tensor:
        """The logits at the row's indices `keep`."""
        self._positions = torch.tensor(positions, device=model.device)
        with attention.installed(model, self), attention.without_cudnn():
            return model(
                input_ids=torch.tensor([tokens], device=model.device),
                position_ids=self._positions[None],
                logits_to_keep=torch.tensor(keep, device=model.device),
                use_cache=False,
            ).logits[0]


class KVCache:
    """Keys and values of the sequences being generated, [slots, heads, capacity, dim] for each layer."""

    def __init__(self, count: int, capacity: int) -> None:
        self.count = count
        self.capacity = capacity
        self.layers: Layers = []

    def write(self, layer: int, slots: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        if key.is_cpu:  # Attention's small products are slow there in 16 bits.
            key, value = key.float(), value.float()
        if layer == len(self.layers):
            # Zeros, since a masked NaN would still spoil the weighted sum.
            keys, values = (
                states.new_zeros(self.count, states.shape[1], self.capacity, states.shape[2])
                for states in (key, value)
            )
            self.layers.append((keys, values))
        for stored, states in zip(self.layers[layer], (key, value), strict=True):
            stored[slots, :, offsets] = states

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        if sources and self.layers:
            source, target = torch.tensor([sources, targets], device=self.layers[0][0].device)
            for layer in self.layers:
                for stored in layer:
                    stored[target, :, :length] = stored[source, :, :length]

    def wipe(self, slot: int) -> None:
        """After a NaN, which would reach the slot's next sequence through any mask."""
        for keys, values in self.layers:
            keys[slot] = values[slot] = 0


class Prefill(Forward):
    """Whole sequences of the given `lengths`.

    With `slots`, their keys and values are stored from slot `first` on. With `branches`, a number for each
    token, a token sees only branch 0 and its own, so that several replies can follow one prompt.
    """

    def __init__(
        self,
        prefix: Layers,
        lengths: Sequence[int],
        device: torch.device,
        slots: KVCache | None = None,
        first: int = 0,
        branches: list[int] | None = None,
    ) -> None:
        super().__init__(prefix, max(lengths))
        steps = torch.arange(max(lengths), device=device)
        real = steps < torch.tensor(lengths, device=device)[:, None]
        self._shape = real.shape
        self._rows, self._offsets = real.nonzero(as_tuple=True)
        self._slots, self._slot_of_token = slots, self._rows + first
        self._steps, self._branches = steps, branches

    def _own_keys(self) -> tuple[Tensor, Tensor, Tensor]:
        seen, positions = (self._steps[:, None] >= self._steps)[None], self._pad(self._positions)
        if self._branches:
            branch = self._pad(torch.tensor(self._branches, device=positions.device))
            seen = seen & ((branch[:, None] == 0) | (branch[:, None] == branch[:, :, None]))
        return seen, positions, positions

    def _pad(self, flat: Tensor) -> Tensor:
        padded = flat.new_zeros(*self._shape, *flat.shape[1:])
        padded[self._rows, self._offsets] = flat
        return padded

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self._slots:
            self._slots.write(self.layer, self._slot_of_token, self._offsets, key, value)
        query, key, value = (self._pad(states).transpose(1, 2) for states in (query, key, value))
        if self.prefix:
            key, value = (
                torch.cat([shared.to(x.dtype).expand(len(x), -1, -1, -1), x], dim=2)
                for shared, x in zip(self.prefix[self.layer], (key, value), strict=True)
            )
        if not scoring.can_fuse:
            masks = self._seen(scoring.window).split(_SCORED_QUERIES, 2)
            parts = zip(query.split(_SCORED_QUERIES, 2), masks, strict=True)
            output = torch.cat([scoring.attend(x, key, value, seen) for x, seen in parts], 2)
        else:
            mask = self._seen(scoring.window) if self.prefix or self._branches or scoring.window else None
            if not query.is_cpu:
                key, value = (attention.repeat_kv(states, query.shape[1]) for states in (key, value))
            grouped = key.shape[1] != query.shape[1]
            output = F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=grouped
            )
        return output.transpose(1, 2)[self._rows, self._offsets]


class Stems(NamedTuple):
    """Prompts that several replies follow. Their keys and values are kept, and read, once."""

    cache: KVCache
    lengths: Tensor  # Of each, after the prefix.
    size: int  # The most replies to one.


class DecodeStep(Forward):
    """One more token for each of the first slots, which hold `lengths` so far. Any others are filler.

    With `stems`, the slots hold only replies. Slot n is reply `places[n] % size` to stem `places[n] // size`.
    """

    def __init__(
        self,
        prefix: Layers,
        lengths: Sequence[int],
        device: torch.device,
        slots: KVCache,
        stems: Stems | None = None,
        places: Sequence[int] = (),
    ) -> None:
        super().__init__(prefix, max(lengths) + 1 + (stems.cache.capacity if stems else 0))
        self._slots, self._stems = slots, stems
        self._places = torch.tensor(places, device=device, dtype=torch.long)
        self._rows = torch.arange(len(lengths), device=device)
        self._offsets = torch.tensor(lengths, device=device)
        self._width = max(lengths) + 1
        self._ragged: dict[Any, cpu.Ragged] = {}

    def _own_keys(self) -> tuple[Tensor, Tensor, Tensor]:
        def counted(width: int) -> Tensor:
            return torch.arange(width, device=self._offsets.device).expand(len(self._offsets), -1)

        keys, queries = counted(self._width), self._offsets[:, None]
        seen = keys <= queries
        if stems := self._stems:
            earlier, before = counted(stems.cache.capacity), stems.lengths[self._places // stems.size, None]
            seen, keys = torch.cat([earlier < before, seen], 1), torch.cat([earlier, keys + before], 1)
            queries = queries + before
        return seen[:, None], queries + self.shared, keys + self.shared

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        count, (rows, heads, dim) = len(self._rows), query.shape
        self._slots.write(self.layer, self._rows, self._offsets, key[:count], value[:count])
        # The heads that share a key head act as that head's queries, so no key is copied.
        query = query[:count].reshape(count, key.shape[1], -1, dim)
        output = self._over_cache(query.float() if query.is_cpu else query, scoring)
        output = output.reshape(count, heads, -1).to(value.dtype)
        return output if rows == count else F.pad(output, (0, 0, 0, 0, 0, rows - count))

    def _over_cache(self, query: Tensor, scoring: Scoring) -> Tensor:
        scale, window, stems = scoring.scale, scoring.window, self._stems
        count, seen, ragged = len(query), self._seen(window), None
        whole = [stored[:count] for stored in self._slots.layers[self.layer]]
        keys, values = (stored[:, :, : self._width] for stored in whole)
        is_plain = scoring.can_fuse and not (self.prefix or stems)
        if query.is_cpu and count >= _MIN_RAGGED_BATCH and not stems:  # Their replies are of one length.
            if (kind := (window, query.shape)) not in self._ragged:
                suffix = seen[..., -self._width :].expand(*query.shape[:3], -1)
                self._ragged[kind] = cpu.Ragged(suffix, self._slots.capacity)
            ragged = self._ragged[kind]
            scores = ragged.scores(query, whole[0], scale)
            if is_plain:
                return ragged.weigh(scores.softmax(-1), whole[1])
        elif is_plain:
            return F.scaled_dot_product_attention(query, keys, values, attn_mask=seen, scale=scale)
        else:
            scores = _scores(query, keys).mul_(scale)
        # The prefix is read once for the whole batch, and a stem once for its replies. One softmax spans all.
        parts = [scores]
        if stems:
            stem_keys, stem_values = stems.cache.layers[self.layer]
            parts.insert(0, self._by_slot(_scores(self._by_stem(query), stem_keys)).mul_(scale))
        if self.prefix:
            shared_keys, shared_values = self.prefix[self.layer]
            shared = _scores(query.transpose(0, 1).flatten(1, 2), shared_keys).unflatten(1, (count, -1))
            parts.insert(0, shared.mul_(scale).transpose(0, 1))
        scores = torch.cat(parts, dim=-1)
        weights = scoring.weights(scores.flatten(1, 2)[:, :, None], seen)
        weights = weights.view_as(scores).to(query.dtype)
        suffix = weights[..., -self._width :]
        output = ragged.weigh(suffix, whole[1]) if ragged else suffix @ values
        if stems:
            output += self._by_slot(self._by_stem(weights[..., self.shared : -self._width]) @ stem_values)
        if self.prefix:
            output += torch.einsum("bhgp,hpd->bhgd", weights[..., : self.shared], shared_values.to(output))
        return output

    def _by_stem(self, states: Tensor) -> Tensor:
        """[slots, heads, queries, _] as [stems, heads, all their queries, _], with 0 for finished replies."""
        assert self._stems
        spread = states.new_zeros(self._stems.cache.count * self._stems.size, *states.shape[1:])
        spread = spread.index_copy_(0, self._places, states).unflatten(0, (-1, self._stems.size))
        return spread.transpose(1, 2).flatten(2, 3)

    def _by_slot(self, states: Tensor) -> Tensor:
        assert self._stems
        spread = states.unflatten(2, (self._stems.size, -1)).transpose(1, 2).flatten(0, 1)
        return spread.index_select(0, self._places)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Batched q·k in fp32, as within SDPA: it can pass fp16's range, and bf16 would blur large scores."""
    batch, queries, keys = queries.shape[:-2], queries.flatten(0, -3), keys.flatten(0, -3)
    if has_wide_output(queries.device, queries.dtype):
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32).unflatten(0, batch)
    return torch.bmm(queries.float(), keys.float().mT).unflatten(0, batch)
