"""Find the examples that repeat an earlier one, among all of several sets: MinHash with banding."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from mixtune.data.copies.judge import Judge, Level
from mixtune.data.copies.letters import Letters, grams
from mixtune.data.copies.search import exact_hashes
from mixtune.data.copies.template import BINS, EMPTY, Template
from mixtune.data.copies.texts import Texts

Place = tuple[int, int]  # A set, and an example in it.
_TRIES = 2  # The earlier examples most like one that it is judged against.
_LEAST = BINS // 4  # Bins in which they must agree.
_STEP = 2**16


def _signatures(template: Template, _: np.ndarray, letters: Letters) -> np.ndarray:
    """Each example's bins, then the hashes of its prompt and of all of it."""
    hashed = grams(letters.data)
    lowest = template.sketches(letters, hashed).min(0)
    exact = exact_hashes(letters, hashed, template)[:, 1:]
    # An empty bin borrows from the next that is not, so that short texts fill their bands too.
    places = np.where(np.tile(lowest != EMPTY, 2), np.arange(2 * BINS), 2 * BINS - 1)
    nearest = np.minimum.accumulate(places[:, ::-1], 1)[:, ::-1][:, :BINS] % BINS
    filled = np.take_along_axis(lowest, nearest, 1)
    filled = np.hstack([np.where(filled == EMPTY, exact[:, 1:], filled), exact])
    return (filled ^ filled >> np.uint64(32)).astype(np.uint32)


def _candidates(signatures: np.ndarray) -> np.ndarray:
    """For each example, up to `_TRIES` earlier ones, the likest first; else -1.

    Only neighbours in a band's order are compared, so a thousand alike examples make no million pairs."""
    count = len(signatures)
    best = np.zeros((count, _TRIES), np.int64)  # The likeness in the high bits, so that it sorts by that.
    bands = [(BINS + 1, BINS + 1, BINS), (BINS, BINS, 0)]
    bands += [(at, (at + BINS // 2 - 3) % BINS, (at + 7) % BINS) for at in range(BINS)]
    for first, second, third in bands:
        band = signatures[:, first] * np.uint64(0x9E3779B97F4A7C15) + signatures[:, second]
        band = band * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(16)
        order = np.argsort(band << np.uint64(16) | signatures[:, third] & 0xFFFF, kind="stable")
        band = band[order]
        for apart in (1, 2):
            together = np.flatnonzero(band[apart:] == band[:-apart])
            for some in np.split(together, range(_STEP, len(together), _STEP)):
                earlier, later = np.sort([order[some], order[some + apart]], 0)
                same = signatures[earlier] == signatures[later]
                likeness = same[:, :BINS].sum(1) + _LEAST * same[:, BINS] + BINS * same[:, BINS + 1]
                scored = likeness << 40 | (2**40 - 1 - earlier)
                is_new = (likeness >= _LEAST) & (best[later] != scored[:, None]).all(1)
                later, scored = later[is_new], scored[is_new]
                np.maximum.at(best[:, -1], later, scored)
                best[later] = -np.sort(-best[later], 1)
    return np.where(best > 0, 2**40 - 1 - (best & 2**40 - 1), -1)


def repeats(sets: Sequence[tuple[Texts, Template]]) -> Iterator[tuple[Place, Place, Level]]:
    """An example, an earlier one, and how alike they are. A copy ends the search for that example."""
    blocks = [x for texts, template in sets for x in texts.by_block(functools.partial(_signatures, template))]
    candidates = _candidates(np.concatenate(blocks)) if blocks else np.empty((0, _TRIES), np.int64)
    del blocks
    counts = [len(texts.sizes) for texts, _ in sets]
    owners, firsts = np.arange(len(sets)).repeat(counts), np.cumsum([0, *counts])
    judge = functools.cache(lambda one, other: Judge(sets[one][1], sets[other][1]))

    def place(number: int) -> Place:
        return int(owners[number]), int(number - firsts[owners[number]])

    for number in np.flatnonzero(candidates[:, 0] >= 0).tolist():
        later = place(number)
        text = sets[later[0]][0].text(later[1])
        for earlier in (place(other) for other in candidates[number].tolist() if other >= 0):
            if level := judge(later[0], earlier[0]).copy(text, sets[earlier[0]][0].text(earlier[1])):
                yield later, earlier, level
            if level is Level.COPY:
                break
