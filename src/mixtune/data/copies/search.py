"""Find the copies of some examples, the queries, among very many others.

A query has four probes, each a few hashes. An example that has enough of a probe's hashes is judged. The
text is hashed once and never sorted, so the time is linear and the memory is that of the queries."""

import functools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mixtune.data.copies.judge import Judge, Level
from mixtune.data.copies.letters import Keys, Letters, grams, span_hashes
from mixtune.data.copies.template import BINS, EMPTY, Template
from mixtune.data.copies.texts import Strings, Text, Texts
from mixtune.data.store.rows import ranges

_PROBES = 4  # The whole prompt, the whole example, the prompt's sketch, and part of the reply's.
_PROBE_OF = np.array([0, 0, 1, *[2] * BINS, *[3] * (BINS // 4)])  # By a query's hash.
_MOST_PROBES = 16  # For one hash. If more have it, it tells little.
_PATIENCE = 4  # Examples that were no match, after which a probe asks for more of its hashes.


class Match(NamedTuple):
    query: int  # In `Finder.texts`.
    at: int
    level: Level


def exact_hashes(letters: Letters, hashed: np.ndarray, template: Template) -> np.ndarray:
    """Of each prompt, of its own part, and of that with the reply."""
    data, (starts, splits, ends) = letters.data, letters.bounds.T
    whole = span_hashes(data, hashed, starts, splits)
    has_ends = template.prefix or template.suffix
    own = span_hashes(data, hashed, *template.own_spans(letters)) if has_ends else whole
    return np.column_stack([whole, own, own * np.uint64(3) + span_hashes(data, hashed, splits, ends)])


def _probes(template: Template, _: np.ndarray, letters: Letters) -> np.ndarray:
    hashed = grams(letters.data)
    prompts, replies = template.sketches(letters, hashed)
    exact = exact_hashes(letters, hashed, template)
    exact[exact[:, 0] == exact[:, 1], 0] = EMPTY
    return np.hstack([exact, prompts, replies[:, ::4]])


class Finder:
    def __init__(self, sets: Sequence[tuple[Sequence[Text], Template]]) -> None:
        """`numbers[s][i]` is where `texts` has the text `i` of the set `s`. It has equal ones once."""
        known: dict[Text, int] = {}
        self.templates: list[Template] = []
        self.numbers, blocks = [], [np.empty((0, len(_PROBE_OF)), np.uint64)]
        for texts, template in sets:
            new = [text for text in dict.fromkeys(texts) if text not in known]
            known |= {text: at for at, text in enumerate(new, len(known))}
            self.numbers.append([known[text] for text in texts])
            self.templates += [template] * len(new)
            blocks += Strings.of(new).by_block(functools.partial(_probes, template))
        self.texts, table = list(known), np.concatenate(blocks)
        queries, columns = np.nonzero(table != EMPTY)
        order = np.argsort(hashes := table[queries, columns], kind="stable")
        hashes, probes = hashes[order], (queries * _PROBES + _PROBE_OF[columns])[order]
        # A whole text's hash is all that finds one that has only common grams, so it is always kept.
        kept = (np.arange(len(hashes)) - np.searchsorted(hashes, hashes) < _MOST_PROBES) | (
            probes % _PROBES == 1
        )
        kept |= (probes % _PROBES == 0) & ~np.array([bool(x.reply) for x in self.texts], bool)[
            probes // _PROBES
        ]
        self._keys, self._probes = Keys(hashes[kept]), probes[kept]
        self._firsts = np.append(np.searchsorted(hashes[kept], self._keys.sorted), kept.sum())
        self.sizes = np.bincount(self._probes, minlength=len(self.texts) * _PROBES)
        is_exact = np.arange(len(self.sizes)) % _PROBES < 2
        self.sizes[is_exact] = 1
        # A long text's copy has 40% of its hashes or more. In a short one, a single typo spoils most.
        self.needed = np.where(is_exact, 1, np.maximum(2, self.sizes**2 // (5 * BINS // 2)))
        self.needed[3::_PROBES] = 4

    def hits(
        self, template: Template, needed: np.ndarray, chosen: np.ndarray, letters: Letters
    ) -> np.ndarray:
        """Rows of a probe, an example that has enough of its hashes, and how many it has."""
        hashed, (starts, _, ends) = grams(letters.data), letters.bounds.T
        where, keys = self._keys.find(hashed)
        owners = np.searchsorted(starts, where, "right") - 1
        inside = where < ends[owners]
        short, of_short = template.short_grams(letters)
        others = np.concatenate([short, exact_hashes(letters, hashed, template).ravel()])
        where, more = self._keys.find(others)
        of_others = np.concatenate([of_short, np.arange(len(starts)).repeat(3)])[where]
        owners, keys = np.concatenate([owners[inside], of_others]), np.concatenate([keys[inside], more])
        keys, owners = np.divmod(np.unique(keys * len(starts) + owners, return_counts=True)[0], len(starts))
        counts = self._firsts[keys + 1] - self._firsts[keys]
        probes = self._probes[ranges(self._firsts[keys], counts)]
        pairs, hits = np.unique(probes * len(starts) + owners.repeat(counts), return_counts=True)
        probes, owners = np.divmod(pairs, len(starts))
        return np.column_stack([probes, chosen[owners], hits])[hits >= needed[probes]]


class Search:
    """Through one source, which may come in several parts."""

    def __init__(self, finder: Finder, template: Template, settled: Container[int] = ()) -> None:
        """`settled` has the queries that need no more matches, and may grow."""
        self._finder, self._template, self._settled = finder, template, settled
        self._needed, self._misses = finder.needed.copy(), [0.0] * len(finder.needed)
        self._judge = functools.cache(lambda own: Judge(own, template))

    def matches(self, texts: Texts) -> Iterator[Match]:
        finder, needed = self._finder, self._needed
        blocks = texts.by_block(functools.partial(finder.hits, self._template, needed))
        rows = np.concatenate([np.empty((0, 3), np.int64), *blocks])
        rows = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]
        query, judged = -1, set[int]()
        for same in np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1) if len(rows) else ():
            probe = int(same[0, 0])
            if probe // _PROBES != query:
                query, judged = probe // _PROBES, set()
            for _, at, hits in same:
                if hits < needed[probe] or query in self._settled:
                    break
                if at in judged:
                    continue
                judged.add(at)
                if level := self._judge(finder.templates[query])(finder.texts[query], texts.text(at)):
                    yield Match(query, int(at), level)
                # Some sums have the same letters, as 1-23 and 12-3 do.
                is_chance = not level and probe % _PROBES < 2
                self._misses[probe] += 1 / 16 if is_chance else level < Level.PROMPT
                if self._misses[probe] >= _PATIENCE:
                    self._misses[probe] = 0
                    needed[probe] += max(1, finder.sizes[probe] // 6)
