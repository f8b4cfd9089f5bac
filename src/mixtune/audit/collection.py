"""A source's examples as text, with their records' numbers. The text is on disk, so memory stays small."""

import dataclasses
import functools
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from mixtune.audit import sensitive
from mixtune.config.objective import Format
from mixtune.data.builder.build import Input
from mixtune.data.copies.template import Template
from mixtune.data.copies.texts import Strings, Text, bounds_of, joined
from mixtune.data.examples.plain import Exchange, Labelled
from mixtune.data.examples.preferences import Judged, Pair
from mixtune.data.examples.prompts import Asked
from mixtune.data.examples.reading import Reader, Remarks
from mixtune.data.examples.records import read_chunks
from mixtune.data.examples.shapes import Tokens
from mixtune.data.form import BAD, GOOD, MOST_CLASSES
from mixtune.data.readers.fields import as_text
from mixtune.data.readers.streams import open_stream
from mixtune.data.store.rows import map_array
from mixtune.errors import UserError

_SHORT_REPLY = 40  # Characters, up to which a reply may be a label.
_FEW_CLASSES = 100
_EMPTY = ("empty text", "empty reply", "empty prompt", "no reply")


class Item(NamedTuple):
    text: Text
    label: str | None = None
    about: str = ""  # What the label is of, besides the prompt.
    rejected: str | None = None  # A pair's other reply.


def _conversation(messages: Any) -> Text:
    if isinstance(messages, str):
        return Text(messages)
    last = len(messages) - 1
    while messages[last]["role"] != "assistant":
        last -= 1
    return Text(joined(messages[:last]), joined(messages[last : last + 1]))


def _item(example: Any) -> Item:
    match example:
        case list() | str():
            text = _conversation(example)
        case Exchange(prompt, reply):
            text = Text(prompt, reply)
        case Labelled(said, label):
            return Item(Text(said, label), label)
        case Asked(messages, _, label, _):
            return Item(Text(joined(messages), ""), None if label is None else as_text(label))
        case Judged(messages, is_good):
            return Item(text := _conversation(messages), GOOD if is_good else BAD, text.reply or "")
        case Pair(chosen, rejected):
            text, other = _conversation(chosen), _conversation(rejected)
            sides = [side.prompt if side.reply is None else side.reply for side in (text, other)]
            return Item(
                text, "first" if sides[0] < sides[1] else "second", "\0".join(sorted(sides)), sides[1]
            )
    return Item(text, text.reply if text.reply and len(text.reply) <= _SHORT_REPLY else None)


