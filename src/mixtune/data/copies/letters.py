"""Text as its bare letters, digits and symbols, which retyping leaves alone, and hashes of their n-grams."""

import functools
import re
import unicodedata
from typing import NamedTuple

import numpy as np

GRAM = 10  # Letters; about two words.
SHORT_GRAM = 5  # For texts so short that one typo would spoil every long gram.
SYMBOLS = "+*/^=<>()[]{}|&#"  # They count as letters, as sums and code may differ in nothing else.
OPERATORS = "-."  # These mean something only beside a digit, and are left to the judge.
PADDING = np.zeros(2 * GRAM, np.uint8)
_ACCENT = re.compile("[\u0300-\u036f\u093c\u3099\u309a]")  # With the nukta, and kana's marks of voicing.
_SIGNS = dict(zip("×·÷−≤≥", "**/-<>", strict=True)) | dict.fromkeys("'’", "")
# Scripts without spaces, in which each character counts as a word: Thai and Lao, Burmese, Khmer, CJK.
_UNSPACED = ((0xE00, 0xF00), (0x1000, 0x10A0), (0x1780, 0x1800), (0x2E80, 0xAC00), (0x1F000, 0x40000))
_ODD = np.uint64(0x9E3779B97F4A7C15)


@functools.cache
def _fold(character: str) -> str:
    """Without case and accent, as one or two characters of Latin-1. Punctuation becomes a space."""
    if character in _SIGNS or character in SYMBOLS + OPERATORS:
        return _SIGNS.get(character, character)
    if character.isdecimal():
        return str(int(character))
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    plain = "".join(part for part in decomposed if not _ACCENT.match(part))
    if not plain or (kind := unicodedata.category(character)) == "Cf":
        return ""
    if plain.isascii():
        return plain[:2] if plain.isalnum() or plain in SYMBOLS + OPERATORS else " "
    if kind[0] not in "LMN" and kind != "So":
        return " "
    code = ord(plain if len(plain) == 1 else character)
    folded = chr(128 + code % 128) + (chr(128 + code // 128 % 128) if code >= 0x2E80 else "")
    return f" {folded} " if any(low <= code < high for low, high in _UNSPACED) else folded


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        return self.setdefault(code, _fold(chr(code)))


_FOLDING = _Folding()


def folded(text: str) -> str:
    """Its letters, with a space or an operator between words."""
    return text.translate(_FOLDING)


def _bare(code: int) -> bytes:
    return _FOLDING[code].strip(" " + OPERATORS).encode("latin-1")


# For `bytes.translate` on UTF-8: ASCII that is no letter becomes 0.
ASCII = b"".join(_bare(code) or b"\0" for code in range(128)) + bytes(range(128, 256))
_UNKNOWN = 0xFF00  # No character folds to a zero and then a letter.
_PAIRS = np.full(2**21, _UNKNOWN, np.uint16)


class Letters(NamedTuple):
    """Of several examples. Each row of `bounds` is where a prompt starts, its reply starts, and that ends."""

    data: np.ndarray  # It ends in `PADDING`.
    bounds: np.ndarray

    @staticmethod
    def of(utf8: np.ndarray, bounds: np.ndarray) -> "Letters":
        """`utf8` has been through `ASCII`."""
        data = np.concatenate([utf8, PADDING])
        if len(high := np.flatnonzero(data >= 0x80)):
            leads = high[data[high] >= 0xC0]
            pairs = _folded_at(data, leads)
            data[high] = 0
            data[leads], data[leads + 1] = pairs & 0xFF, pairs >> 8
        kept = data != 0
        kept[len(utf8) :] = True
        return Letters(data[kept], bounds - np.searchsorted(np.flatnonzero(~kept), bounds))


def _folded_at(data: np.ndarray, leads: np.ndarray) -> np.ndarray:
    first, second, third, fourth = (data[leads + at].astype(np.int32) for at in range(4))
    two = (first & 0x1F) << 6 | second & 0x3F
    three = (two & 0x3FF) << 6 | third & 0x3F
    four = (three & 0x7FFF) << 6 | fourth & 0x3F
    codes = np.where(first < 0xE0, two, np.where(first < 0xF0, three, four))
    for code in np.unique(codes[_PAIRS[codes] == _UNKNOWN]).tolist():
        _PAIRS[code] = int.from_bytes(_bare(min(code, 0x10FFFF)), "little")
    return _PAIRS[codes]


def _eights(data: np.ndarray) -> np.ndarray:
    return np.ndarray(len(data) - 7, "<u8", data.data, strides=(1,))


def grams(data: np.ndarray) -> np.ndarray:
    """A hash of the `GRAM` letters from each position on. Its high bits are the good ones."""
    mixed = _eights(data) * _ODD
    return mixed[: 8 - GRAM] ^ mixed[GRAM - 8 :]


def windows(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
    """A hash of up to eight letters from each of `starts`."""
    spare = (64 - 8 * np.minimum(lengths, 8)).astype(np.uint64)
    return (_eights(data)[starts] & (~np.uint64(0) >> spare)) * _ODD


def span_hashes(data: np.ndarray, hashed: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A hash of each whole span. They are in order, and `hashed` is `grams(data)`."""
    lengths = ends - starts
    cuts = np.stack([starts, np.maximum(starts, ends - GRAM + 1)], 1).ravel()
    inside = np.add.reduceat(hashed, cuts)[::2] * (lengths >= GRAM)
    edges = windows(data, starts, lengths) * _ODD + windows(data, np.maximum(starts, ends - 8), lengths)
    return inside + edges


class Keys:
    """A set of hashes that looks many others up at once."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.sorted = np.unique(hashes)
        bits = min(max(len(self.sorted).bit_length() + 6, 10), 27)
        self._shift, self._maybe = np.uint64(64 - bits), np.zeros(2**bits, bool)
        self._maybe[(self.sorted >> self._shift).view(np.int64)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where in `hashes` its members are, and where in `sorted`."""
        where = self._maybe.take((hashes >> self._shift).view(np.int64), mode="clip").nonzero()[0]
        likely = hashes[where]
        which = self.sorted.searchsorted(likely)
        is_there = self.sorted.take(which, mode="clip") == likely
        return where[is_there], which[is_there]
