"""Decide what each source holds out, and keep the copies of that out of every source's training."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mixtune.data import notes
from mixtune.data.copies.judge import Level
from mixtune.data.copies.search import Finder, Search
from mixtune.data.copies.template import Template
from mixtune.data.copies.texts import Spelling, Text, Tokens
from mixtune.data.entries import Entries
from mixtune.data.store import index
from mixtune.errors import UserError

_VERSION = 1  # Of the rules for copies. A change that gives a run other rows needs a new HOLDOUT_VERSION too.
# A short prompt that more examples of one source have is a task, and a passage that more hold is boilerplate.
_MOST_ALIKE = 3
_TWINS = 0.8  # The share of each one's holdout that the other has.


class Division(NamedTuple):
    train: index.Blocks
    held: index.Blocks
    wanted: int = 0
    evaluates_all: bool = False


@dataclasses.dataclass
class Cleaning:
    """How a source's division by hash is changed. The lists hold examples' hashes."""

    held: list[int] | None = None  # In the place of its own holdout.
    copies: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # By whose holdout they copy.

    def apply(self, entries: Entries, division: Division) -> tuple[Division, dict[str, int]]:
        """The new division, and how many examples it drops for each source's holdout."""
        train, held, dropped = division.train, division.held, {}
        if self.held is not None:
            hashes, everything = np.array(self.held, np.uint64), entries.blocks()
            held = index.where(everything, lambda values: np.isin(values, hashes))
            train = index.without(everything, "hash", hashes)
        for name, copies in self.copies.items():
            dropped[name] = sum(int(np.isin(x["hash"], np.array(copies, np.uint64)).sum()) for x in train())
        every = np.array([value for copies in self.copies.values() for value in copies], np.uint64)
        return division._replace(train=index.without(train, "hash", every), held=held), dropped


def settings(entries: Entries, version: int) -> dict[str, Any]:
    """All that `divide` depends on, but for the tokens and a weight of 0."""
    holdout = entries.items[0].source.holdout
    is_chosen = holdout is None and len(entries.items) == 1 and version > 1
    return {"holdout": holdout, **entries.selection} | ({"holdout_version": version} if is_chosen else {})


def divide(entries: Entries, version: int) -> Division:
    main, everything = entries.items[0], entries.blocks()
    where, only_evaluated = main.where, main.source.weight == 0
    if not (total := index.count(everything)):
        why = f"the first drawn is longer than {where}.max_tokens"
        why = f"{where}.exclude names them all" if index.count(entries.sampled()) else why
        raise UserError(f"source '{main.name}' has no example: {why}.")
    if len(entries.items) > 1:
        held = entries.blocks(1)
        return Division(index.without(everything, "hash", _hashes(held)), held)
    wanted = index.holdout_size(main.source.holdout, total, version)
    if wanted >= total and not only_evaluated:
        raise UserError(
            f"source '{main.name}' has {total:,} examples, so a holdout of {wanted:,} leaves none to "
            f"train on. Lower {where}.holdout, or set {where}.weight=0 to only evaluate it."
        )
    bound = np.uint64(index.holdout_bound(everything, wanted))
    held = index.where(everything, lambda values: values < bound)
    if only_evaluated and (wanted >= total or not index.count(held)):
        return Division(everything, everything, wanted, True)
    return Division(index.where(everything, lambda values: values >= bound), held, wanted)


def _hashes(blocks: index.Blocks) -> np.ndarray:
    return np.concatenate([np.empty(0, np.uint64), *(block["hash"] for block in blocks())])


def cleanings(
    sources: Mapping[str, Entries],
    divisions: Mapping[str, Any],
    spelling: Spelling,
    version: int,
    cache_dir: str,
) -> dict[str, Cleaning]:
    """`divisions` has a function for each source that gives its `Division`."""
    about = [
        [name, x.digests, settings(x, version), x.items[0].source.weight == 0] for name, x in sources.items()
    ]
    note = notes.path(cache_dir, "copies", _VERSION, about)
    if not (known := notes.recall(note)):
        found = _clean([_Source(x, divisions[name](), spelling) for name, x in sources.items()])
        known = notes.remember(note, sources=dict(zip(sources, map(vars, found), strict=True)))
    return {name: Cleaning(**values) for name, values in known["sources"].items()}


