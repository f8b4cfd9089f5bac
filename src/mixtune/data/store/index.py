"""From a source's examples to its rows: sample, hold out, cut into pieces, pack.

Everything goes block by block, so memory does not grow with the source."""

import bisect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mixtune.data.examples.records import sample_keys
from mixtune.data.store.pieces import Counts, Cutting, cut
from mixtune.data.store.rows import map_array
from mixtune.data.store.shards import example_dtype

BLOCK = 2**16  # Examples that are packed together.
HOLDOUT_VERSION = 2  # Of the rule for a holdout whose size is not stated.
_EVERY_KEY = 2**64
Blocks = Callable[[], Iterator[np.ndarray]]


def first_beyond(pairs: Callable[[], Iterator[tuple[np.ndarray, Any]]], budget: int) -> int:
    """The lowest 64-bit key at which the weights, summed in order of key, exceed `budget`; else 2**64.

    `pairs()` yields blocks of keys and their weights, or None for 1 each. One pass finds 16 bits."""
    prefix = 0
    for shift in (48, 32, 16, 0):
        totals = np.zeros(2**16, np.int64)
        for keys, weights in pairs():
            digits = keys >> np.uint64(shift)
            inside = digits >> np.uint64(16) == np.uint64(prefix)
            bins = (digits[inside] & np.uint64(0xFFFF)).astype(np.int64)
            np.add.at(totals, bins, 1 if weights is None else weights[inside].astype(np.int64))
        running = np.cumsum(totals)
        digit = int(np.searchsorted(running, budget, side="right"))
        if digit == len(running):
            return _EVERY_KEY
        budget -= int(running[digit] - totals[digit])
        prefix = prefix << 16 | digit
    return prefix


def examples(shards: Path, is_tagged: bool) -> np.ndarray:
    return map_array(shards / "examples.bin", example_dtype(is_tagged))


