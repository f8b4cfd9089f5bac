"""Packed rows, read from memory maps. Ranks import this, so it needs NumPy only."""

import ctypes
import mmap
import os
import re
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mixtune.data.form import DETAILS, SUPERVISED
from mixtune.errors import JobFailed

# A piece is an example, or one part of a text that is longer than a row.
PIECE = np.dtype([("start", "<i8"), ("length", "<i4")])
# Tokens that a piece leaves out of its middle: `count` of them, from its position `at`.
GAP = np.dtype([("at", "<i4"), ("count", "<i4")])
TAG = np.dtype("<i8")  # Of a piece: see `data/form.py`.
RECORD = np.dtype("<i8")
_LINE = re.compile(rb"[^\n]*")


@dataclass
class Packed:
    """Rows as flat arrays, without padding."""

    ids: np.ndarray  # In the narrow type that they are stored in.
    supervised: np.ndarray  # Whether the token is a target; never true for a piece's first token.
    lengths: np.ndarray  # Tokens per piece.
    pieces_per_row: np.ndarray


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_array(path: Path, dtype: Any) -> np.ndarray:
    """The file as a read-only array.

    Before Python 3.13, `mmap` keeps a file descriptor for each map, and a source has eight maps."""
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return np.empty(0, dtype)  # An empty file cannot be mapped.
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # A thread may read until the end.
    return np.frombuffer(memoryview(memory).toreadonly(), dtype)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, concatenated."""
    ends = np.cumsum(lengths, dtype=np.int64)
    positions = np.repeat(starts - (ends - lengths), lengths)
    positions += np.arange(len(positions))
    return positions


class Rows:
    """The rows that the index in the folder `index` makes of the tokens in the folder `shards`.

    With a `count`, only so many of them, evenly spaced."""

    def __init__(
        self, shards: str, index: str, dtype: str, lease: object = None, count: int | None = None
    ) -> None:
        self._lease = lease  # Held, so that the cache keeps these files while the rows are in use.
        self._stored, self._count = {"shards": shards, "index": index, "dtype": dtype}, count
        try:
            self.tokens = map_array(Path(shards, "tokens.bin"), dtype)
            self.ignored = map_array(Path(shards, "ignored.bin"), np.bool_)
            self._pieces = map_array(Path(index, "pieces.bin"), PIECE)
            self._bounds = map_array(Path(index, "rows.bin"), "<i8")
            self._tags = map_array(tags, TAG) if (tags := Path(index, "tags.bin")).exists() else None
            self._gaps = map_array(gaps, GAP) if (gaps := Path(index, "gaps.bin")).exists() else None
            self._details = map_array(lines, "u1") if (lines := Path(shards, DETAILS)).exists() else None
        except FileNotFoundError as error:
            raise JobFailed(
                f"{error.filename} is missing. Either the cache was cleared, so run the command again, "
                "or this machine cannot see cache_dir, so put it on a shared disk."
            ) from None

    def __len__(self) -> int:
        return self._count or len(self._bounds) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (*self._stored.values(), None, self._count)

    def to_dict(self) -> dict[str, Any]:
        return {**self._stored, "count": self._count}

    def subset(self, count: int) -> "Rows":
        return Rows(**self._stored, lease=self._lease, count=count)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where these rows' pieces start in `tokens`, their lengths, and the pieces per row."""
        numbers, pieces_per_row = self._numbers(indices)
        pieces = self._pieces.take(numbers)
        return pieces["start"], pieces["length"].astype(np.int64), pieces_per_row

    def tags(self, indices: np.ndarray) -> np.ndarray | None:
        """Of these rows' pieces, under an objective that has any."""
        if self._tags is None:
            return None
        tags = self._tags.take(self._numbers(indices)[0])
        return np.full_like(tags, SUPERVISED) if self.are_prompts else tags

    @property
    def are_prompts(self) -> bool:
        return self._details is not None

    def details(self, indices: np.ndarray) -> list[bytes]:
        """Of these rows of prompts, each one's line of JSON."""
        assert self._tags is not None and self._details is not None
        starts = self._tags.take(self._numbers(indices)[0]).tolist()
        return [_LINE.match(self._details.data, start)[0] for start in starts]  # type: ignore[index]

    def gaps(self, indices: np.ndarray) -> np.ndarray | None:
        """Of these rows' pieces, under an objective that has any."""
        return None if self._gaps is None else self._gaps.take(self._numbers(indices)[0])

    def _numbers(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = np.asarray(indices, np.int64)
        if len(indices) and indices.min() < 0:
            raise IndexError("row indices start at 0")
        if self._count:
            indices = ((indices + 0.5) * ((len(self._bounds) - 1) / self._count)).astype(np.int64)
        first = self._bounds[indices]
        pieces_per_row = self._bounds[indices + 1] - first
        return ranges(first, pieces_per_row), pieces_per_row

    def gather(self, indices: np.ndarray) -> Packed:
        starts, lengths, pieces_per_row = self.locate(indices)
        positions = ranges(starts, lengths)
        if (gaps := self.gaps(indices)) is not None:
            is_after = positions >= np.repeat(starts + gaps["at"], lengths)
            positions += np.repeat(gaps["count"], lengths) * is_after
        supervised = ~self.ignored.take(positions)
        supervised[np.cumsum(lengths) - lengths] = False
        return Packed(self.tokens.take(positions), supervised, lengths, pieces_per_row)
