"""The attention that training and inference give transformers for sequences that lie end to end in one row.

transformers builds no mask for it. Each layer calls back into a `Layout`, which knows where the sequences
start. This file is shipped to SageMaker, so it must run on torch 2.6 and transformers 5.5.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from mixtune.models import wrappers

Tensor = torch.Tensor

NAME = "mixtune_packed"
_current: ContextVar["Layout"] = ContextVar(NAME)


class Unsupported(Exception):
    """The model's attention does something that this one does not."""


class Scoring(NamedTuple):
    """How one layer turns its queries and keys into attention weights."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    cap: float | None = None  # Gemma 2's soft cap on the scores.
    sinks: Tensor | None = None  # [heads]. gpt-oss gives each head one more score, which has no value.

    @property
    def can_fuse(self) -> bool:
        """None of torch's fused kernels supports soft-capping or attention sinks."""
        return not self.cap and self.sinks is None

    def weights(self, scores: Tensor, seen: Tensor) -> Tensor:
        """Attention weights from scaled fp32 scores, [_, heads, queries, keys], and the mask `seen`."""
        if self.cap:
            scores = self.cap * torch.tanh(scores / self.cap)
        scores = scores.masked_fill(~seen, -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        kept = torch.sigmoid(scores.logsumexp(-1, keepdim=True) - self.sinks[:, None, None])
        return scores.softmax(-1) * kept

    def attend(self, query: Tensor, key: Tensor, value: Tensor, seen: Tensor) -> Tensor:
        """As SDPA, on [_, heads, tokens, dim]. The mask `seen` includes the window."""
        key, value = (repeat_kv(x, query.shape[1]) for x in (key, value))
        weights = self.weights(((query * self.scale) @ key.mT).float(), seen)
        return torch.nn.functional.dropout(weights, self.dropout).to(value.dtype) @ value


class Layout(Protocol):
    """Where the sequences of one forward pass lie, and how to attend within each."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """All four tensors are [tokens, heads, dim]. Keys and values may have fewer heads."""


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    packed_layout: Layout | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim], as transformers expects.

    Training passes `packed_layout` to the model, so that a checkpointed layer finds it again in the backward
    pass. Inference uses `installed`, which also serves models that drop their keyword arguments.
    """
    refuse_extras(attention_mask, others, "position_bias")
    layout = packed_layout if packed_layout is not None else _current.get(None)
    if layout is None:
        raise Unsupported("its layers do not pass their arguments on to attention")
    query, key, value, scale = by_token(query, key, value, scaling)
    scoring = Scoring(scale, dropout, sliding_window, softcap, s_aux)
    return layout.attend(query, key, value, scoring)[None], None


def refuse_extras(mask: Tensor | None, options: dict[str, Any], *names: str) -> None:
    extras = [name for name in names if options.get(name) is not None]
    if extras or mask is not None:
        raise Unsupported(f"its attention uses {', '.join(extras) or 'a mask of its own'}")


def has_window(text: Any) -> bool:
    """Whether any layer of the model with this config uses sliding-window attention."""
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(text, "sliding_window", None)) and "sliding_attention" in kinds


def by_token(
    query: Tensor, key: Tensor, value: Tensor, scaling: float | None
) -> tuple[Tensor, Tensor, Tensor, float]:
    """From [1, heads, tokens, dim] to [tokens, heads, dim], with the scale of the scores."""
    # Indexing with [0] would fill and copy a whole tensor in the backward pass.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return query, key, value, scaling or query.shape[-1] ** -0.5


AttentionInterface.register(NAME, attend)


@contextmanager
def installed(model: Any, layout: Layout) -> Iterator[None]:
    """Within this, `model` attends through `layout`."""
    # The public `set_attn_implementation` walks all modules, which is too slow for every decoded token.
    previous, model.config._attn_implementation = model.config._attn_implementation, NAME
    token = _current.set(layout)
    try:
        yield
    finally:
        _current.reset(token)
        model.config._attn_implementation = previous


@contextmanager
def selected(model: Any) -> Iterator[None]:
    """Within this, `model` takes a `packed_layout`."""
    previous = model.config._attn_implementation  # It has no public getter.
    wrappers.set_attention(model, NAME)
    try:
        yield
    finally:
        wrappers.set_attention(model, previous)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """On Hopper SDPA prefers cuDNN, which plans anew for each shape, and here shapes rarely repeat."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def repeat_kv(states: Tensor, heads: int) -> Tensor:
    """[_, key heads, ...] as [_, `heads`, ...]. CUDA's fused kernel for masks takes no grouped heads."""
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], 1)
