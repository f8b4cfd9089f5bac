"""Whether two examples are copies of each other, word by word."""

import bisect
import copy
import enum
import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import OSA, LCSseq

from mixtune.data.copies.letters import GRAM, OPERATORS, PADDING, SYMBOLS, folded, grams
from mixtune.data.copies.template import Template
from mixtune.data.copies.texts import Text

_WORD = re.compile(rf"[a-z\x80-\xff]+|\d+|[{re.escape(SYMBOLS)}]|-(?= *\d)|(?<=\d)-|(?<=\d)\.(?=\d)")
_SIGNS = frozenset(SYMBOLS + OPERATORS)
_ALIKE = 0.8  # The share of two texts' letters that they have in common.
_REPLIES_ALIKE = 0.6
_ENOUGH = 20  # Letters of their own that two texts must share, for what is common to be ignored.
# And that each must have, for prefix and suffix to be. Else "Double 12" would be a copy of "Square 12".
_LEAST = 8
_TELLING = 40  # Letters that do not turn up twice by chance.
# What a changed number, an added number and an added word weigh, in letters.
_OTHER_NUMBER, _MORE_NUMBERS, _MORE_WORDS = 200, 12, 3
_LONGEST = 20_000  # Words that are aligned.


class Level(enum.IntEnum):
    NONE = 0
    INSIDE = 1  # The first one's prompt lies somewhere in the second.
    TASK = 2  # They have different replies to a prompt that says little, such as "Write a poem".
    PROMPT = 3  # Or to one that says more.
    COPY = 4


def words(text: str) -> list[str]:
    return _WORD.findall(folded(text))


class _Words:
    """With running sums of their letters: of all, of those between prefix and suffix, and of its own."""

    def __init__(self, text: str, templates: Sequence[Template], is_reply: bool) -> None:
        self.words = words(text)
        letters = (joined := "".join(self.words)).encode("latin-1").translate(None, OPERATORS.encode())
        self.has_signs = not _SIGNS.isdisjoint(self.words) or " - " in text
        sizes = np.fromiter(map(len, self.words), np.int64, len(self.words))
        if len(joined) > len(letters):
            sizes[np.fromiter(map(OPERATORS.__contains__, self.words), bool, len(sizes))] = 0
        first, last = 0, len(letters)
        for template in () if is_reply else templates:
            first = max(first, len(template.prefix) * letters.startswith(template.prefix))
            last = min(last, len(letters) - len(template.suffix) * letters.endswith(template.suffix))
        first, last = (first, last) if first < last else (0, len(letters))
        self.is_lean = len(letters[first:last].translate(None, b"0123456789" + SYMBOLS.encode())) < _LEAST
        hashed = grams(np.concatenate([np.frombuffer(letters[first:last], np.uint8), PADDING]))
        is_own = np.zeros(len(letters), bool)
        is_own[first:last] = True
        for template in templates:
            common = template.common.find(hashed[: max(last - first - GRAM + 1, 0)])[0]
            if len(common):
                is_own[common[:, None] + np.arange(first, first + GRAM)] = False
        ends, seen = sizes.cumsum(), np.concatenate([[0], is_own.cumsum()])
        weights = np.zeros((3, len(sizes) + 1), np.int64)
        weights[0, 1:] = sizes
        weights[1, 1:] = sizes * ((ends > first) & (ends - sizes < last))
        weights[2, 1:] = sizes * (seen[ends] > seen[ends - sizes])
        self.all, self.between, self.own = weights.cumsum(1).tolist()
        self.ends = letters[:first], letters[last:]

    def trimmed(self) -> "_Words":
        """Without the prefix and the suffix."""
        start, end = (
            bisect.bisect_right(self.between, 0) - 1,
            bisect.bisect_left(self.between, self.between[-1]),
        )
        other = copy.copy(self)
        other.words = self.words[start:end]
        other.all, other.between, other.own = (x[start : end + 1] for x in (self.all, self.between, self.own))
        return other


