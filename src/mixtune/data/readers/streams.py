"""Records that come from the Hugging Face hub or from the user's own function."""

import copy
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from mixtune.config.sources import Records
from mixtune.data.readers.chunks import CHUNK_RECORDS, BadRecord, Chunk, gather
from mixtune.data.readers.columnar import arrow_chunks
from mixtune.errors import UserError, missing_library, suggest
from mixtune.imports import load_target


def describe(error: BaseException) -> str:
    """An exception from the user's code, with the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    at = f" (at {frames[-1].filename} line {frames[-1].lineno})" if len(frames) > 1 else ""
    return f"{type(error).__name__}: {error}{at}"


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """Turn an exception from outside code into a UserError about the key or source that named the code."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if advice := missing_library(error):
            raise UserError(f"{culprit} failed: {advice}") from None
        raise UserError(f"{culprit} failed with {describe(error)}") from None


def open_stream(records: Records, where: str) -> Any:
    """The Dataset, IterableDataset or iterable that `hub` or `_target_` names."""
    if records.hub:
        from mixtune.data.readers import hub

        with blame(f"{where}.hub: loading '{records.hub}'"):
            return hub.load(records, where)
    function = load_target(str(records._target_), f"{where}._target_")
    with blame(f"{where}._target_: {records._target_}"):
        stream = function(**copy.deepcopy(records.args))
    if isinstance(stream, Mapping):
        split = records.split or "train"
        if split not in stream:
            hint = suggest(split, map(str, stream))
            raise UserError(f"{where}: {records._target_} returned no split '{split}'. {hint}")
        stream = stream[split]
    is_iterable = isinstance(stream, Iterable) or hasattr(stream, "__getitem__")
    if isinstance(stream, str | bytes) or not is_iterable:
        raise UserError(
            f"{where}._target_: {records._target_} returned {type(stream).__name__}, "
            "not an iterable of dicts."
        )
    return stream


def plain(value: Any) -> Any:
    """A deep copy in built-in types, which can be sent to a worker and which the producer cannot mutate."""
    if type(value) in (str, int, float, bool) or value is None:
        return value
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _numbered(stream: Any, records: Records, where: str) -> Iterator[tuple[int, Any, int]]:
    if isinstance(stream, Sized) and not isinstance(stream, Iterable):
        stream = map(stream.__getitem__, range(len(stream)))  # type: ignore[index]
    number = 0
    try:
        for number, item in enumerate(stream, 1):
            fields = {"text": item} if isinstance(item, str) else plain(item)
            if not isinstance(fields, dict):
                yield number, BadRecord(f"is {type(item).__name__}, not a dict of fields."), 0
            else:
                size = sum(len(part) for part in fields.values() if isinstance(part, str | list))
                yield number, fields, size
    except Exception as error:
        raise UserError(
            f"{where}: {records.location} failed after record {number} with {describe(error)}"
        ) from None


def _batches(stream: Any, size: int, records: Records, where: str) -> Iterator[Any]:
    with blame(f"{where}: reading {records.location}"):
        yield from stream.with_format("arrow").iter(size)


def _streams_tables(stream: Any) -> bool:
    """Whether this is an IterableDataset that reads Arrow tables. A generator's records may not fit one."""
    return bool(getattr(getattr(stream, "_ex_iterable", None), "iter_arrow", None))


def stream_chunks(stream: Any, records: Records, where: str) -> Iterator[Chunk]:
    label, module = f"{records.location} record", type(stream).__module__
    is_computed = module == "datasets.arrow_dataset" and stream.format["type"] == "custom"
    has_features = module.startswith("datasets.") and not is_computed and getattr(stream, "features", None)
    schema = stream.features.arrow_schema if has_features else None
    # A slow stream should not be read far beyond a small `max_examples`.
    size = min(CHUNK_RECORDS, records.max_examples or CHUNK_RECORDS)
    if module == "datasets.arrow_dataset" and not is_computed:
        yield from arrow_chunks(_batches(stream, CHUNK_RECORDS, records, where), label, schema)
    elif _streams_tables(stream) and (records.hub or (schema and "arrow.json" in str(schema.types))):
        # Decoded by `datasets`, a JSON 0.3 would come out as 0.30000000000000004.
        yield from arrow_chunks(_batches(stream, size, records, where), label, schema)
    else:
        for chunk in gather("fields", label, _numbered(stream, records, where), size):
            chunk.schema = schema
            yield chunk
