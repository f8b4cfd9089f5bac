"""The engine's two kinds of forward pass, prefill and decoding, and the keys and values that they keep.

The model sees a single row with no padding and no cache. That needs nothing of transformers but its attention
interface, so it works for most architectures and across versions.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from mixtune.models import attention
from mixtune.models.products import has_wide_output

Tensor = torch.Tensor
Layers = list[tuple[Tensor, Tensor]]  # Keys and values, for each layer.


class Forward:
    """An `attention.Layout`. `prefix` holds the shared keys and values, [heads, tokens, dim]."""

    def __init__(self, prefix: Layers) -> None:
        self.prefix = prefix
        self.layer = 0

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        # The engine sends only sequences that fit in the window this way.
        output = self._attend(query, key, value, scale)
        self.layer += 1
        return output

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All four are [tokens, heads, dim]."""
        raise NotImplementedError

    def run(self, model: Any, tokens: list[int], positions: list[int], keep: list[int]) -> Tensor:
        """The logits at the row's indices `keep`."""
        with attention.installed(model, self), attention.without_cudnn():
            return model(
                input_ids=torch.tensor([tokens], device=model.device),
                position_ids=torch.tensor([positions], device=model.device),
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
        if sources:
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
        super().__init__(prefix)
        steps = torch.arange(max(lengths), device=device)
        real = steps < torch.tensor(lengths, device=device)[:, None]
        self._shape = real.shape
        self._rows, self._offsets = real.nonzero(as_tuple=True)
        self._slots, self._slot_of_token = slots, self._rows + first
        self._mask = None
        if prefix or branches:
            mask = (steps[:, None] >= steps)[None]
            if branches:
                branch = self._pad(torch.tensor(branches, device=device))
                mask = mask & ((branch[:, None] == 0) | (branch[:, None] == branch[:, :, None]))
            self._mask = F.pad(mask, (prefix[0][0].shape[1] if prefix else 0, 0), value=True)[:, None]

    def _pad(self, flat: Tensor) -> Tensor:
        padded = flat.new_zeros(*self._shape, *flat.shape[1:])
        padded[self._rows, self._offsets] = flat
        return padded

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._slots:
            self._slots.write(self.layer, self._slot_of_token, self._offsets, key, value)
        query, key, value = (self._pad(states).transpose(1, 2) for states in (query, key, value))
        if self.prefix:
            key, value = (
                torch.cat([shared.expand(len(own), -1, -1, -1), own], dim=2)
                for shared, own in zip(self.prefix[self.layer], (key, value), strict=True)
            )
        key, value = (attention.repeat_kv(states, query.shape[1]) for states in (key, value))
        output = F.scaled_dot_product_attention(
            query, key, value, attn_mask=self._mask, is_causal=self._mask is None, scale=scale
        )
        return output.transpose(1, 2)[self._rows, self._offsets]


class DecodeStep(Forward):
    """One more token for each of the first slots, which hold `lengths` tokens so far."""

    def __init__(self, prefix: Layers, lengths: Sequence[int], device: torch.device, slots: KVCache) -> None:
        super().__init__(prefix)
        self._slots = slots
        self._rows = torch.arange(len(lengths), device=device)
        self._offsets = torch.tensor(lengths, device=device)
        self._width = max(lengths) + 1
        self._visible = (torch.arange(self._width, device=device) <= self._offsets[:, None])[:, None, None]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self._slots.write(self.layer, self._rows, self._offsets, key, value)
        count, heads, dim = query.shape
        keys, values = (stored[:count, :, : self._width] for stored in self._slots.layers[self.layer])
        # The heads that share a key head act as that head's queries, so no key is copied.
        query = query.reshape(count, keys.shape[1], -1, dim)
        if self.prefix:
            # The prefix is read once for the whole batch, and one softmax spans both parts.
            shared_keys, shared_values = self.prefix[self.layer]
            own = _scores(query.flatten(0, 1), keys.flatten(0, 1)).unflatten(0, (count, -1))
            shared = _scores(query.transpose(0, 1).flatten(1, 2), shared_keys).unflatten(1, (count, -1))
            scores = torch.cat([own.masked_fill_(~self._visible, -torch.inf), shared.transpose(0, 1)], dim=-1)
            weights = scores.mul_(scale).softmax(dim=-1).to(query.dtype)
            output = weights[..., : self._width] @ values
            output += torch.einsum("bhgp,hpd->bhgd", weights[..., self._width :], shared_values)
        else:
            output = F.scaled_dot_product_attention(query, keys, values, attn_mask=self._visible, scale=scale)
        return output.reshape(count, heads, -1)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Batched q·k in fp32, as within SDPA: it can pass fp16's range, and bf16 would blur large scores."""
    if has_wide_output(queries.device, queries.dtype):
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    return torch.bmm(queries.float(), keys.float().mT)
