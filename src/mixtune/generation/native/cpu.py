"""The matmuls of generation on a CPU. Those of a decoding step have few rows, which BLAS handles badly."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

Tensor = torch.Tensor

_FEW_ROWS = 128
_TILE = 16  # The BLAS kernel's. A part of one costs more than a whole one.


def whole_tiles(rows: int) -> int:
    """The fewest rows from `rows` on that suit the kernel."""
    return max(2, 1 << (rows - 1).bit_length()) if rows < _TILE else -(-rows // _TILE) * _TILE


@functools.cache
def _prefers_onednn() -> bool:
    """On AMD's processors MKL runs at half of oneDNN's speed. On Intel's it is as fast."""
    cpus = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and cpus.exists() and "AuthenticAMD" in cpus.read_text()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. The library rearranges `right` in every call."""
    if left.dtype is torch.float32 and _prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(left, right.contiguous(), None, "none", [], "")
    return torch.mm(left, (right.contiguous() if len(right) < _TILE else right).T)


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    rows, weight, bias = inputs.reshape(-1, inputs.shape[-1]), layer.weight, layer.bias
    is_few = len(rows) <= _FEW_ROWS and len(rows) == whole_tiles(len(rows))
    output = _product(weight, rows).T if is_few else _product(rows, weight)
    return (output if bias is None else output.add_(bias)).view(*inputs.shape[:-1], -1)


def linear_layers(model: Any) -> list[Any]:
    layers = (module for module in model.modules() if type(module) is torch.nn.Linear)
    return [layer for layer in layers if "forward" not in vars(layer) and layer.weight.is_cpu]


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
