"""A source in the token cache, and the examples of it that a run uses."""

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np

from mixtune.config.objective import Format
from mixtune.data import notes
from mixtune.data.builder.build import Input
from mixtune.data.copies.texts import Shards, Spelling
from mixtune.data.store import index, integrity
from mixtune.data.store.rows import RECORD, map_array, ranges


@dataclasses.dataclass
class Entries:
    """With its evaluation data, if it has its own."""

    items: list[Input]
    stored: list[dict[str, Any]]  # Their manifests.
    cached: bool
    labels: Counter[str]
    excluded: np.ndarray  # Records.

    @property
    def digests(self) -> list[str]:
        return [integrity.tokens_digest(part) for part in self.stored]

    @property
    def selection(self) -> dict[str, Any]:
        """For cache keys: the limits within which a random sample is drawn, and what is excluded."""
        source = self.items[0].source
        selection: dict[str, Any] = {
            "sample": [source.max_examples, source.max_tokens][: 2 * source.samples()]
        }
        return selection | ({"exclude": notes.key_of(self._starts.tolist())} if len(self._starts) else {})

    def shards(self, spelling: Spelling, part: int) -> Shards:
        item = self.items[part]
        return Shards.open(item.folder, self.stored[part], spelling, item.form.format is Format.CLASSES)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """Of the excluded examples. Their hashes would not do, as a record shares its hash with its copy."""
        if not len(self.excluded):
            return self.excluded
        main = self.items[0]
        records = map_array(main.folder / "records.bin", RECORD)
        firsts, ends = (np.searchsorted(records, self.excluded, side) for side in ("left", "right"))
        return index.examples(main.folder, main.form.is_tagged)["start"][ranges(firsts, ends - firsts)]

    def sampled(self) -> index.Blocks:
        return index.read_blocks(
            self.items[0].folder, self.items[0].form.is_tagged, *self.selection["sample"]
        )

    def blocks(self, part: int = 0) -> index.Blocks:
        if part:
            return index.read_blocks(self.items[part].folder, self.items[part].form.is_tagged)
        return index.without(self.sampled(), "start", self._starts)
