"""Read a step's global batch from the sources' rows, and deal it to the ranks."""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mixtune.data.form import SUPERVISED
from mixtune.data.store.rows import Rows, ranges
from mixtune.mixing.schedule import Schedule

Columns = dict[str, np.ndarray]

_TOKENS_AHEAD = 2**22  # Enough to spread NumPy's cost per call; they take about 20 MB.
_MAX_STEPS_AHEAD = 1024


@dataclasses.dataclass
class Batch:
    """Rows laid end to end, with no padding. A piece is an example, or one part of a split text."""

    ids: np.ndarray  # Per token, in the narrow type that they are stored in.
    supervised: np.ndarray  # Per token.
    lengths: np.ndarray  # Per piece.
    pieces_per_row: np.ndarray
    sources: np.ndarray  # Per row: the source's place in the mixture.
    # Named columns, with a value for each piece or token. The data may give a "tag", and a prompt's
    # "details", which are None for other pieces. Transforms add more.
    per_piece: Columns = dataclasses.field(default_factory=dict)
    per_token: Columns = dataclasses.field(default_factory=dict)
    step: int = 0  # The step that trains on it; 0 for an evaluation.

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def tokens_per_row(self) -> np.ndarray:
        return np.diff(_offsets(self.lengths)[_offsets(self.pieces_per_row)])

    @property
    def starts(self) -> np.ndarray:
        """Of each piece, in `ids`."""
        return _offsets(self.lengths)[:-1]

    @property
    def piece_sources(self) -> np.ndarray:
        return np.repeat(self.sources, self.pieces_per_row)

    @property
    def piece_rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.pieces_per_row)

    def select(self, rows: np.ndarray | Sequence[int]) -> "Batch":
        """The batch of these rows, in this order."""
        rows = np.asarray(rows, np.int64)
        pieces = ranges(_offsets(self.pieces_per_row)[rows], self.pieces_per_row[rows])
        tokens = ranges(_offsets(self.lengths)[pieces], self.lengths[pieces])
        return self.cut(tokens, pieces, rows, self.step)

    def cut(self, tokens: Any, pieces: Any, rows: Any, step: int) -> "Batch":
        """Each of the three is a slice or an array of indices, and they must agree."""
        return Batch(
            self.ids[tokens],
            self.supervised[tokens],
            self.lengths[pieces],
            self.pieces_per_row[rows],
            self.sources[rows],
            self.per_piece and {name: column[pieces] for name, column in self.per_piece.items()},
            self.per_token and {name: column[tokens] for name, column in self.per_token.items()},
            step,
        )

    def apart(self) -> "Batch":
        """With a row for each piece."""
        return dataclasses.replace(
            self, pieces_per_row=np.ones_like(self.lengths), sources=self.piece_sources
        )

    def with_columns(self, **per_piece: np.ndarray) -> "Batch":
        return dataclasses.replace(self, per_piece=self.per_piece | per_piece)

    def sum_by_piece(self, per_token: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_token, self.starts, dtype=np.int64)


def load_batch(schedule: Schedule, rows: Sequence[Rows], step: int) -> Batch:
    return next(_load(schedule, rows, step, step))


