"""The fp32 matmuls of a decoding step on a CPU. They have few rows, which BLAS handles badly."""

# Packing the weights ahead of time for oneDNN or MKL gained nothing.
# The remaining gap to vLLM is the overhead of small operations that are run from Python.

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

Tensor = torch.Tensor

_FEW_ROWS = 128
_TILE = 16  # The BLAS kernel's. A part of one costs more than a whole one.


def applies(states: Any) -> bool:
    return states.device.type == "cpu" and states.dtype is torch.float32


def whole_tiles(rows: int) -> int:
    """The fewest rows from `rows` on that suit the kernel."""
    return max(2, 1 << (rows - 1).bit_length()) if rows < _TILE else -(-rows // _TILE) * _TILE


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    """As weight @ inputs, so that BLAS rearranges the few rows and not the whole weight."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > _FEW_ROWS or len(rows) != whole_tiles(len(rows)):
        return F.linear(inputs, layer.weight, layer.bias)
    output = torch.mm(layer.weight, (rows.contiguous() if len(rows) < _TILE else rows).T).T
    return (output if layer.bias is None else output.add_(layer.bias)).unflatten(0, inputs.shape[:-1])


def linear_layers(model: Any) -> list[Any]:
    layers = (module for module in model.modules() if type(module) is torch.nn.Linear)
    return [layer for layer in layers if "forward" not in vars(layer) and applies(layer.weight)]


@contextlib.contextmanager
def transposed_linears(layers: list[Any]) -> Iterator[None]:
    """Within this, these `linear_layers` suit few rows. Their outputs are then not contiguous."""
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


class Ragged:
    """Attention's two products over only the keys that are seen, so that no padding is read.

    `seen` is [sequences, key heads, their queries, keys]. A slot of the cache has room for `capacity` keys.
    """

    def __init__(self, seen: Tensor, capacity: int) -> None:
        *_, group, width = seen.shape
        query, key = seen.reshape(-1, width).nonzero(as_tuple=True)
        self._places, self._rows = query * width + key, query // group * capacity + key
        self._ends = F.pad(seen.sum(-1).flatten().cumsum(0), (1, 0))
        size = (len(self._ends) - 1, len(seen) * seen.shape[1] * capacity)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That sparse tensors are in beta.
            self._pairs = torch.sparse_csr_tensor(self._ends, self._rows, torch.zeros(len(key)), size)
        self._scores = torch.full(seen.shape, -torch.inf)

    def scores(self, queries: Tensor, keys: Tensor, scale: float) -> Tensor:
        """In the shape of `seen`, and -inf where that is false. The next call overwrites them."""
        pairs, queries = self._pairs, queries.flatten(0, 2).contiguous()
        torch.sparse.sampled_addmm(pairs, queries, keys.flatten(0, 2).T, beta=0, alpha=scale, out=pairs)
        self._scores.view(-1).index_copy_(0, self._places, pairs.values())
        return self._scores

    def weigh(self, weights: Tensor, values: Tensor) -> Tensor:
        selected = weights.flatten().index_select(0, self._places)
        return F.embedding_bag(
            self._rows,
            values.flatten(0, 2),
            self._ends,
            mode="sum",
            per_sample_weights=selected,
            include_last_offset=True,
        ).unflatten(0, self._scores.shape[:3])
