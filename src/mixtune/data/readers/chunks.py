"""What every reader yields: runs of records, left unparsed where a worker can parse them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mixtune.errors import UserError

MAX_RECORD = 32 * 2**20  # Characters.
MAX_DEPTH = 100
CHUNK_SIZE = 2**19  # Characters; one chunk becomes one shard.
CHUNK_RECORDS = 1024  # For records whose size is not known.
TOO_LONG = (
    f"is longer than the limit of {MAX_RECORD:,} characters for one record. Cut it into smaller records."
)


class BadRecord(UserError):
    """An error in one record, which `on_error=skip` skips. The message follows the record's location."""

    def __init__(self, message: str, reason: str = "broken record") -> None:
        super().__init__(message)
        self.reason = reason


class Dropped(Exception):
    """A valid record that gives nothing to train on. The argument is the reason it is counted under."""


@dataclass
class Chunk:
    kind: str  # The items are "text", unparsed "json", "fields" (dicts) or one "arrow" table.
    label: str  # With a number, an item's place: "a.jsonl line".
    numbers: Any  # A sequence with one number per item.
    items: Any  # A BadRecord stands for a record that could not be read.
    size: int = 0  # The bytes of input it stands for, for the progress bar.
    start: int = 0  # The first item's position in the source.
    schema: Any = None  # Arrow's, of records that were stored as columns.
    stamp: str = ""  # Stands for its records in the journal of an unfinished cache entry.

    def place(self, position: int) -> str:
        return f"{self.label} {self.numbers[position]}"


def gather(
    kind: str, label: str, records: Iterable[tuple[int, Any, int]], most: int = 16 * CHUNK_RECORDS
) -> Iterator[Chunk]:
    """Chunks of at most `most` records, from each record's (number, item, size)."""
    chunk, total = Chunk(kind, label, [], []), 0
    try:
        for number, item, size in records:
            chunk.numbers.append(number)
            chunk.items.append(item if size <= MAX_RECORD else BadRecord(TOO_LONG, "over the size limit"))
            total += size
            if total >= CHUNK_SIZE or len(chunk.items) >= most:
                yield chunk
                chunk, total = Chunk(kind, label, [], []), 0
    except UserError:
        # The records before the error may hold an earlier error, or all that `max_examples` asks for.
        if chunk.items:
            yield chunk
        raise
    if chunk.items:
        yield chunk
