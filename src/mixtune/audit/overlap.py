"""Records that repeat each other, that leak into a score, or that give one prompt different labels."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mixtune.audit.collection import Collection
from mixtune.audit.findings import Case, Finding
from mixtune.data.copies.judge import Judge, Level, words
from mixtune.data.copies.letters import Letters, grams
from mixtune.data.copies.repeats import repeats
from mixtune.data.copies.search import Finder, Search, exact_hashes
from mixtune.data.copies.texts import Text

_REMARKS = {Level.INSIDE: "within a longer text"}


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
        return Judge().copy(Text(one.rejected(at)), Text(other.rejected(match))) is Level.COPY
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
            cases = [Case(at, places[query], _REMARKS.get(level, "")) for query, at, level in matches]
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
        groups = defaultdict(list)  # The hash leaves out minus signs, points and the spaces between numbers.
        for (number, at), label in zip(places[start:end].tolist(), labels[start:end].tolist(), strict=True):
            prompt = sources[number].texts.text(at).prompt
            groups[tuple(words(prompt)) or prompt].append((sources[number], at, label))
        for group in groups.values():
            for source, other, case in _disputes(group, known):
                cases[source, other].append(case)
    return [Finding("conflict", source, found, other) for (source, other), found in cases.items()]


def _disputes(
    group: list[tuple[Collection, int, int]], known: Callable[[Collection], set[int]]
) -> Iterator[tuple[Collection, Collection, Case]]:
    """Among examples with one prompt, each given with its source and its label."""
    votes = Counter(label for *_, label in group)
    firsts = {(source, label): at for source, at, label in group[::-1]}
    voters = functools.cache(lambda source: sum(n for label, n in votes.items() if label in known(source)))
    for source, at, label in group:
        rivals = (
            (other, match, theirs)
            for (other, theirs), match in firsts.items()
            if theirs != label and theirs in known(source) and label in known(other)
            if other is not source or source.records[match] != source.records[at]
        )
        if not (rival := next(rivals, None)):
            continue
        other, match, theirs = rival
        reply, is_pair = source.texts.text(at).reply or "", source.lengths[at, 2] >= 0
        is_reply = bool(reply) and not source.abouts[at]
        # "Name a colour" has many right replies.
        is_open = is_reply and not source.classes and any(map(str.isalpha, reply))
        remark = "" if is_reply or is_pair else f"{source.name_of(label)}, against {other.name_of(theirs)}"
        yield source, other, Case(at, match, remark, is_open or 2 * votes[label] > voters(source))
