"""From examples to pieces that fit a row: long texts are split, and the others truncated."""

import dataclasses

import numpy as np

from mixtune.config.objective import Format
from mixtune.data import form as forms
from mixtune.data.store.rows import GAP, PIECE, TAG, ranges
from mixtune.data.store.shards import count_targets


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
    alike: int = 0  # Dropped, as a preferred reply and the other are the same as far as they fit.
    overflow: int = 0  # The tokens by which pairs are longer than their rows.


@dataclasses.dataclass(frozen=True)
class Cutting:
    """How a source's examples become rows."""

    seq_len: int
    packing: bool
    form: forms.Form
    in_pairs: bool
    at_end_only: bool  # As before version 3 of the tokens, whose runs still do so when resumed.

    @property
    def has_gaps(self) -> bool:
        return self.form.format in (Format.EXCHANGES, Format.CLASSES) and not self.at_end_only


def _sides(pairs: np.ndarray) -> np.ndarray:
    """Each pair as two examples. Their targets are left to be counted."""
    sides = np.repeat(pairs, 2)
    sides["start"][1::2] += pairs["tag"]
    sides["length"][::2], sides["length"][1::2] = pairs["tag"], pairs["length"] - pairs["tag"]
    sides["tag"][::2], sides["tag"][1::2] = forms.CHOSEN, forms.REJECTED
    return sides


def _gaps(block: np.ndarray, tokens: np.ndarray, cutting: Cutting) -> np.ndarray:
    """An example of two texts that is too long loses the end of its first too, so that both are there."""
    gaps, frame, room = np.zeros(len(block), GAP), cutting.form.frame, cutting.seq_len
    for at in np.flatnonzero(block["length"] > room) if cutting.has_gaps else ():
        start, length, reply = (int(block[at][name]) for name in ("start", "length", "targets"))
        if cutting.form.format is Format.EXCHANGES:  # The reply is what is learned, so the prompt gives way.
            first, kept = length - reply, max(room - reply, room // 4, len(frame.start + frame.end) + 1)
        elif frame.end and len(ends := np.flatnonzero(tokens[start : start + length] == frame.end[0])) > 1:
            # As the tokenizers' `longest_first`.
            first, specials = int(ends[0]) + 1, len(frame.start) + len(ends)
            text = first - len(frame.start) - 1
            other, free = length - specials - text, room - specials
            kept = first - text + max(1, free - other, free // 2 + (free % 2 if text > other else 0))
        else:
            continue
        if kept < first and kept < room:
            gaps[at] = kept - len(frame.end), first - kept
    return gaps


def _alike(block: np.ndarray, lengths: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Which are a side of a preference whose two sides have the same tokens."""
    tags, starts, same = block["tag"], block["start"], np.zeros(len(block), bool)
    is_first = np.isin(tags[:-1], (forms.CHOSEN, forms.DESIRABLE)) & (tags[1:] == tags[:-1] + 1)
    for at in np.flatnonzero(is_first & (lengths[:-1] == lengths[1:])):
        first, second = (tokens[start : start + lengths[at]] for start in starts[at : at + 2])
        same[at : at + 2] = np.array_equal(first, second)
    return same


def cut(
    block: np.ndarray, tokens: np.ndarray, ignored: np.ndarray, cutting: Cutting, counts: Counts
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pieces, their tags if they have any, and their gaps."""
    seq_len, kind, together = cutting.seq_len, cutting.form.format, 1 + cutting.in_pairs
    block = _sides(block) if cutting.in_pairs else block
    starts, whole = block["start"], block["length"].astype(np.int64)
    lengths = np.where(block["splittable"], whole, np.minimum(whole, seq_len))
    targets, gaps = block["targets"].astype(np.int64), _gaps(block, tokens, cutting)
    # A class is a target however much of its text is left.
    stale = np.flatnonzero(((lengths < whole) | cutting.in_pairs) & (kind is not Format.CLASSES))
    step = max(1, 2**18 // seq_len)
    for some in (stale[start : start + step] for start in range(0, len(stale), step)):
        # A gap lies in the prompt, so as much more of the reply fits.
        targets[some] = count_targets(ignored, starts[some] + gaps["count"][some], lengths[some])
    reachable = targets.reshape(-1, together).min(1) > 0
    counts.unreachable += int((~reachable).sum())
    if kind.has_preferences and not cutting.at_end_only:
        alike = _alike(block, lengths, tokens)[::together] & reachable
        counts.alike, reachable = counts.alike + int(alike.sum()), reachable & ~alike
    lost = (whole - lengths).reshape(-1, together).sum(1)[reachable]
    counts.examples += len(lost)
    counts.truncated += int(np.count_nonzero(lost))
    counts.truncated_tokens += int(lost.sum())
    kept = np.flatnonzero(np.repeat(reachable, together))
    starts, lengths = starts[kept], lengths[kept]
    # A part starts with the last token of the one before, so that every target keeps a context.
    overlap = 2 if kind is Format.TEXTS else 1
    parts = np.maximum(1, -(-(lengths - overlap) // (seq_len - overlap)))
    offsets = ranges(np.zeros_like(parts), parts) * (seq_len - overlap)
    pieces = np.empty(len(offsets), PIECE)
    pieces["start"] = np.repeat(starts, parts) + offsets
    pieces["length"] = np.minimum(np.repeat(lengths, parts) - offsets, seq_len)
    counts.split += int((parts > 1).sum())
    counts.supervised_tokens += int(targets[kept].sum())
    counts.tokens += int(pieces["length"].sum(dtype=np.int64))
    if cutting.in_pairs:
        counts.overflow += int(np.maximum(0, lengths.reshape(-1, 2).sum(1) - seq_len).sum())
    tags = np.repeat(block["tag"][kept], parts) if cutting.form.is_tagged else np.empty(0, TAG)
    return pieces, tags, np.repeat(gaps[kept], parts)
