"""From a source's examples to its rows: sample, hold out, split or truncate, pack.

Everything goes block by block, so memory does not grow with the source."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mixtune.data import form as forms
from mixtune.data.examples.records import sample_keys
from mixtune.data.store.packing import best_fit
from mixtune.data.store.rows import PIECE, TAG, map_array, ranges
from mixtune.data.store.shards import count_targets, example_dtype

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
            found = (digits[inside] & np.uint64(0xFFFF)).astype(np.int64)
            np.add.at(totals, found, 1 if weights is None else weights[inside].astype(np.int64))
        running = np.cumsum(totals)
        digit = int(np.searchsorted(running, budget, side="right"))
        if digit == len(running):
            return _EVERY_KEY
        budget -= int(running[digit] - totals[digit])
        prefix = prefix << 16 | digit
    return prefix


def read_blocks(
    shards: Path, max_examples: int | None = None, max_tokens: int | None = None, is_tagged: bool = False
) -> Blocks:
    """The examples in blocks; with a limit, a fixed random sample of them."""
    examples = map_array(shards / "examples.bin", example_dtype(is_tagged))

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


def holdout_size(setting: float | None, examples: int, version: int = HOLDOUT_VERSION) -> int:
    if setting is None and version == 1:
        return min(max(round(examples / 100), min(8, examples // 10)), 256)
    if setting is None:  # Its error falls with the root of its size, and it takes from the training.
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


@dataclasses.dataclass(frozen=True)
class Cutting:
    """How a source's examples become rows."""

    seq_len: int
    packing: bool
    form: forms.Form = forms.Form()
    in_pairs: bool = False


def _sides(pairs: np.ndarray) -> np.ndarray:
    """Each pair as two examples. Their targets are left to be counted."""
    sides = np.repeat(pairs, 2)
    sides["start"][1::2] += pairs["tag"]
    sides["length"][::2], sides["length"][1::2] = pairs["tag"], pairs["length"] - pairs["tag"]
    sides["tag"][::2], sides["tag"][1::2] = forms.CHOSEN, forms.REJECTED
    return sides


def _pieces(
    block: np.ndarray, ignored: np.ndarray, cutting: Cutting, counts: Counts
) -> tuple[np.ndarray, np.ndarray]:
    """The pieces, and their tags if they have any."""
    seq_len, kind, together = cutting.seq_len, cutting.form.kind, 1 + cutting.in_pairs
    block = _sides(block) if cutting.in_pairs else block
    starts, whole = block["start"], block["length"].astype(np.int64)
    lengths = np.where(block["splittable"], whole, np.minimum(whole, seq_len))
    targets = block["targets"].astype(np.int64)
    # A class is a target however much of its text is left.
    stale = np.flatnonzero(((lengths < whole) | cutting.in_pairs) & (kind != "classify"))
    step = max(1, 2**18 // seq_len)
    for some in (stale[start : start + step] for start in range(0, len(stale), step)):
        targets[some] = count_targets(ignored, starts[some], lengths[some])
    reachable = targets.reshape(-1, together).min(1) > 0
    lost = (whole - lengths).reshape(-1, together).sum(1)[reachable]
    counts.examples += len(lost)
    counts.unreachable += len(reachable) - len(lost)
    counts.truncated += int(np.count_nonzero(lost))
    counts.truncated_tokens += int(lost.sum())
    kept = np.flatnonzero(np.repeat(reachable, together))
    starts, lengths = starts[kept], lengths[kept]
    # A part starts with the last token of the one before, so that every target keeps a context.
    overlap = 2 if kind == "masked" else 1
    parts = np.maximum(1, -(-(lengths - overlap) // (seq_len - overlap)))
    offsets = ranges(np.zeros_like(parts), parts) * (seq_len - overlap)
    pieces = np.empty(len(offsets), PIECE)
    pieces["start"] = np.repeat(starts, parts) + offsets
    pieces["length"] = np.minimum(np.repeat(lengths, parts) - offsets, seq_len)
    counts.split += int((parts > 1).sum())
    counts.supervised_tokens += int(targets[kept].sum())
    counts.tokens += int(pieces["length"].sum(dtype=np.int64))
    return pieces, np.repeat(block["tag"][kept], parts) if cutting.form.is_tagged else np.empty(0, TAG)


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


def write_rows(folder: Path, shards: Path, blocks: Blocks, cutting: Cutting) -> Counts:
    counts, written = Counts(), 0
    ignored = map_array(shards / "ignored.bin", np.bool_)
    folder.mkdir(parents=True)
    with ExitStack() as stack:
        names = ["pieces.bin", "rows.bin", *["tags.bin"] * cutting.form.is_tagged]
        piece_file, row_file, *tag_file = (stack.enter_context((folder / name).open("wb")) for name in names)
        row_file.write(np.zeros(1, "<i8").tobytes())
        for block in _bounded(blocks(), cutting.seq_len):
            pieces, tags = _pieces(block, ignored, cutting, counts)
            if not len(pieces):
                continue
            rows = _rows(pieces["length"], cutting)
            if not written:
                counts.first = int(rows[0])
            ends, order = np.cumsum(np.bincount(rows)) + written, np.argsort(rows, kind="stable")
            piece_file.write(pieces[order].tobytes())
            row_file.write(ends.astype("<i8").tobytes())
            if tag_file:
                tag_file[0].write(tags[order].tobytes())
            written += len(pieces)
            counts.rows += len(ends)
    return counts
