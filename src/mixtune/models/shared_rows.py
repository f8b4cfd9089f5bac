"""Several ranks run one packed sequence, each a stretch of its tokens (Ulysses; Jacobs et al., 2023).

Around attention they exchange tokens for heads. A rank then sees the whole sequence in some heads, so the
usual layout keeps examples apart, with any window, cap or sinks. Nothing else in a packed model mixes tokens.
"""

import itertools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from mixtune.models import mixers
from mixtune.models.attention import Layout, Scoring
from mixtune.models.rope import rope_switch

Tensor = torch.Tensor


def why_not(model: Any, is_packed: bool) -> str | None:
    """Why ranks cannot share a row of this model, if they cannot."""
    if mixers.of(model):
        return "it has recurrent or convolutional layers"
    if rope_switch(model.config.get_text_config()):
        return "its rotary frequencies follow the length of its input"
    return None if is_packed else "it cannot be trained packed"


class SharedLayout:
    """This rank has `length` tokens, of a sequence of `tokens` that is padded to as many on each."""

    def __init__(self, whole: Layout, tokens: int, length: int, group: Any) -> None:
        self._whole, self._tokens, self._length, self._group = whole, tokens, length, group

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        ranks, own, length = self._group.size(), self._group.rank(), self._length
        served = query.shape[1] // key.shape[1]
        heads = _heads(query.shape[1], served, ranks)
        parts = [(query[:, a], key[:, b], value[:, b]) for a, b in heads]
        widths = [[x.shape[1] * x.shape[2] for x in part] for part in parts]
        sent = torch.cat([torch.cat([x.flatten(1) for x in part], 1).flatten() for part in parts])
        sizes = [length * sum(each) for each in widths]
        received = _Exchange.apply(sent, sizes, [sizes[own]] * ranks, self._group)
        columns = received.view(ranks * length, -1)[: self._tokens].split(widths[own], 1)
        query, key, value = (x.unflatten(1, y.shape[1:]) for x, y in zip(columns, parts[own], strict=True))
        runs, outputs = _runs(heads[own][0], served), []
        queries, keys = (list(counts) for counts in zip(*runs, strict=True))
        sinks = [None] * len(runs) if scoring.sinks is None else scoring.sinks[heads[own][0]].split(queries)
        for *part, sink in zip(
            query.split(queries, 1), key.split(keys, 1), value.split(keys, 1), sinks, strict=True
        ):
            query, key, value = (x.contiguous() for x in part)  # A view would keep all that was received.
            outputs.append(self._whole.attend(query, key, value, scoring._replace(sinks=sink)))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        sizes = [length * (a.stop - a.start) * output.shape[2] for a, _ in heads]
        padded = F.pad(output.flatten(1), (0, 0, 0, ranks * length - self._tokens))
        returned = _Exchange.apply(padded.flatten(), [sizes[own]] * ranks, sizes, self._group)
        return torch.cat([x.view(length, -1, output.shape[2]) for x in returned.split(sizes)], 1)


def _heads(queries: int, served: int, ranks: int) -> list[tuple[slice, slice]]:
    """Each rank's query heads, and their key heads, each of which serves so many. They need not divide."""
    edges = itertools.pairwise(queries * rank // ranks for rank in range(ranks + 1))
    return [(slice(first, end), slice(first // served, (end - 1) // served + 1)) for first, end in edges]


def _runs(heads: slice, served: int) -> list[tuple[int, int]]:
    """The query and key heads of each call, as a kernel takes grouped heads only in groups of one size."""
    groups = itertools.groupby(head // served for head in range(heads.start, heads.stop))
    runs = [list(run) for _, run in itertools.groupby(len(list(group)) for _, group in groups)]
    return [(sum(run), len(run)) for run in runs]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.arguments, output = (received, sent, group), values.new_empty(sum(received))
        dist.all_to_all_single(output, values.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradient, *ctx.arguments), None, None, None


def joined(values: Tensor, places: Tensor, count: int, group: Any) -> Tensor:
    """All `count` values, of which each rank has those at its `places`. Only its own get a gradient."""
    own = values.new_zeros(count).index_copy(0, places, values)
    whole = own.detach().clone()
    dist.all_reduce(whole, group=group)
    return whole + (own - own.detach())
