"""A source's records: read in chunks, then parsed, transformed, filtered and mapped one by one."""

import copy
import heapq
import inspect
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from mixtune import console
from mixtune.config.sources import InferenceData, Records
from mixtune.data.readers.chunks import MAX_DEPTH, MAX_RECORD, TOO_LONG, BadRecord, Chunk, Dropped
from mixtune.data.readers.columnar import class_labels, restore
from mixtune.data.readers.fields import SHAPES, Fields, Struct, lookup, matcher, named_fields, replacer
from mixtune.data.readers.formats import file_chunks
from mixtune.data.readers.locations import File, find_files
from mixtune.data.readers.streams import blame, describe, open_stream, plain, stream_chunks
from mixtune.data.readers.text_files import TOO_DEEP, parse_json
from mixtune.errors import UserError
from mixtune.imports import load_target

_CONTAINERS = frozenset((dict, Struct, list))


@dataclass
class Record:
    fields: Fields
    place: str  # Such as "a.jsonl line 8".
    index: int  # Its position in the source, from 0, before any filter.

    def get(self, name: str, key: str) -> Any:
        """A field, which may be nested. `key` is the config key that names it."""
        try:
            return lookup(self.fields, name, key)
        except BadRecord as error:
            raise UserError(f"{self.place} {error}") from None


def read_chunks(origin: Any, records: Records, where: str) -> Generator[Chunk, None, None]:
    """The chunks of `origin`: the files of `records.path`, or else the opened stream."""
    if records.path:
        files: list[File] = origin
        chunks: Iterable[Chunk] = chain.from_iterable(file_chunks(file, records, where) for file in files)
    else:
        chunks = stream_chunks(origin, records, where)
    start = 0
    for chunk in chunks:
        if not start and chunk.schema is not None:
            _mention_labels(chunk.schema, records, where)
        chunk.start = start
        start += len(chunk.numbers)
        yield chunk


def _shown_fields(records: Records) -> set[str]:
    """The fields whose values end up in an example, or are compared with an output."""
    names = {name for parts in records.templates("").values() for name in parts[1::2]}
    return names | {getattr(records, "label", None) or ""}


def _mention_labels(schema: Any, records: Records, where: str) -> None:
    shown = _shown_fields(records)
    for path, names in class_labels(schema).items():
        label = ".".join(path)
        if label not in records.values and (label in shown or records.transform):
            more = ", ..." if len(names) > 3 else ""
            console.notice(
                f"{where}: '{label}' holds class numbers, where -1 means unlabelled. Their names "
                f"({', '.join(names[:3])}{more}) are in '{label}.name'."
            )


def items_of(chunk: Chunk) -> list[Any]:
    rows = chunk.items.to_pylist() if chunk.kind == "arrow" else chunk.items
    if chunk.kind == "arrow" and chunk.items.nbytes > MAX_RECORD:
        for position in range(len(rows)):
            if chunk.items.slice(position, 1).nbytes > MAX_RECORD:
                rows[position] = BadRecord(TOO_LONG, "over the size limit")
    if chunk.schema is not None:
        restore(rows, chunk.schema, parsed=chunk.kind != "arrow")
    return rows


def _check_depth(fields: Fields) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(item if type(item) is list else item.values() for item in level)
        if not (level := [item for item in inside if type(item) in _CONTAINERS]):
            return
    raise BadRecord(TOO_DEEP, "over the nesting limit")


def _load_transform(records: Records, where: str) -> Callable[[Fields, int], Any]:
    target = load_target(str(records.transform), f"{where}.transform")
    arguments = copy.deepcopy(records.transform_args)
    with blame(f"{where}.transform: {records.transform}"):
        # A class is built once per worker, so it can load a side table.
        function: Any = target(**arguments) if inspect.isclass(target) else partial(target, **arguments)
        signature = inspect.signature(function)
    indexed = "index" in signature.parameters and "index" not in arguments
    try:
        signature.bind({}, **({"index": 0} if indexed else {}))
    except TypeError as error:
        raise UserError(
            f"{where}.transform: {records.transform} cannot be called with a record: {error}. "
            f"Check {where}.transform_args."
        ) from None
    return lambda fields, index: function(fields, index=index) if indexed else function(fields)


