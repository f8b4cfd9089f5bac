"""Records that come from the Hugging Face hub or from the user's own function."""

import copy
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from mixtune.config.sources import Records
from mixtune.data.chunks import CHUNK_RECORDS, BadRecord, Chunk, gather
from mixtune.data.locations import arrow_chunks
from mixtune.errors import UserError, suggest
from mixtune.imports import load_target

# The cache of `datasets` does not notice that a local folder's files have changed.
_AFRESH = {"download_mode": "force_redownload", "verification_mode": "no_checks"}


def describe(error: BaseException) -> str:
    """An exception from the user's code, with the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    at = f" (at {frames[-1].filename} line {frames[-1].lineno})" if len(frames) > 1 else ""
    return f"{type(error).__name__}: {error}{at}"


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """Report what code outside mixtune raises as a fault of the key or source that named it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{culprit} failed with {describe(error)}") from None


def open_stream(records: Records, where: str) -> Any:
    """The Dataset, IterableDataset or iterable that `hub` or `_target_` names."""
    if records.hub:
        import datasets

        with blame(f"{where}.hub: loading '{records.hub}'"):
            return datasets.load_dataset(
                records.hub,
                records.config,
                split=records.split,
                revision=records.revision,
                streaming=records.streaming,
                **(_AFRESH if os.path.isdir(records.hub) else {}),
            )
    function = load_target(str(records._target_), f"{where}._target_")
    with blame(f"{where}._target_: {records._target_}"):
        stream = function(**copy.deepcopy(records.args))
    if isinstance(stream, Mapping):
        if records.split not in stream:
            hint = suggest(records.split, map(str, stream))
            raise UserError(f"{where}: {records._target_} returned no split '{records.split}'. {hint}")
        stream = stream[records.split]
    if isinstance(stream, str | bytes) or not (
        isinstance(stream, Iterable) or hasattr(stream, "__getitem__")
    ):
        raise UserError(
            f"{where}._target_: {records._target_} returned {type(stream).__name__}, "
            "not an iterable of dicts."
        )
    return stream


def plain(value: Any) -> Any:
    """A copy made of built-in types, which can go to a worker and which its maker can no longer change."""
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


def stream_chunks(stream: Any, records: Records, where: str) -> Iterator[Chunk]:
    label = f"{records.location} record"
    is_dataset = type(stream).__module__ == "datasets.arrow_dataset"
    if is_dataset and stream.format["type"] != "custom":
        return arrow_chunks(stream.with_format("arrow").iter(CHUNK_RECORDS), label)
    # A slow stream should not be read far beyond a small `max_examples`.
    most = min(CHUNK_RECORDS, records.max_examples or CHUNK_RECORDS)
    return gather("fields", label, _numbered(stream, records, where), most)
