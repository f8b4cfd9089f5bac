"""Records that repeat each other, that leak into a score, or that give one prompt different labels."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mixtune.audit.collection import Collection
from mixtune.audit.findings import Case, Finding
from mixtune.data.copies.judge import Level, words
from mixtune.data.copies.letters import Letters, grams
from mixtune.data.copies.repeats import repeats
from mixtune.data.copies.search import Finder, Search, exact_hashes

_REMARKS = {Level.COPY: "", Level.PROMPT: "with another reply", Level.INSIDE: "within a longer text"}


def duplicates(sources: Sequence[Collection]) -> list[Finding]:
    cases = defaultdict(list)
    for (later, at), (earlier, match), level in repeats([(x.texts, x.template) for x in sources]):
        # The samples for one prompt are one record.
        is_itself = later == earlier and sources[later].records[at] == sources[later].records[match]
        if level is Level.COPY and not is_itself and _agree(sources[later], at, sources[earlier], match):
            cases[later, earlier].append(Case(at, match))
    return [Finding("duplicate", sources[a], found, sources[b]) for (a, b), found in sorted(cases.items())]


def _agree(one: Collection, at: int, other: Collection, match: int) -> bool:
    """In what their texts do not show: a verdict, a pair's other reply, or a prompt's answer."""
    is_hidden = one.abouts[at] and other.abouts[match]
    if is_hidden and one.lengths[at, 2] >= 0:
        return abs(one.lengths[at, 2] - other.lengths[match, 2]) <= 0.1 * one.lengths[at, 2]
    is_hidden = is_hidden or not (one.lengths[at, 1] or other.lengths[match, 1])
    return not is_hidden or one.labels[at] == other.labels[match]


def leaks(sources: Sequence[Collection], scored: Sequence[Collection]) -> list[Finding]:
    findings = []
    for other in filter(len, scored):
        finder = Finder([([other.texts.text(at) for at in range(len(other))], other.template)])
        places = {query: at for at, query in reversed(list(enumerate(finder.numbers[0])))}
        for source in filter(len, sources):
            matches = sorted(
                Search(finder, source.template).matches(source.texts), key=lambda x: (-x.level, x.at)
            )
            cases = [Case(at, places[query], _REMARKS[level]) for query, at, level in matches]
            findings.append(Finding("leak", source, cases, other))
    return findings


def _prompt_hashes(source: Collection, _: np.ndarray, letters: Letters) -> np.ndarray:
    return exact_hashes(letters, grams(letters.data), source.template)[:, 0]


def conflicts(sources: Sequence[Collection]) -> list[Finding]:
    """Within a source, and between two if each uses the other's label too."""
    sources = [source for source in sources if source.labels.any()]
    if not sources:
        return []
    hashes = [
        np.concatenate(x.texts.by_block(functools.partial(_prompt_hashes, x))) + x.abouts for x in sources
    ]
    places = np.concatenate([np.c_[np.full(len(x), at), np.arange(len(x))] for at, x in enumerate(sources)])
    keys, labels = np.concatenate(hashes), np.concatenate([source.labels for source in sources])
    order = (labelled := np.flatnonzero(labels))[np.argsort(keys[labelled], kind="stable")]
    keys, labels, places = keys[order], labels[order], places[order]
    mixed = np.unique(keys[1:][(keys[1:] == keys[:-1]) & (labels[1:] != labels[:-1])])
    known = functools.cache(lambda source: set(source.labels.tolist()))
    cases: dict[tuple[Collection, Collection], list[Case]] = defaultdict(list)
    for start, end in zip(keys.searchsorted(mixed), keys.searchsorted(mixed, "right"), strict=True):
        groups = defaultdict(list)  # The hash leaves out operators and the spaces between numbers.
        for (number, at), label in zip(places[start:end].tolist(), labels[start:end].tolist(), strict=True):
            prompt = sources[number].texts.text(at).prompt
            groups[tuple(words(prompt)) or prompt].append((sources[number], at, label))
        for group in groups.values():
            votes, firsts = (
                Counter(label for *_, label in group),
                {(x, label): at for x, at, label in group[::-1]},
            )
            for source, at, label in group:
                rivals = (
                    (other, match, theirs)
                    for (other, theirs), match in firsts.items()
                    if theirs != label and theirs in known(source) and label in known(other)
                    if other is not source or source.records[match] != source.records[at]
                )
                if rival := next(rivals, None):
                    is_spared = 2 * votes[label] > sum(n for x, n in votes.items() if x in known(source))
                    is_unseen = not source.lengths[at, 1] or (source.abouts[at] and source.lengths[at, 2] < 0)
                    remark = f"{source.names.get(label)}, against {rival[0].names.get(rival[2])}" * bool(
                        is_unseen
                    )
                    cases[source, rival[0]].append(Case(at, rival[1], remark, is_spared))
    return [Finding("conflict", source, found, other) for (source, other), found in cases.items()]
