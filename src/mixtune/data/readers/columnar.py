"""Records of Parquet files, Arrow files and `datasets` objects, as their JSON would have given them."""

import datetime
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from mixtune.data.readers.chunks import CHUNK_RECORDS, CHUNK_SIZE, BadRecord, Chunk
from mixtune.data.readers.fields import Fields, Struct
from mixtune.data.readers.text_files import parse_json

Convert = Callable[[Any], Any]


def arrow_chunks(batches: Iterable[Any], label: str, schema: Any) -> Iterator[Chunk]:
    """Chunks of Arrow record batches or tables. `schema` carries the features that `datasets` noted."""
    first = 1
    for batch in batches:
        step = max(1, len(batch) * CHUNK_SIZE // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            # Taking rows copies them, where a slice would carry the whole batch to a worker.
            stop = min(start + step, len(batch))
            rows = batch if step >= len(batch) else batch.take(list(range(start, stop)))
            yield Chunk("arrow", label, range(first, first + len(rows)), rows, schema=schema or batch.schema)
            first += len(rows)


def columnar_chunks(file: IO[bytes], kind: str, magic: bytes, label: str) -> Iterator[Chunk]:
    import pyarrow.ipc
    import pyarrow.parquet

    file.seek(0)
    if kind == "parquet":
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = parquet.iter_batches(CHUNK_RECORDS, use_threads=False)
        return arrow_chunks(batches, label, parquet.schema_arrow)
    if magic.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        return arrow_chunks(map(reader.get_batch, range(reader.num_record_batches)), label, reader.schema)
    stream = pyarrow.ipc.open_stream(file)
    return arrow_chunks(stream, label, stream.schema)


def _features(schema: Any) -> dict[str, Any]:
    """The features that `datasets` stored in the schema. Reading them here spares workers its slow import."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _part(feature: Any, name: str | None = None) -> Any:
    """The feature of a struct's key or, without `name`, of a list's items."""
    if isinstance(feature, list):
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return None
    if not isinstance(feature.get("_type"), str):
        return feature.get(name)
    inner = feature.get("feature")
    # Before version 4, `datasets` stored a Sequence of mappings as a mapping of lists.
    return inner if name is None else [_part(inner, name)]


def _from_json(text: Any) -> Any:
    # `datasets` leaves out the quotes of a text that reads as a number, such as "007" or "1.50".
    if not isinstance(text, str) or re.fullmatch(r"-?\d+\.\d+0", text):
        return text
    try:
        return parse_json(text)
    except BadRecord:
        return text


class _Timestamp(datetime.datetime):
    """`datasets` loads the text 2024-01-31 as that day's midnight. This prints as the original text."""

    def __str__(self) -> str:
        return super().__str__().removesuffix(" 00:00:00")


def _timestamp(value: Any) -> Any:
    return _Timestamp.combine(value.date(), value.time()) if isinstance(value, datetime.datetime) else value


def _list(convert: Convert) -> Convert:
    return lambda items: [convert(item) for item in items] if isinstance(items, list) else items


def _struct(converters: dict[str, Convert], kept: set[str]) -> Convert:
    def convert(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        nulls = [name for name, item in value.items() if item is None and name not in kept]
        for name in converters.keys() & value.keys():
            value[name] = converters[name](value[name])
        return Struct(value, nulls) if nulls else value

    return convert


def _converter(kind: Any, feature: Any, parsed: bool, depth: int = 0) -> Convert | None:
    """What restores a value of the Arrow type `kind`; None if it is right as it is."""
    from pyarrow import types

    described = feature if isinstance(feature, dict) else {}
    if getattr(kind, "extension_name", None) == "arrow.json" or described.get("_type") == "Json":
        return None if parsed else _from_json
    if types.is_timestamp(kind) and depth > 2:  # As in a tool call's arguments, which must be fit for JSON.
        return lambda value: value and str(_timestamp(value))
    if described.get("dtype") == "timestamp[s]":
        return _timestamp
    if types.is_struct(kind):
        names = {field.name for field in kind}
        parts = {key.name: _converter(key.type, _part(feature, key.name), parsed, depth + 1) for key in kind}
        # A message whose content is null is an empty message, not a broken one.
        kept = {"content", "value"} if depth == 1 and names & {"role", "from"} else set()
        return _struct({name: part for name, part in parts.items() if part}, kept)
    if types.is_map(kind):
        convert = _converter(kind.item_type, None, parsed, depth + 1) or (lambda item: item)
        return lambda pairs: pairs if pairs is None else {key: convert(item) for key, item in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        inner = _converter(kind.value_type, _part(feature), parsed, depth + 1)
        return inner and _list(inner)
    return None


def class_labels(schema: Any) -> dict[tuple[str, ...], list[str]]:
    """The names of each ClassLabel, by the keys that lead to it."""
    labels: dict[tuple[str, ...], list[str]] = {}

    def visit(path: tuple[str, ...], feature: Any) -> None:
        if isinstance(feature, dict) and not isinstance(feature.get("_type"), str):
            for name, inner in feature.items():
                visit((*path, name), inner)
        elif isinstance(feature, dict) and feature["_type"] == "ClassLabel":
            labels[path] = feature.get("names") or []
        elif feature:
            visit(path, _part(feature))

    visit((), {name: feature for name, feature in _features(schema).items() if name in schema.names})
    return labels


def _named(value: Any, path: tuple[str, ...], names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, path, names) for item in value]
    if path and isinstance(value, dict):
        return _named(value.get(path[0]), path[1:], names)
    if isinstance(value, str):  # A stream that `datasets` has not encoded.
        return value
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else None


def restore(rows: list[Fields], schema: Any, parsed: bool) -> None:
    """Undo, in place, what storing `rows` as columns did. With `parsed`, JSON values are decoded already."""
    features, labels = _features(schema), class_labels(schema)
    converters = {field.name: _converter(field.type, features.get(field.name), parsed) for field in schema}
    rows = [row for row in rows if isinstance(row, dict)]
    for name, convert in converters.items():
        for row in rows if convert else ():
            if convert and name in row:
                row[name] = convert(row[name])
    for path, names in labels.items():
        for row in rows:
            row.setdefault(".".join((*path, "name")), _named(row, path, names))