def spaced(shards: Path, is_tagged: bool) -> np.ndarray:
    """A block or so of examples from all over the source."""
    every = examples(shards, is_tagged)
    return every[:: max(1, len(every) // BLOCK)]


def read_blocks(
    shards: Path, is_tagged: bool = False, max_examples: int | None = None, max_tokens: int | None = None
) -> Blocks:
    """The examples in blocks; with a limit, a fixed random sample of them."""
    every = examples(shards, is_tagged)

    def keyed() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(every), BLOCK):
            block = every[start : start + BLOCK]
            yield sample_keys(np.arange(start, start + len(block))), block

    bound = _EVERY_KEY
    if max_examples:
        bound = first_beyond(lambda: ((keys, None) for keys, _ in keyed()), max_examples)
    if max_tokens:
        by_tokens = first_beyond(lambda: ((keys, block["length"]) for keys, block in keyed()), max_tokens)
        bound = min(bound, by_tokens)
    if bound == _EVERY_KEY:
        return lambda: (every[start : start + BLOCK] for start in range(0, len(every), BLOCK))
    return lambda: _regrouped(block[keys < np.uint64(bound)] for keys, block in keyed())


def _regrouped(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Join sparse blocks, as each block ends in a partly filled row."""
    waiting = np.empty(0)
    for block in blocks:
        waiting = np.concatenate([waiting, block]) if len(waiting) else block
        if len(waiting) >= BLOCK:
            yield waiting
            waiting = waiting[:0]
    if len(waiting):
        yield waiting


def where(blocks: Blocks, keep: Callable[[np.ndarray], np.ndarray]) -> Blocks:
    """The examples whose content hash passes `keep`."""
    return lambda: _regrouped(block[keep(block["hash"])] for block in blocks())


def without(blocks: Blocks, field: str, values: np.ndarray) -> Blocks:
    if not len(values):
        return blocks
    return lambda: _regrouped(block[~np.isin(block[field], values)] for block in blocks())


def distinct(block: np.ndarray) -> np.ndarray:
    """The last example with each hash, which of a conversation's examples is the longest."""
    return block[np.sort(len(block) - 1 - np.unique(block["hash"][::-1], return_index=True)[1])]


def count(blocks: Blocks) -> int:
    return sum(map(len, blocks()))


def holdout_size(setting: float | None, examples: int, version: int) -> int:
    if setting is None and version == 1:
        return min(max(round(examples / 100), min(8, examples // 10)), 256)
    if setting is None:  # Its error falls with the square root of its size, and it costs training data.
        return min(round(2.5 * math.sqrt(examples)), examples // 6, 256) if examples >= 10 else 0
    if 0 < setting < 1:
        return min(max(round(examples * setting), 1), examples - 1)
    return int(setting)


def holdout_bound(blocks: Blocks, wanted: int) -> int:
    """Hashes below this are held out: the lowest that make up `wanted` examples, with all their duplicates,
    but never the highest."""
    if not wanted:
        return 0
    last = first_beyond(lambda: ((block["hash"], None) for block in blocks()), wanted - 1)
    return min(last + 1, max(int(block["hash"].max()) for block in blocks()))


def _rows(lengths: np.ndarray, cutting: Cutting) -> np.ndarray:
    """Each piece's row. A pair that is longer than a row has one to itself."""
    together = 1 + cutting.in_pairs
    sizes = np.minimum(lengths.reshape(-1, together).sum(1), cutting.seq_len)
    return np.repeat(best_fit(sizes, cutting.seq_len) if cutting.packing else np.arange(len(sizes)), together)


def _bounded(blocks: Iterator[np.ndarray], seq_len: int) -> Iterator[np.ndarray]:
    """Cut blocks of long texts, so that none has many more pieces than `BLOCK`."""
    for block in blocks:
        parts = np.cumsum(np.where(block["splittable"], block["length"] // seq_len + 1, 1))
        yield from np.split(block, np.flatnonzero(np.diff(parts // (2 * BLOCK))) + 1)


def write_rows(folder: Path, shards: Path, dtype: str, blocks: Blocks, cutting: Cutting) -> Counts:
    counts, written = Counts(), 0
    tokens, ignored = map_array(shards / "tokens.bin", dtype), map_array(shards / "ignored.bin", np.bool_)
    folder.mkdir(parents=True)
    with ExitStack() as stack:
        is_written = {"pieces.bin": True, "tags.bin": cutting.form.is_tagged, "gaps.bin": cutting.has_gaps}
        columns = [
            stack.enter_context((folder / name).open("wb")) if yes else None
            for name, yes in is_written.items()
        ]
        row_file = stack.enter_context((folder / "rows.bin").open("wb"))
        row_file.write(np.zeros(1, "<i8").tobytes())
        for block in _bounded(blocks(), cutting.seq_len):
            arrays = cut(block, tokens, ignored, cutting, counts)
            if not len(pieces := arrays[0]):
                continue
            rows = _rows(pieces["length"], cutting)
            if not written:
                counts.first = int(rows[0])
            ends, order = np.cumsum(np.bincount(rows)) + written, np.argsort(rows, kind="stable")
            row_file.write(ends.astype("<i8").tobytes())
            for file, array in zip(columns, arrays, strict=True):
                if file:
                    file.write(array[order].tobytes())
            written += len(pieces)
            counts.rows += len(ends)
    return counts


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row, from 0, of each length. The longest go first, each into the fullest row with room for it."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    sizes, counts = np.unique(lengths, return_counts=True)
    rows_with: dict[int, list[int]] = {}  # By the room that they have left.
    rooms: list[int] = []  # Its keys, sorted.
    filled: list[int] = []
    repeats: list[int] = []
    opened = 0
    for size, count in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while count:
            at = bisect.bisect_left(rooms, size)
            room = rooms[at] if at < len(rooms) else capacity
            # A row that takes one of these stays the fullest that fits, so it takes all that it can.
            per_row = min(room // size, count)
            if at < len(rooms):
                waiting = rows_with[room]
                rows = waiting[-(count // per_row) :]
                del waiting[-len(rows) :]
                if not waiting:
                    del rows_with[room], rooms[at]
            else:
                rows = list(range(opened, opened + count // per_row))
                opened += len(rows)
            filled += rows
            repeats += [per_row] * len(rows)
            count -= per_row * len(rows)
            if left := room - per_row * size:
                if left not in rows_with:
                    bisect.insort(rooms, left)
                rows_with.setdefault(left, []).extend(rows)
    placed = np.empty(len(lengths), np.int64)
    placed[order] = np.repeat(np.array(filled, np.int64), np.array(repeats, np.int64))
    return placed
