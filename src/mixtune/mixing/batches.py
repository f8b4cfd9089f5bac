"""Read a step's global batch from the sources' rows, and deal it to the ranks."""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from mixtune.data.rows import Packed, Rows, ranges
from mixtune.mixing.schedule import Schedule

_TOKENS_AHEAD = 2**18  # Enough to spread NumPy's cost per call, and little enough to stay in cache.
_MOST_STEPS_AHEAD = 256


@dataclasses.dataclass
class Batch:
    """Rows laid end to end, with no padding. A piece is an example, or one part of a split text."""

    ids: np.ndarray  # Per token.
    supervised: np.ndarray  # Per token.
    lengths: np.ndarray  # Per piece.
    pieces_per_row: np.ndarray
    sources: np.ndarray  # Per row: the source's place in the mixture.

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def tokens_per_row(self) -> np.ndarray:
        return np.diff(_offsets(self.lengths)[_offsets(self.pieces_per_row)])

    def select(self, rows: np.ndarray | Sequence[int]) -> "Batch":
        """The batch of these rows, in this order."""
        rows = np.asarray(rows, np.int64)
        pieces = ranges(_offsets(self.pieces_per_row)[rows], self.pieces_per_row[rows])
        lengths = self.lengths[pieces]
        tokens = ranges(_offsets(self.lengths)[pieces], lengths)
        return Batch(
            self.ids[tokens], self.supervised[tokens], lengths, self.pieces_per_row[rows], self.sources[rows]
        )


def load_batch(schedule: Schedule, rows: Sequence[Rows], step: int) -> Batch:
    return next(_load(schedule, rows, step, step))


def iter_batches(schedule: Schedule, rows: Sequence[Rows], first: int = 1) -> Iterator[Batch]:
    """`load_batch` of every step from `first` to the last, but faster, as it reads several at once."""
    ahead = 1
    while first <= schedule.steps:
        last = min(first + ahead - 1, schedule.steps)
        largest = 1
        for batch in _load(schedule, rows, first, last):
            largest = max(largest, len(batch.ids))
            yield batch
        first = last + 1
        ahead = max(1, min(_TOKENS_AHEAD // largest, 4 * ahead, _MOST_STEPS_AHEAD))


def gather(rows: Sequence[Rows], sources: np.ndarray, indices: np.ndarray) -> Batch:
    """The batch whose nth row is row `indices[n]` of source `sources[n]`."""
    sources, indices = np.asarray(sources, np.int64), np.asarray(indices, np.int64)
    if not len(sources):
        return Batch(sources, np.zeros(0, bool), sources, sources, sources)
    order = np.argsort(sources, kind="stable")
    parts = [_batch(rows[at].gather(indices[sources == at]), at) for at in np.unique(sources).tolist()]
    batch = _joined(parts)
    return batch if (np.diff(order) > 0).all() else batch.select(np.argsort(order))


def rank_rows(batch: Batch, world_size: int) -> list[np.ndarray]:
    """Each rank's rows of `batch`, balanced by tokens: the longest row left goes to the idlest rank."""
    tokens = batch.tokens_per_row
    loads = [(0, rank) for rank in range(world_size)]
    ranks = np.empty(len(batch), np.int64)
    for row in np.argsort(-tokens, kind="stable").tolist():
        load, rank = loads[0]
        ranks[row] = rank
        heapq.heapreplace(loads, (load + int(tokens[row]), rank))
    return [np.flatnonzero(ranks == rank) for rank in range(world_size)]


def _load(schedule: Schedule, rows: Sequence[Rows], first: int, last: int) -> Iterator[Batch]:
    """The batches of steps `first` to `last`, cut from one read per source."""
    taken, _, indices = schedule.span(first, last)
    starts = _offsets(taken.sum(axis=0)).tolist()
    parts: list[list[Batch]] = [[] for _ in taken]
    for source, (start, end) in enumerate(pairwise(starts)):
        if start < end:
            read = _batch(rows[source].gather(indices[start:end]), source)
            steps = np.flatnonzero(taken[:, source])
            for step, part in zip(steps.tolist(), _split(read, taken[steps, source]), strict=True):
                parts[step].append(part)
    return map(_joined, parts)


def _batch(packed: Packed, source: int) -> Batch:
    sources = np.full(len(packed.pieces_per_row), source, np.int64)
    return Batch(packed.ids, packed.supervised, packed.lengths, packed.pieces_per_row, sources)


def _split(batch: Batch, sizes: np.ndarray) -> Iterator[Batch]:
    """Views of consecutive runs of `sizes` rows."""
    rows = _offsets(sizes)
    pieces = _offsets(batch.pieces_per_row)[rows]
    tokens = _offsets(batch.lengths)[pieces]
    edges = zip(rows.tolist(), pieces.tolist(), tokens.tolist(), strict=True)
    for (row, piece, token), (row_end, piece_end, token_end) in pairwise(edges):
        yield Batch(
            batch.ids[token:token_end],
            batch.supervised[token:token_end],
            batch.lengths[piece:piece_end],
            batch.pieces_per_row[row:row_end],
            batch.sources[row:row_end],
        )


def _joined(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    return Batch(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