class Refiner:
    """Turns a chunk's item into its fields: parse, `transform`, `filter`, `values`."""

    def __init__(self, records: Records, where: str) -> None:
        self._where = where
        self._transform = _load_transform(records, where) if records.transform else None
        self._keep = matcher(records.filter, f"{where}.filter") if records.filter else None
        self._replacers = [
            replacer(name, table, f"{where}.values.{name}") for name, table in records.values.items()
        ]
        self.changes_nothing = not (self._transform or self._keep or self._replacers)
        # A label of -1 means unlabelled, unless `values` maps it.
        labels = {name.removesuffix(".name") for name in _shown_fields(records)}
        self._labels = [name for name in labels if name and "-1" not in records.values.get(name, ())]
        self._is_inference = isinstance(records, InferenceData)
        self._named_roots = {re.split(r"[.\[]", name)[0] for name in named_fields(records)}

    def fields(self, kind: str, item: Any, index: int) -> Fields:
        return self.refined(kind, self.parsed(kind, item), index)

    @staticmethod
    def parsed(kind: str, item: Any) -> Fields:
        if type(item) is BadRecord:
            raise item
        fields = parse_json(item) if kind == "json" else item
        if type(fields) is str:
            return {"text": fields}
        if type(fields) is not dict:
            raise BadRecord('is not a JSON object. Write each record as {"field": value, ...}.')
        return fields

    def refined(self, kind: str, fields: Fields, index: int) -> Fields:
        if is_nested := not _CONTAINERS.isdisjoint(map(type, fields.values())):
            _check_depth(fields)
        if self._transform:
            fields = self._transformed(self._transform, fields, index)
        if self._keep and not self._keep(fields):
            raise Dropped("filtered out")
        for label in self._labels:
            if fields.get(f"{label}.name", "") is None:
                self._leave_unlabelled(fields, label)
        for replace in self._replacers:
            replace(fields)
        if is_nested and kind != "json":
            self._drop_nulls(fields)
        return fields

    def _leave_unlabelled(self, fields: Fields, label: str) -> None:
        if lookup(fields, label, self._where) != -1:
            return
        if not self._is_inference:
            raise Dropped("unlabelled")
        fields[label] = None  # It is still predicted, but not scored.

    def _drop_nulls(self, fields: Fields) -> None:
        """A chat template would take a Struct's nulls for keys that are defined."""
        for name, value in fields.items():
            first = value[0] if type(value) is list and value else value
            if isinstance(first, dict) and name not in self._named_roots:
                fields[name] = plain(value)

    def _transformed(self, transform: Callable[[Fields, int], Any], fields: Fields, index: int) -> Fields:
        try:
            result = plain(transform(fields, index))
        except Exception as error:
            message = f"made {self._where}.transform fail with {describe(error)}"
            raise BadRecord(message, "transform failed") from None
        if result is None:
            raise Dropped("dropped by transform")
        if not isinstance(result, dict):
            message = f"made {self._where}.transform return {type(result).__name__}, not a dict or None."
            raise BadRecord(message, "transform failed")
        # A shape that the transform returns takes precedence over one that the record already had.
        shape = next((shape for shape in SHAPES if result.keys() >= set(shape)), None)
        return _Transformed(fields | result, shape)


class _Transformed(dict[str, Any]):
    def __init__(self, fields: Fields, shape: tuple[str, ...] | None) -> None:
        super().__init__(fields)
        self.shape = shape


def sample_keys(positions: np.ndarray) -> np.ndarray:
    """A fixed random number per position (SplitMix64); `shuffle` keeps the examples with the lowest."""
    keys = (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> np.uint64(31)


def _records(origin: Any, records: Records, where: str, left_out: Counter[str]) -> Iterator[Record]:
    refiner = Refiner(records, where)
    for chunk in read_chunks(origin, records, where):
        for position, item in enumerate(items_of(chunk)):
            index = chunk.start + position
            try:
                yield Record(refiner.fields(chunk.kind, item, index), chunk.place(position), index)
            except Dropped as dropped:
                left_out[str(dropped)] += 1
            except BadRecord as error:
                if records.on_error != "skip":
                    raise UserError(f"{where}: {chunk.place(position)} {error}") from None
                left_out[error.reason] += 1


def read_records(records: Records, where: str) -> Iterator[Record]:
    """The records in order, streamed. `where` is the dotted key of `records`."""
    left_out: Counter[str] = Counter()
    origin = find_files(records.path, records, where) if records.path else open_stream(records, where)
    stream = _records(origin, records, where, left_out)
    if records.max_examples and records.samples(is_sized=not records._target_ or isinstance(origin, Sized)):
        starts = range(0, 2**62, 4096)
        keys = chain.from_iterable(sample_keys(np.arange(at, at + 4096)).tolist() for at in starts)
        sample = heapq.nsmallest(records.max_examples, zip(keys, stream, strict=False))
        yield from sorted((record for _, record in sample), key=lambda record: record.index)
    else:
        yield from islice(stream, records.max_examples)
    if left_out:
        console.notice(f"{where}: records left out: {count_list(left_out)}.")


def count_list(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