class _Likeness(NamedTuple):
    shared: int = 0  # Letters.
    lost: int = 1
    other_numbers: int = 0
    is_reworded: bool = False  # Whether they differ in one passage, as two questions about one text do.

    @property
    def in_words(self) -> float:
        return 2 * self.shared / (2 * self.shared + self.lost) if self.lost else 1.0

    @property
    def score(self) -> float:
        return self._replace(lost=self.lost + _OTHER_NUMBER * self.other_numbers).in_words

    @property
    def asks_the_same(self) -> bool:
        return self.in_words >= _ALIKE and not self.other_numbers and not self.is_reworded


def _is_numeric(word: str) -> bool:
    return word < "a" or word in _SIGNS


def _compare(x: _Words, y: _Words) -> _Likeness:
    if max(len(x.words), len(y.words)) > _LONGEST:
        ours, theirs = (set(itertools.pairwise(side.words)) for side in (x, y))
        if len(ours & theirs) < _ALIKE**2 * max(len(ours), len(theirs)):
            return _Likeness()
    aligned = LCSseq.opcodes(x.words[:_LONGEST], y.words[:_LONGEST]).as_matching_blocks()
    blocks = [(block.a, block.b, block.size) for block in aligned]

    def shared_of(first: list[int], second: list[int]) -> int:
        return sum(min(first[a + n] - first[a], second[b + n] - second[b]) for a, b, n in blocks)

    shared = shared_of(x.own, y.own)
    if shared < 0.3 * min(max(x.own[-1], y.own[-1]), _LONGEST) - _TELLING:
        return _Likeness()
    digits = sum(len(word) for a, _, n in blocks for word in x.words[a : a + n] if _is_numeric(word))
    is_rich, is_lean = shared - digits >= _ENOUGH, x.is_lean or y.is_lean
    first, second = (x.own, y.own) if is_rich else (x.all, y.all) if is_lean else (x.between, y.between)
    # Where retyping took all punctuation away, it took the operators too.
    is_stripped = x.has_signs != y.has_signs and not is_lean
    lost = other_numbers = 0
    passages = [[0, 0, 0]]  # Words that each lacks of the other, and what they weigh.
    for (a, b, n), (a_end, b_end, _) in itertools.pairwise([(0, 0, 0), *blocks]):
        a, b = a + n, b + n
        passages += [[0, 0, 0]] * (n > 2)
        xs, ys = x.words[a:a_end], y.words[b:b_end]
        lacks, adds = _weighty(x, first, a, a_end), _weighty(y, second, b, b_end)
        own = min(x.own[a_end] - x.own[a], y.own[b_end] - y.own[b])
        if is_stripped:
            xs, ys, lacks, adds = ([w for w in side if w not in _SIGNS] for side in (xs, ys, lacks, adds))
        x_numbers, y_numbers = (list(filter(_is_numeric, side)) for side in (xs, ys))
        weight = len("".join(lacks + adds))
        if "".join(xs) == "".join(ys) and (
            len(xs) != len(ys) or x_numbers == y_numbers
        ):  # Only spaces have moved.
            shared += own
        elif x_numbers != y_numbers and ((x_numbers and y_numbers) or not is_rich):
            other_numbers += bool(weight or not is_rich or not _SIGNS.isdisjoint(xs + ys))
            lost += weight
        elif x_numbers == y_numbers and (typos := _typos(xs, ys) or _typos(lacks, adds)):
            shared, lost = shared + max(own - typos, 0), lost + 2 * typos * bool(lacks and adds)
        else:
            numbers = sum(word.isdigit() for word in lacks + adds) + (xs + ys).count("-")
            lacks, adds = ([word for word in side if word not in _SIGNS] for side in (lacks, adds))
            weight += _MORE_NUMBERS * numbers + _MORE_WORDS * (len(lacks) + len(adds))
            lost += weight
            passages[-1] = [
                sum(two) for two in zip(passages[-1], (len(lacks), len(adds), weight), strict=True)
            ]
    if shared - digits >= _LEAST and not any(a and b for a, b, _ in passages):
        # With no word in another's place, the common words speak for a copy too.
        shared = min(shared + _ENOUGH, max(shared, shared_of(x.between, y.between)))
    is_reworded = any(min(a, b) > 1 and a + b > 4 and weight >= 0.75 * lost for a, b, weight in passages)
    return _Likeness(shared, lost, other_numbers, is_reworded)