@dataclasses.dataclass(eq=False)
class Collection:
    name: str
    texts: Strings
    records: np.ndarray
    labels: np.ndarray  # Hashes of them without case and final stop, or 0.
    abouts: np.ndarray  # Hashes, or 0.
    lengths: np.ndarray  # In characters: of each prompt, reply and rejected reply.
    names: dict[int, str]  # Of the labels, unless they are very many.
    is_classified: bool = False  # Whether the objective says that its labels are classes.
    empty: list[int] = dataclasses.field(default_factory=list)  # Records.
    left_out: Counter[str] = dataclasses.field(default_factory=Counter)
    is_whole: bool = True

    def __len__(self) -> int:
        return len(self.records)

    @functools.cached_property
    def template(self) -> Template:
        return Template.of(self.texts, 4096)

    @functools.cached_property
    def classes(self) -> dict[str, int]:
        """Examples by class, the largest first, if its replies or labels are a few that recur."""
        values, counts = np.unique(self.labels[self.labels != 0], return_counts=True)
        are_few = 1 < len(values) <= min(_FEW_CLASSES, len(self) // 5) and counts.sum() >= 0.95 * len(self)
        if not (self.is_classified or are_few) or (self.lengths[:, 2] >= 0).any():
            return {}
        classes: dict[str, int] = {}
        for at in np.argsort(-counts, kind="stable"):
            name = self.name_of(int(values[at]))
            classes[f"{name} ({len(classes) + 1})" if name in classes else name] = int(counts[at])
        return classes

    def name_of(self, label: int) -> str:
        """As it may be shown."""
        return sensitive.masked(self.names.get(label, "another label"))

    def rejected(self, at: int) -> str:
        """It lies between its example's text and the next."""
        end = self.texts.bounds[at + 1, 0] if at + 1 < len(self) else len(self.texts.data)
        return str(self.texts.data[self.texts.bounds[at, 2] : end].data, "utf-8")

    @staticmethod
    def of(name: str, items: Iterable[tuple[int, Item]]) -> "Collection":
        """From each example's record and item."""
        sizes, records, lengths, hashes, is_plain = array("q"), array("q"), array("i"), array("Q"), array("b")
        names: dict[int, str] = {}
        with tempfile.NamedTemporaryFile() as file:
            for record, ((prompt, reply), label, about, rejected) in items:
                sizes.extend(
                    [
                        file.write(part.encode(errors="replace"))
                        for part in (prompt, reply or "", rejected or "")
                    ]
                )
                records.append(record)
                lengths.extend((len(prompt), len(reply or ""), -1 if rejected is None else len(rejected)))
                hashes.extend((_hash(label and label.strip().rstrip(".").casefold()), _hash(about)))
                is_plain.append(reply is None)
                if label and len(names) <= MOST_CLASSES:
                    names.setdefault(hashes[-2], label)
            file.flush()
            texts = Strings(
                map_array(Path(file.name), np.uint8), bounds_of(np.array(sizes), 3), np.array(is_plain, bool)
            )
        labels, abouts = np.array(hashes).reshape(-1, 2).T
        return Collection(
            name, texts, np.array(records), labels, abouts, np.array(lengths).reshape(-1, 3), names
        )


def _hash(text: str | None) -> int:
    return xxh3_64_intdigest(text.encode(errors="replace")) if text else 0


class Reading:
    """Of a source, without the records that it excludes, and up to `most` examples."""

    def __init__(
        self, item: Input, kind: Format, excluded: Iterable[int], most: int | None, endless: int
    ) -> None:
        """A function that gives `endless` records is taken to give them for ever."""
        self._item, self._kind, self._excluded, self._most = item, kind, set(excluded), most
        self._endless, self._empty, self._left_out = endless, list[int](), Counter[str]()
        self._is_whole = True

    def collect(self, name: str) -> Collection:
        collection = Collection.of(name, self._items())
        is_classified = self._kind is Format.CLASSES and len(collection.names) <= MOST_CLASSES
        rest: dict[str, Any] = {"empty": self._empty, "left_out": self._left_out, "is_whole": self._is_whole}
        return dataclasses.replace(collection, is_classified=is_classified, **rest)

    def _items(self) -> Iterator[tuple[int, Item]]:
        item, source, count, size = self._item, self._item.source, 0, 0
        origin = item.files if source.path else open_stream(source, item.where)
        item.is_sized = not source._target_ or isinstance(origin, Sized)
        reader, (most_examples, most_tokens) = Reader(source, item.where, self._kind, False), item.limits
        with closing(read_chunks(origin, source, item.where)) as chunks:
            for chunk in chunks:
                positions, examples = reader.examples(chunk, remarks := Remarks())
                pending = sorted(
                    [*zip(positions, examples, strict=True), *_dropped(remarks)], key=lambda x: x[0]
                )
                for position, example in pending:
                    # Tokens average under eight characters, so this reads all that training does.
                    if count == most_examples or (most_tokens and size > 8 * most_tokens):
                        return
                    if count == self._most:
                        self._is_whole = False
                        return
                    if remarks.broken and remarks.broken[0][0] == position and source.on_error != "skip":
                        raise UserError(f"source '{item.name}': {remarks.broken[0][1]}")
                    count += not isinstance(example, _Reason)
                    if found := self._kept(chunk.start + position, example):
                        size += len(found.text.prompt) + len(found.text.reply or "")
                        yield chunk.start + position, found
                if not item.is_sized and not any(item.limits) and chunk.start > self._endless:
                    raise UserError(
                        f"source '{item.name}' may be endless. Set {item.where}.max_examples, or raise "
                        "tokenization.stream_limit."
                    )

    def _kept(self, record: int, example: Any) -> Item | None:
        if record in self._excluded:
            self._left_out["excluded"] += 1
        elif isinstance(example, _Reason) and example in _EMPTY:
            self._empty += [record] * (self._empty[-1:] != [record])
        elif isinstance(example, (_Reason, Tokens)):
            self._left_out[str(example) if isinstance(example, _Reason) else "already tokenized"] += 1
        else:
            return _item(example)
        return None


class _Reason(str):
    """Why a record gave no example."""


def _dropped(remarks: Remarks) -> list[tuple[int, _Reason]]:
    return [(position, _Reason(reason)) for position, reason in remarks.dropped]
