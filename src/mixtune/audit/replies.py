"""Replies that loop or are cut off, and skews among classes and preferences."""

import math
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from mixtune.audit.collection import Collection
from mixtune.audit.findings import Case, Finding

_SHORTEST = 40  # Characters of a loop, and of a reply that can be told to be cut off.
_PROBE = 12
_WORD = re.compile(r"([^\W\d_]+)(?=( [^\W_])?)")  # With what follows it, if the sentence goes on.
_LAST_WORD = re.compile(r"(?<= )[^\W\d_]+$")
_PROSE = re.compile(r"[^\W\d_]\S*( \S+){7}")  # And no item of a list.
_SAMPLE = 4096
_MARKED = 0.7  # The share of replies whose end has a word, from which one without it is cut off.
_UNBALANCED = 4  # The largest class over the smallest.
_BY_LENGTH = 0.7


def check(source: Collection) -> list[Finding]:
    loops, broken, unstopped, endings = [], [], [], _Endings(source)
    for at in np.flatnonzero(source.lengths[:, 1] >= _SHORTEST).tolist() if not source.classes else ():
        reply = (source.texts.text(at).reply or "").rstrip()
        if times := _loops(reply):
            loops.append((-times, Case(at, remark=f"{times:,} times")))
        elif endings.is_broken(reply):
            broken.append(at)
        elif reply[-1:].isalpha() and _PROSE.match(reply, reply.rfind("\n") + 1):
            unstopped.append(at)
    # A cut at random shows in one case of three. If that explains those with no final stop, they are cut too.
    are_cut = len(broken) >= 3 and len(unstopped) - 2.5 * len(broken) <= 0.01 * len(source)
    cut = list(map(Case, broken + unstopped * are_cut))
    looping = Finding("looping", source, [case for _, case in sorted(loops)])
    return [Finding("empty", source), looping, Finding("cut_off", source, cut), *_skews(source)]


def _loops(reply: str) -> int:
    """How often in a row a passage comes that holds the reply's middle or its end, if that is a loop."""
    for start in (len(reply) - _PROBE - 2, len(reply) // 2):
        probe = reply[start : start + _PROBE]
        before, after = reply.rfind(probe, 0, start + _PROBE - 1), reply.find(probe, start + 1)
        for unit in (reply[before:start] if before >= 0 else "", reply[start:after] if after >= 0 else ""):
            least = max(3, math.ceil(_SHORTEST / len(unit))) if unit else 0
            if least and unit * least in reply and any(map(str.isalpha, unit)):
                times = reply.count(unit)
                if 3 * times * len(unit) >= len(reply):
                    return times
    return 0


class _Endings:
    """Learns from the source, and so in any language with spaces, which words cannot end a reply."""

    def __init__(self, source: Collection) -> None:
        step = max(1, len(source) // _SAMPLE) if source.lengths[:, 1].any() else len(source) + 1
        texts = (part[-2000:] for at in range(0, len(source), step) for part in source.texts.text(at) if part)
        # A text's last word is left out, as that may be the cut one.
        pairs = Counter(
            (word, bool(on)) for text in texts for word, on in _WORD.findall(_LAST_WORD.sub("", text))
        )
        self._known = {word.lower() for word, _ in pairs if len(word) < _SHORTEST}
        self._leading = {word for (word, on), n in pairs.items() if on and n >= 12 + 20 * pairs[word, False]}
        self._parts = {word[:end] for word in self._known for end in range(1, len(word))} - self._known
        long = np.flatnonzero(source.lengths[:, 1] >= _SHORTEST)[::step].tolist()
        ends = Counter(
            x for at in long for x in set((source.texts.text(at).reply or "")[-_SHORTEST:].split())
        )
        # Such as the "####" before a final answer.
        self._markers = {word for word, count in ends.items() if count >= max(20, _MARKED * len(long))}

    def is_broken(self, reply: str) -> bool:
        if reply.endswith((",", "(")) or (reply.count("```") % 2 and not reply.endswith("```")):
            return True
        if self._markers and self._markers.isdisjoint(reply[-_SHORTEST:].split()):
            return True
        last = _LAST_WORD.search(reply[-_SHORTEST:])
        return last is not None and last[0].islower() and (last[0] in self._leading or last[0] in self._parts)


def _skews(source: Collection) -> Iterator[Finding]:
    if len(classes := list(source.classes.items())) > 1 and classes[0][1] >= _UNBALANCED * classes[-1][1]:
        (most, many), (least, few) = classes[0], classes[-1]
        yield Finding(
            "imbalance", source, detail=f"{many:,} examples are {most!r}, and {few:,} are {least!r}"
        )
    pairs = np.flatnonzero(source.lengths[:, 2] >= 0)
    prompts, chosen, rejected = source.lengths[pairs].T
    ratios = np.where(source.texts.is_plain[pairs], prompts, chosen) / np.maximum(rejected, 1)
    longer, shorter = int((ratios > 1).sum()), int((ratios < 1).sum())
    if abs(longer - shorter) > 3 * math.sqrt(longer + shorter) and max(longer, shorter) >= _BY_LENGTH * len(
        pairs
    ):
        side, ratios = ("longer", ratios) if longer > shorter else ("shorter", 1 / np.maximum(ratios, 1e-9))
        worst = [at for at in np.argsort(-ratios, kind="stable").tolist() if ratios[at] >= 2]
        cases = [Case(int(pairs[at]), remark=f"{ratios[at]:.1f} times {side} than the other") for at in worst]
        detail = f"the {side} reply is preferred in {max(longer, shorter) / len(pairs):.0%} of the pairs"
        yield Finding("length_bias", source, cases, detail=detail)
