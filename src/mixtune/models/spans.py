"""Attention for encoders and encoder-decoders whose examples lie end to end in one row.

Only attention itself sees padding: pieces of about one size are stacked, and each stack is one call.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from mixtune.models.attention import Unsupported, by_token, refuse_extras

Tensor = torch.Tensor

NAME = "mixtune_spans"
# One more call costs about as much as attention between so many pairs of tokens.
_CALL_ON_CPU, _CALL_ON_GPU = 2**11, 2**19


class _Stack(NamedTuple):
    pieces: int
    queries: int  # Of each, with its padding.
    keys: int
    mask: Tensor | None  # [pieces, 1, 1, keys], whether a key is real; None if no mask is needed.


class Spans:
    """Piece n has `queries[n]` tokens that see its `keys[n]`: all of them, or if `causal` those so far."""

    def __init__(
        self, queries: Sequence[int], keys: Sequence[int], causal: bool, device: torch.device
    ) -> None:
        self.causal, self.longest = causal, max(keys)
        sizes = np.array([queries, keys])
        starts = sizes.cumsum(1) - sizes
        picks: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        self._stacks, real_queries = [], []
        for group in _groups(sizes, _CALL_ON_GPU if device.type == "cuda" else _CALL_ON_CPU):
            real = [np.arange(side.max()) < side[:, None] for side in sizes[:, group]]
            for side in (0, 1):  # Padding repeats a piece's first token.
                offsets = np.arange(real[side].shape[1]) * real[side]
                picks[side].append((starts[side, group, None] + offsets).ravel())
            real_queries.append(real[0].ravel())
            mask = None if causal or real[1].all() else _on(device, real[1][:, None, None])
            self._stacks.append(_Stack(len(group), real[0].shape[1], real[1].shape[1], mask))
        query_at, key_at = map(np.concatenate, picks)
        kept = np.flatnonzero(np.concatenate(real_queries))
        self._query_at, self._key_at = _on(device, query_at), _on(device, key_at)
        self._back = _on(device, kept[np.argsort(query_at[kept])])

    @torch.compiler.disable
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, bias: Tensor | None
    ) -> Tensor:
        """Takes and returns [tokens, heads, dim]. `bias` is [1, heads, longest, longest]."""
        query_sizes = [stack.pieces * stack.queries for stack in self._stacks]
        key_sizes = [stack.pieces * stack.keys for stack in self._stacks]
        queries = query.index_select(0, self._query_at).split(query_sizes)
        keys, values = (x.index_select(0, self._key_at).split(key_sizes) for x in (key, value))
        if bias is not None and self.causal:
            bias = bias + torch.full_like(bias[0, 0], -torch.inf).triu(1)
        outputs = []
        for stack, *states in zip(self._stacks, queries, keys, values, strict=True):
            mask = stack.mask
            if bias is not None:
                cropped = bias[..., : stack.queries, : stack.keys].to(value.dtype)
                mask = cropped.contiguous() if mask is None else cropped.where(mask, -torch.inf)
            query, key, value = (x.unflatten(0, (stack.pieces, -1)).transpose(1, 2) for x in states)
            output = F.scaled_dot_product_attention(
                query, key, value, mask, dropout, self.causal and bias is None, scale=scale
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._back)


def _groups(sizes: np.ndarray, call: int) -> Iterator[list[int]]:
    """Longest first. A piece starts a new stack once padding has cost more than that stack's call would."""
    group: list[int] = []
    pairs, widest = 0, 0
    for piece in np.lexsort(-sizes).tolist():
        queries, keys = sizes[:, piece].tolist()
        padded = (len(group) + 1) * max(widest, queries) * sizes[1, group[0]] if group else 0
        if group and padded > pairs + queries * keys + call:
            yield group
            group, pairs, widest = [], 0, 0
        group.append(piece)
        pairs, widest = pairs + queries * keys, max(widest, queries)
    yield group


def _on(device: torch.device, values: np.ndarray) -> Tensor:
    return torch.tensor(values).to(device, non_blocking=True)


class Layout(NamedTuple):
    """For one pass of an encoder or a decoder."""

    full: Spans  # Among an encoder's tokens, or from a decoder's to those.
    causal: Spans | None = None  # Among a decoder's.


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    spans: Layout | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim], as transformers expects."""
    refuse_extras(attention_mask, others, "softcap", "s_aux", "sliding_window")
    layout = spans and (spans.causal if getattr(module, "is_causal", False) else spans.full)
    if not layout:
        raise Unsupported("its layers do not pass their arguments on to attention")
    bias = position_bias if position_bias is not None and position_bias.numel() else None
    return layout.attend(*by_token(query, key, value, scaling), dropout, bias)[None], None


AttentionInterface.register(NAME, attend)


def _small_bias(module: Any, inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """T5 would build a bias for all pairs in the row. It depends only on distance, so one piece's will do."""
    if (layout := options.get("spans")) and options.get("position_bias") is None:
        longest, device = (layout.causal or layout.full).longest, inputs[0].device
        has_bias = module.has_relative_attention_bias
        bias = module.compute_bias(longest, longest, device) if has_bias else torch.empty(0, device=device)
        options = options | {"position_bias": bias}
    return inputs, options


@contextmanager
def selected(model: Any) -> Iterator[None]:
    """Within this, `model` takes `spans`."""
    with ExitStack() as undo:
        # `set_attn_implementation` refuses T5 and BART, whose layers can take another all the same.
        configs = {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}
        for config in configs.values():
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = NAME
        for module in model.modules():
            if hasattr(module, "has_relative_attention_bias") and hasattr(module, "compute_bias"):
                undo.enter_context(module.register_forward_pre_hook(_small_bias, with_kwargs=True))
        yield


def positioned(stack: Any, positions: Tensor) -> AbstractContextManager[Any]:
    """Within this, a BART encoder or decoder has these `positions`. It takes none as an argument."""
    if (table := getattr(stack, "embed_positions", None)) is None:
        return nullcontext()
    return table.register_forward_pre_hook(
        lambda _, inputs, options: (inputs, options | {"position_ids": positions}), with_kwargs=True
    )
