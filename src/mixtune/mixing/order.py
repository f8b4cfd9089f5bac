"""The order of a source's rows: a keyed permutation, new every epoch, computed and never stored.

A continued run must get the batches that the release which began it would have given. So this uses
only its own integer arithmetic, not NumPy's generators, and tests pin its output.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

_ROUNDS = 10  # With 6, the neighbours in a source of 30 rows are measurably related.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class Order:
    """Maps a source's nth draw to one of its `sizes[source]` rows."""

    def __init__(self, names: Sequence[str], sizes: Sequence[int], seed: int) -> None:
        sizes = [max(size, 1) for size in sizes]
        widths = [math.isqrt(size - 1) + 1 for size in sizes]
        heights = [-(-size // width) for size, width in zip(sizes, widths, strict=True)]
        self._table = np.array([[_key(seed, name) for name in names], sizes, widths, heights], np.uint64)

    def rows(self, sources: np.ndarray, draws: np.ndarray) -> np.ndarray:
        keys, sizes, widths, heights = self._table[:, sources]
        epochs, places = np.divmod(draws.astype(np.uint64), sizes)
        keys = _scramble(keys + epochs * _GOLDEN)
        rows = _feistel(places, keys, widths, heights)
        # The grid has a few cells more than there are rows. Walking on from those keeps a permutation.
        outside = np.flatnonzero(rows >= sizes)
        while len(outside):
            rows[outside] = _feistel(rows[outside], keys[outside], widths[outside], heights[outside])
            outside = outside[rows[outside] >= sizes[outside]]
        return rows.astype(np.int64)


def _key(seed: int, name: str) -> int:
    digest = hashlib.sha256(f"{seed}/{name}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little")


def _feistel(cells: np.ndarray, keys: np.ndarray, widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Permute a grid by shifting its lines and its columns in turn, each by a hash of its index."""
    line, column = np.divmod(cells, widths)
    for _ in range(_ROUNDS // 2):
        keys = keys * _FIRST + _GOLDEN
        column = (column + _scramble(keys + line)) % widths
        keys = keys * _FIRST + _GOLDEN
        line = (line + _scramble(keys + column)) % heights
    return line * widths + column


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, less its lowest bit, so that adding a coordinate cannot overflow."""
    values = (values ^ (values >> np.uint64(30))) * _FIRST
    values = (values ^ (values >> np.uint64(27))) * _SECOND
    return (values ^ (values >> np.uint64(31))) >> np.uint64(1)
