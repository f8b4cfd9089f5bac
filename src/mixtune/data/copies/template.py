"""What many examples of one set share, learned from a sample, and a MinHash of what is each one's own."""

import dataclasses

import numpy as np
from rapidfuzz.distance import Prefix

from mixtune.data.copies.letters import GRAM, PADDING, SHORT_GRAM, Keys, Letters, grams, windows
from mixtune.data.copies.texts import Texts
from mixtune.data.store.rows import ranges

BINS = 32
EMPTY = ~np.uint64(0)  # A bin that no gram fell in.
_SHORT = 48  # Letters of its own, up to which a prompt has short grams too.
_SAMPLED_BYTES = 1024  # An example, on average.
_NEARLY_ALL = 0.9


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    prefix: bytes = b""  # Letters that nearly all prompts begin with.
    suffix: bytes = b""
    common: Keys = dataclasses.field(default_factory=lambda: Keys(np.empty(0, np.uint64)))

    @staticmethod
    def of(texts: Texts, size: int = 512) -> "Template":
        total = len(texts.sizes)
        chosen = np.random.default_rng(0).choice(total, min(size, total), replace=False)
        within = int(np.searchsorted(np.cumsum(texts.sizes[chosen]), size * _SAMPLED_BYTES))
        if len(chosen := np.sort(chosen[: max(within, 16)])) < 3:
            return Template()
        data, bounds = texts.letters(chosen)
        # Copies of one example do not make a template of it.
        raw = data.tobytes()
        bounds = bounds[sorted({raw[row[0] : row[2]]: at for at, row in enumerate(bounds.tolist())}.values())]
        if len(bounds) < 3:
            return Template()
        prompts = list({raw[start:split] for start, split, _ in bounds.tolist()})
        ends = Template(_shared_start(prompts), _shared_start([text[::-1] for text in prompts])[::-1])
        count, letters = len(bounds), Letters(data, bounds)
        least = min(max(8, count // 128), max(3, count // 2))
        long = _frequent(*_long_grams(grams(data), bounds[:, 0], bounds[:, 2]), least)
        short = _frequent(*ends.short_grams(letters), max(least, count // 16))
        return dataclasses.replace(ends, common=Keys(np.concatenate([long, short])))

    def own_spans(self, letters: Letters) -> tuple[np.ndarray, np.ndarray]:
        """Where each prompt starts and ends, without the prefix and the suffix."""
        data, (starts, ends, _) = letters.data, letters.bounds.T
        if size := min(len(self.prefix), 8):
            after = np.minimum(starts + len(self.prefix), ends)
            found = windows(data, np.maximum(after - size, 0), size) == _window(self.prefix[-size:])
            starts = np.where(found & (after < ends), after, starts)
        if size := min(len(self.suffix), 8):
            before = np.maximum(ends - len(self.suffix), starts)
            found = windows(data, before, size) == _window(self.suffix[:size])
            ends = np.where(found & (before > starts), before, ends)
        return starts, ends

    def short_grams(self, letters: Letters) -> tuple[np.ndarray, np.ndarray]:
        """Their hashes, and the example of each."""
        starts, ends = self.own_spans(letters)
        counts = np.where(ends - starts <= _SHORT, np.maximum(ends - starts - SHORT_GRAM + 1, 0), 0)
        owners = np.repeat(np.arange(len(starts)), counts)
        return windows(letters.data, ranges(starts, counts), SHORT_GRAM), owners

    def sketches(self, letters: Letters, hashed: np.ndarray) -> np.ndarray:
        """Of each prompt and each reply, the lowest hash in every bin, of its grams that are not common."""
        starts, splits, ends = letters.bounds.T
        lowest = np.full((2, len(starts) * BINS), EMPTY)
        found = [_long_grams(hashed, starts, splits), self.short_grams(letters)]
        for part, (hashes, owners) in zip(
            (0, 0, 1), [*found, _long_grams(hashed, splits, ends)], strict=True
        ):
            slots = owners * BINS + (hashes // (EMPTY // np.uint64(BINS) + np.uint64(1))).view(np.int64)
            hashes[self.common.find(hashes)[0]] = EMPTY
            np.minimum.at(lowest[part], slots, hashes)
        return lowest.reshape(2, -1, BINS)


def _window(letters: bytes) -> np.ndarray:
    return windows(
        np.concatenate([np.frombuffer(letters, np.uint8), PADDING]), np.zeros(1, int), len(letters)
    )


def _long_grams(hashed: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = np.maximum(ends - starts - GRAM + 1, 0)
    return hashed[ranges(starts, counts)], np.repeat(np.arange(len(starts)), counts)


def _frequent(hashes: np.ndarray, owners: np.ndarray, least: int) -> np.ndarray:
    """Those that at least so many owners have. An owner takes the place of a hash's weakest bits."""
    strong = hashes & ~np.uint64(0xFFFF)
    pairs = np.sort(strong | owners.view(np.uint64))
    each = pairs[np.diff(pairs, prepend=EMPTY) != 0] & ~np.uint64(0xFFFF)
    return hashes[Keys(each[least - 1 :][each[least - 1 :] == each[: 1 - least]]).find(strong)[0]]


def _shared_start(texts: list[bytes]) -> bytes:
    if len(texts) < 3:
        return b""
    texts, apart = sorted(texts), int(_NEARLY_ALL * len(texts) - 1e-9)
    starts = (one[: Prefix.similarity(one, other)] for one, other in zip(texts, texts[apart:], strict=False))
    return max(starts, key=len)
