"""From a source's examples to its rows: sample, hold out, split or truncate, pack.

Everything goes block by block, so memory does not grow with the source."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mixtune.data.examples.records import sample_keys
from mixtune.data.store.packing import best_fit
from mixtune.data.store.rows import PIECE, map_array, ranges
from mixtune.data.store.shards import EXAMPLE, count_targets

BLOCK = 2**16  # Examples that are packed together.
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
            found = (digits[inside] & np.uint64(0xFFFF)).astype(np.int64)
            np.add.at(totals, found, 1 if weights is None else weights[inside].astype(np.int64))
        running = np.cumsum(totals)
        digit = int(np.searchsorted(running, budget, side="right"))
        if digit == len(running):
            return _EVERY_KEY
        budget -= int(running[digit] - totals[digit])
        prefix = prefix << 16 | digit
    return prefix


def read_blocks(shards: Path, max_examples: int | None = None, max_tokens: int | None = None) -> Blocks:
    """The examples in blocks; with a limit, a fixed random sample of them."""
    examples = map_array(shards / "examples.bin", EXAMPLE)

    def keyed() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(examples), BLOCK):
            block = examples[start : start + BLOCK]
            yield sample_keys(np.arange(start, start + len(block))), block

    bound = _EVERY_KEY
    if max_examples:
        bound = first_beyond(lambda: ((keys, None) for keys, _ in keyed()), max_examples)
    if max_tokens:
        bound = min(
            bound, first_beyond(lambda: ((keys, block["length"]) for keys, block in keyed()), max_tokens)
        )
    if bound == _EVERY_KEY:
        return lambda: (examples[start : start + BLOCK] for start in range(0, len(examples), BLOCK))
    return lambda: _regrouped(block[keys < np.uint64(bound)] for keys, block in keyed())


def _regrouped(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Join sparse blocks, as each block ends in a partly filled row."""
    waiting = np.empty(0, EXAMPLE)
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        if len(waiting) >= BLOCK:
            yield waiting
            waiting = waiting[:0]
    if len(waiting):
        yield waiting


def where(blocks: Blocks, keep: Callable[[np.ndarray], np.ndarray]) -> Blocks:
    """The examples whose content hash passes `keep`."""
    return lambda: _regrouped(block[keep(block["hash"])] for block in blocks())


def holdout_size(setting: float | None, examples: int) -> int:
    if setting is None:
        return min(max(round(examples / 100), min(8, examples // 10)), 256)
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


@dataclasses.dataclass
class Counts:
    examples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    rows: int = 0
    split: int = 0  # Texts that are longer than a row.
    truncated: int = 0
    truncated_tokens: int = 0
    unreachable: int = 0  # Dropped, as no supervised token lies within a row's length.
    first: int = 0  # The row that holds the first example.


def _pieces(block: np.ndarray, ignored: np.ndarray, seq_len: int, counts: Counts) -> np.ndarray:
    starts, lengths = block["start"].copy(), block["length"].astype(np.int64)
    targets = block["targets"].astype(np.int64)
    cut = np.flatnonzero((lengths > seq_len) & ~block["splittable"])
    step = max(1, 2**18 // seq_len)
    for some in (cut[start : start + step] for start in range(0, len(cut), step)):
        targets[some] = count_targets(ignored, starts[some], np.full(len(some), seq_len))
    survivors = cut[targets[cut] > 0]
    counts.unreachable += len(cut) - len(survivors)
    counts.truncated += len(survivors)
    counts.truncated_tokens += int((lengths[survivors] - seq_len).sum())
    lengths[cut] = seq_len
    starts, lengths = starts[targets > 0], lengths[targets > 0]
    # A part starts with the last token of the one before, so that every target keeps a context.
    parts = -(-(lengths - 1) // (seq_len - 1))
    offsets = ranges(np.zeros_like(parts), parts) * (seq_len - 1)
    pieces = np.empty(len(offsets), PIECE)
    pieces["start"] = np.repeat(starts, parts) + offsets
    pieces["length"] = np.minimum(np.repeat(lengths, parts) - offsets, seq_len)
    counts.examples += len(lengths)
    counts.split += int((parts > 1).sum())
    counts.supervised_tokens += int(targets.sum())
    counts.tokens += int(pieces["length"].sum(dtype=np.int64))
    return pieces


def _bounded(blocks: Iterator[np.ndarray], seq_len: int) -> Iterator[np.ndarray]:
    """Cut blocks of long texts, so that none has many more pieces than `BLOCK`."""
    for block in blocks:
        parts = np.cumsum(np.where(block["splittable"], block["length"] // seq_len + 1, 1))
        yield from np.split(block, np.flatnonzero(np.diff(parts // (2 * BLOCK))) + 1)


def write_rows(folder: Path, shards: Path, blocks: Blocks, seq_len: int, packing: bool) -> Counts:
    counts, written = Counts(), 0
    ignored = map_array(shards / "ignored.bin", np.bool_)
    folder.mkdir(parents=True)
    with (folder / "pieces.bin").open("wb") as piece_file, (folder / "rows.bin").open("wb") as row_file:
        row_file.write(np.zeros(1, "<i8").tobytes())
        for block in _bounded(blocks(), seq_len):
            if not len(pieces := _pieces(block, ignored, seq_len, counts)):
                continue
            rows = best_fit(pieces["length"], seq_len) if packing else np.arange(len(pieces))
            if not written:
                counts.first = int(rows[0])
            ends = np.cumsum(np.bincount(rows)) + written
            piece_file.write(pieces[np.argsort(rows, kind="stable")].tobytes())
            row_file.write(ends.astype("<i8").tobytes())
            written += len(pieces)
            counts.rows += len(ends)
    return counts