def _weighty(text: _Words, sums: list[int], start: int, end: int) -> list[str]:
    return [text.words[at] for at in range(start, end) if sums[at + 1] > sums[at]]


def _typos(xs: list[str], ys: list[str]) -> int:
    """How many slips make one of the other, or 0 if they are other words."""
    one, other = "".join(xs), "".join(ys)
    most = max(1, max(len(one), len(other)) // 4)
    return slips if one and other and (slips := OSA.distance(one, other, score_cutoff=most)) <= most else 0


def _lies_in(x: _Words, other: list[str]) -> bool:
    """Whether nearly all of its own words, and all of its numbers, are in runs of three that `other` has."""
    if x.own[-1] < _TELLING:
        return False
    there = set(zip(other, other[1:], other[2:], strict=False))
    found = [False, False, *map(there.__contains__, zip(x.words, x.words[1:], x.words[2:], strict=False))]
    found, missing, run = [*found, False, False], 0, 0
    for at, word in enumerate(x.words):
        size = x.own[at + 1] - x.own[at]
        run = 0 if found[at] or found[at + 1] or found[at + 2] else run + bool(size)
        missing += size * bool(run)
        if run > 2 or (run and size and word.isdigit()) or missing > 0.15 * x.own[-1]:
            return False
    return True


class Judge:
    """Compares examples of a set that has the first template with those of a set that has the second."""

    def __init__(self, *templates: Template) -> None:
        distinct = self._templates = tuple(dict.fromkeys(templates))
        self._words = functools.lru_cache(8)(lambda text, is_reply: _Words(text, distinct, is_reply))

    def _likeness(self, one: str, other: str, is_reply: bool = False) -> _Likeness:
        x, y = self._words(one, is_reply), self._words(other, is_reply)
        if not (x.words and y.words):
            return _Likeness(lost=one.split() != other.split())
        likeness = _Likeness(x.own[-1], 0) if x.words == y.words else _compare(x, y)
        if likeness.asks_the_same or x.ends == y.ends or x.is_lean or y.is_lean:
            return likeness
        # The words of one template may have been aligned with the content under the other.
        return max(likeness, _compare(x.trimmed(), y.trimmed()), key=lambda found: found.score)

    def copy(self, a: Text, b: Text) -> Level:
        """Any level but `INSIDE`."""
        if a == b or (_is_retyped(a.prompt, b.prompt) and _is_retyped(a.reply or "", b.reply or "")):
            return Level.COPY
        prompts = self._likeness(a.prompt, b.prompt)
        if a.reply is None and b.reply is None:
            return Level.COPY if prompts.score >= _ALIKE else Level.NONE
        if a.reply and b.reply:
            if prompts.in_words < 0.5:
                return Level.NONE
            replies = self._likeness(a.reply, b.reply, True)
            if prompts.asks_the_same:
                if replies.score >= _REPLIES_ALIKE:
                    return Level.COPY
                says_much = _Words(a.prompt, self._templates[:1], False).own[-1] >= _TELLING
                return Level.PROMPT if says_much else Level.TASK
            is_telling = replies.shared >= _TELLING and not replies.other_numbers
            return Level.COPY if is_telling and replies.score >= _ALIKE else Level.NONE
        if prompts.asks_the_same:
            return Level.COPY
        is_spelt_out = (a.reply is None and b.reply) or (b.reply is None and a.reply)
        return (
            Level.COPY if is_spelt_out and self._likeness(_whole(a), _whole(b)).asks_the_same else Level.NONE
        )

    def __call__(self, a: Text, b: Text) -> Level:
        if level := self.copy(a, b):
            return level
        is_inside = _lies_in(self._words(a.prompt, False), words(_whole(b)))
        return Level.INSIDE if is_inside else Level.NONE


def _is_retyped(one: str, other: str) -> bool:
    """In case and spaces alone, which is quick to see."""
    return one.casefold().split() == other.casefold().split()


def _whole(text: Text) -> str:
    return f"{text.prompt}\n{text.reply}" if text.reply else text.prompt