def iter_batches(schedule: Schedule, rows: Sequence[Rows], first: int = 1, end: int = 0) -> Iterator[Batch]:
    """`load_batch` of every step from `first` to `end` or the last. It is faster, as it reads ahead."""
    ahead, end = 1, end or schedule.steps
    while first <= end:
        last = min(first + ahead - 1, end)
        largest = 1
        for batch in _load(schedule, rows, first, last):
            largest = max(largest, len(batch.ids))
            yield batch
        first = last + 1
        ahead = max(1, min(_TOKENS_AHEAD // largest, 4 * ahead, _MAX_STEPS_AHEAD))


def gather(rows: Sequence[Rows], sources: np.ndarray, indices: np.ndarray) -> Batch:
    """The batch whose nth row is row `indices[n]` of source `sources[n]`."""
    sources, indices = np.asarray(sources, np.int64), np.asarray(indices, np.int64)
    if not len(sources):
        return Batch(np.zeros(0, np.uint16), np.zeros(0, bool), sources, sources, sources)
    wanted = {source: np.flatnonzero(sources == source) for source in np.unique(sources).tolist()}
    pieces_per_row = np.empty(len(sources), np.int64)
    located = {}
    for source, at in wanted.items():
        *located[source], pieces_per_row[at] = rows[source].locate(indices[at])

    first_piece = _offsets(pieces_per_row)
    pieces = {source: ranges(first_piece[at], pieces_per_row[at]) for source, at in wanted.items()}
    lengths = np.empty(first_piece[-1], np.int64)
    columns: Columns = {}
    for source, at in pieces.items():
        lengths[at] = located[source][1]
        if (tags := rows[source].tags(indices[wanted[source]])) is not None:
            columns.setdefault("tag", np.full_like(lengths, SUPERVISED))[at] = tags
        if rows[source].are_prompts:
            details = columns.setdefault("details", np.full(len(lengths), None))
            details[at] = np.array(rows[source].details(indices[wanted[source]]), object)

    first_token = _offsets(lengths)
    ids = np.empty(first_token[-1], np.result_type(*(rows[source].tokens for source in wanted)))
    ignored = np.empty(first_token[-1], bool)
    for source, at in pieces.items():
        arrays = (rows[source].tokens, ids), (rows[source].ignored, ignored)
        _copy_pieces(arrays, located[source][0], lengths[at], first_token[at])
        gaps = rows[source].gaps(indices[wanted[source]])
        if gaps is not None and len(cut := np.flatnonzero(gaps["count"])):
            kept, resumed = gaps["at"][cut], located[source][0][cut] + gaps["at"][cut] + gaps["count"][cut]
            _copy_pieces(arrays, resumed, lengths[at[cut]] - kept, first_token[at[cut]] + kept)
    ignored[first_token[:-1]] = True
    return Batch(ids, np.logical_not(ignored, out=ignored), lengths, pieces_per_row, sources, columns)


def join(batches: Sequence[Batch]) -> Batch:
    """The rows of all of them, with the columns that all have."""
    fields = [[getattr(batch, field.name) for batch in batches] for field in dataclasses.fields(Batch)[:-1]]
    joined: list[Any] = [
        {name: np.concatenate([columns[name] for columns in values]) for name in _common(values)}
        if isinstance(values[0], dict)
        else np.concatenate(values)
        for values in fields
    ]
    return Batch(*joined)


def _common(columns: Sequence[Columns]) -> list[str]:
    return [name for name in columns[0] if all(name in each for each in columns)]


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
    sources, indices = schedule.span(first, last)
    batch, size = gather(rows, sources.ravel(), indices.ravel()), schedule.batch_size
    pieces = _offsets(batch.pieces_per_row)[::size]
    tokens = _offsets(batch.lengths)[pieces]
    spans = zip(pairwise(tokens.tolist()), pairwise(pieces.tolist()), strict=True)
    for number, (token_span, piece_span) in enumerate(spans):
        row_span = slice(number * size, (number + 1) * size)
        yield batch.cut(slice(*token_span), slice(*piece_span), row_span, first + number)


def _copy_pieces(
    arrays: Sequence[tuple[np.ndarray, np.ndarray]], starts: np.ndarray, lengths: np.ndarray, to: np.ndarray
) -> None:
    """For each (read, written) pair and each piece, `written[to : to + length] = read[start : ...]`.

    NumPy moves many windows at once only if they are equally wide. Two windows of the largest power of two
    that fits cover any piece, one from each end, so a few calls move everything, with no index per token.
    """
    powers = np.frexp(lengths)[1] - 1
    for power in np.flatnonzero(np.bincount(powers)).tolist():
        width, at = 1 << power, np.flatnonzero(powers == power)
        shifts = (lengths[at, None] - width) * (0, 1)
        origins, targets = (starts[at, None] + shifts).ravel(), (to[at, None] + shifts).ravel()
        for read, written in arrays:
            values = _windows(read, width)[origins].view(read.dtype).astype(written.dtype, copy=False)
            windows = _windows(written, width)
            windows[targets] = values.view(windows.dtype)


def _windows(array: np.ndarray, width: int) -> np.ndarray:
    """A view whose nth item is the bytes of `array[n : n + width]`."""
    return np.ndarray(len(array) - width + 1, f"V{width * array.itemsize}", array, strides=array.strides)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