class _Source:
    def __init__(self, entries: Entries, division: Division, spelling: Spelling) -> None:
        self.entries, self.division, self._spelling = entries, division, spelling
        self.name, self.keys = entries.items[0].name, entries.items[0].source
        # Whether its hashes chose its holdout, and not the user.
        self.is_drawn = len(entries.items) == 1 and not division.evaluates_all
        self.held = Counter(_hashes(division.held).tolist())
        self.queries: dict[int, int] = {}  # By a held-out hash, its number in the finder.
        self.found: dict[int, dict[int, Level]] = defaultdict(dict)  # By query, the hashes that are like it.

    @functools.cached_property
    def template(self) -> Template:
        return self._template(0)

    def _template(self, part: int) -> Template:
        item = self.entries.items[part]
        spaced = index.spaced(item.folder, item.form.is_tagged)
        return Template.of(Tokens(self.entries.shards(self._spelling, part), spaced))

    def _parts(self, blocks: index.Blocks, part: int) -> Iterator[tuple[list[int], Tokens]]:
        shards = self.entries.shards(self._spelling, part)
        return ((block["hash"].tolist(), Tokens(shards, block)) for block in map(index.distinct, blocks()))

    def held_out(self) -> tuple[dict[int, Text], Template]:
        if not self.held:
            return {}, Template()
        part = len(self.entries.items) - 1
        parts = self._parts(self.division.held, part)
        texts = {value: tokens.text(at) for hashes, tokens in parts for at, value in enumerate(hashes)}
        return dict(sorted(texts.items())), self._template(part) if part else self.template

    def search(self, finder: Finder) -> None:
        search = Search(finder, self.template)
        for hashes, tokens in self._parts(self.entries.blocks(), 0):
            for query, at, level in search.matches(tokens):
                self.found[query][hashes[at]] = level

    def copies_of(self, query: int, is_own: bool = False) -> set[int]:
        """Another reply to a held-out prompt is a leak too, unless it is in the source that was divided."""
        found = self.found.get(query, {})
        is_task = sum(level <= Level.TASK for level in found.values()) > _MOST_ALIKE
        spared = {Level.INSIDE, Level.TASK} if is_task else set()
        spared |= {Level.TASK, Level.PROMPT} if is_own else set()
        return {value for value, level in found.items() if level not in spared}

    def has_most_of(self, other: "_Source") -> bool:
        there = sum(bool(self.copies_of(query)) for query in other.queries.values())
        return there >= _TWINS * len(other.queries) > 0

    def affordable(self) -> list[int]:
        """As much of its holdout as leaves enough to train on, once its near-copies are gone."""
        most = max(2 * self.held.total(), index.count(self.entries.blocks()) // 10)
        kept, copies, size = list[int](), set[int](), 0
        for value, query in self.queries.items():
            copies |= self.copies_of(query, True) - self.held.keys()
            if (size := size + self.held[value]) + len(copies) > most and kept:
                break
            kept.append(value)
        return kept


def _clean(sources: list[_Source]) -> list[Cleaning]:
    held_out = [source.held_out() for source in sources]
    results = [Cleaning() for _ in sources]
    if not any(texts for texts, _ in held_out):
        return results
    finder = Finder([(list(texts.values()), template) for texts, template in held_out])
    for source, (texts, _), numbers in zip(sources, held_out, finder.numbers, strict=True):
        source.queries = dict(zip(texts, numbers, strict=True))
        if not source.division.evaluates_all:
            source.search(finder)
    drawn: list[_Source] = []
    for source, result in zip(sources, results, strict=True):
        held = set(source.held)
        alike = (
            x for x in drawn if x.keys.holdout == source.keys.holdout and x.found.keys() & source.found.keys()
        )
        twin = next((x for x in alike if source.has_most_of(x) and x.has_most_of(source)), None)
        if source.is_drawn and twin:
            # The same records under ten templates would otherwise lose ten holdouts each.
            held = {value for query in twin.queries.values() for value in source.copies_of(query)}
            held, source.queries = set(source.held) if source.held == twin.held else held, {}
        elif source.is_drawn:
            drawn.append(source)
            if source.keys.holdout is None:
                source.queries = {value: source.queries[value] for value in source.affordable()}
                held = set(source.queries)
        result.held = None if held == source.held.keys() else sorted(held)
    owners = defaultdict(list)
    for source in sources:
        for query in source.queries.values():
            owners[query].append(source)
    for source, result in zip(sources, results, strict=True):
        gone = set(source.held if result.held is None else result.held)
        for query in source.found if source.keys.weight != 0 else ():
            for owner in owners[query]:
                if copies := source.copies_of(query, owner is source and source.is_drawn) - gone:
                    result.copies.setdefault(owner.name, []).extend(sorted(copies))
                    gone |= copies
    return results
