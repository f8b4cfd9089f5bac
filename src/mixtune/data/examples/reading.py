"""From a chunk of records to its examples, with what became of the records that gave none."""

from dataclasses import dataclass, field
from typing import Any

from mixtune.config.objective import Format
from mixtune.config.sources import Source
from mixtune.data.examples import predictions
from mixtune.data.examples.plain import ExchangeShaper, LabelShaper, TextShaper
from mixtune.data.examples.preferences import PreferenceShaper
from mixtune.data.examples.prompts import PromptShaper
from mixtune.data.examples.records import Refiner, items_of
from mixtune.data.examples.shapes import Shaper
from mixtune.data.readers.chunks import BadRecord, Chunk, Dropped
from mixtune.data.readers.fields import Fields

_SHAPERS = {
    Format.CHATS: Shaper,
    Format.TEXTS: TextShaper,
    Format.EXCHANGES: ExchangeShaper,
    Format.CLASSES: LabelShaper,
    Format.PROMPTS: PromptShaper,
}


@dataclass(kw_only=True)
class Remarks:
    """Each names a record by its position in the chunk."""

    dropped: list[tuple[int, str]] = field(default_factory=list)
    broken: list[tuple[int, str]] = field(default_factory=list)  # The first broken record's message.
    noted: list[tuple[int, str]] = field(default_factory=list)  # What the plan should say of a record.

    def add_broken(self, error: BadRecord, position: int, chunk: Chunk) -> None:
        self.dropped.append((position, error.reason))
        if not self.broken or position < self.broken[0][0]:
            self.broken = [(position, f"{chunk.place(position)} {error}")]


class Reader:
    def __init__(self, source: Source, where: str, kind: Format, notes_unread: bool = True) -> None:
        self._source, self._kind, self._refiner = source, kind, Refiner(source, where)
        is_ranked = kind.has_preferences
        self._shaper = PreferenceShaper(source, where, kind) if is_ranked else _SHAPERS[kind](source, where)
        self._shaper.notes_unread = notes_unread

    def examples(self, chunk: Chunk, remarks: Remarks) -> tuple[Any, list[Any]]:
        """Their records' positions, and the examples."""
        items, kind = items_of(chunk), chunk.kind
        as_they_are = kind == "text" and self._refiner.changes_nothing and not self._shaper.has_templates
        as_they_are &= self._kind in (Format.CHATS, Format.TEXTS)  # The others need fields.
        if as_they_are and set(map(type, items)) == {str} and all(map(str.strip, items)):
            return range(len(items)), items
        positions, examples = [], []
        parse, refine, shaper = self._refiner.parsed, self._refiner.refined, self._shaper
        has_replies = self._kind is not Format.PROMPTS

        def add(fields: Fields | Dropped, position: int) -> None:
            try:
                if isinstance(fields, Dropped):
                    raise fields
                examples.append(shaper.example(refine(kind, fields, chunk.start + position)))
                positions.append(position)
                if shaper.notes:
                    remarks.noted += [(position, note) for note in shaper.notes]
            except Dropped as dropped:
                remarks.dropped.append((position, str(dropped)))

        for position, item in enumerate(items):
            try:
                if "output" in (fields := parse(kind, item)) and has_replies:
                    for sample in predictions.samples(fields, shaper.has_templates):
                        add(sample, position)
                else:
                    add(fields, position)
            except Dropped as dropped:
                remarks.dropped.append((position, str(dropped)))
            except BadRecord as error:
                remarks.add_broken(error, position, chunk)
                if self._source.on_error != "skip":
                    break
        return positions, examples
