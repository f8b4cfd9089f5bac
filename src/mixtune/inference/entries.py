"""`inference.data` as ids, prompts and labels, through the readers and templates that training uses."""

import enum
import json
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from mixtune.config.inference import Inference
from mixtune.config.sources import InferenceData
from mixtune.data.examples.records import Record, read_records
from mixtune.data.examples.shapes import Shaper, is_empty
from mixtune.data.readers.fields import as_text
from mixtune.errors import UserError
from mixtune.inference.ledger import Counts, Entry, Ledger
from mixtune.scoring.reader import Reader
from mixtune.scoring.scorer import Scorer

_WHERE = "inference.data"


class Part(enum.Enum):
    """Where scores choose the best step, half of the records do that, and the others are reported."""

    ALL = enum.auto()
    CHOOSING = enum.auto()
    REPORTED = enum.auto()

    def holds(self, place: int) -> bool:
        """Each pair of neighbours is split at random, so neither sorted nor alternating labels skew it."""
        chooses = place % 2 == xxhash.xxh3_64_intdigest(str(place // 2).encode()) % 2
        return self is Part.ALL or chooses == (self is Part.CHOOSING)


def fill(ledger: Ledger, inference: Inference, before_training: bool) -> str:
    """Read `inference.data` into an empty ledger, and return a digest of it."""
    digest = xxhash.xxh3_128()

    def digested(entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            digest.update(json.dumps([entry.id, entry.prompt, entry.label]).encode())
            yield entry

    ledger.fill(digested(read_entries(inference.data)), inference.samples)
    counts = Counts(*(count // inference.samples for count in ledger.counts()))
    if not counts.records:
        raise UserError(f"inference.data: {inference.data.location} has no records.")
    # After training, a bad record costs no other. Before it, there is still time to fix the data.
    if not counts.pending or (before_training and counts.errors > inference.max_errors):
        first = next(line["error"] for line in ledger.lines() if not line.get("owed"))
        rest = f"\nTo go on without {counts.errors} such record(s), set inference.max_errors={counts.errors}."
        raise UserError(first + (rest if counts.pending else ""))
    # This refuses labels that no answer could match, and a score whose library is missing.
    scorer(ledger, inference)
    return digest.hexdigest()


def scorer(ledger: Ledger, inference: Inference) -> Scorer:
    scoring, data = inference.scoring, inference.data
    counts = ((label, count // inference.samples) for label, count in ledger.label_counts())
    stated_by = "inference.scoring.classes" if scoring.classes else "inference.choices"
    mapped = data.values.get(data.label or "", {}).values()
    reader = Reader(scoring, counts, scoring.classes or inference.choices or (), stated_by, mapped)
    return Scorer(scoring, reader)


def read_through(inference: Inference, before_training: bool) -> str:
    """`fill` for its checks and its digest alone."""
    with Ledger("") as scratch:  # SQLite keeps a nameless database in a temporary file.
        return fill(scratch, inference, before_training)


def read_entries(data: InferenceData) -> Iterator[Entry]:
    shaper = Shaper(data, _WHERE)
    for record in read_records(data, _WHERE):
        id_, label = _id(record, data), None
        try:
            label = _label(record.get(data.label, f"{_WHERE}.label")) if data.label else None
            prompt, _ = shaper.prompt(record)
        except UserError as error:
            yield Entry(id_, record.place, None, label, str(error))
        else:
            empty = f"{_WHERE}: {record.place} has an empty prompt." if is_empty(prompt) else None
            yield Entry(id_, record.place, prompt, label, empty)


def fields(data: InferenceData) -> Iterator[tuple[str | int, dict[str, Any]]]:
    """Each record's id and fields."""
    return ((_id(record, data), record.fields) for record in read_records(data, _WHERE))


def _id(record: Record, data: InferenceData) -> str | int:
    if data.id is None:
        return record.index
    value = record.get(data.id, f"{_WHERE}.id")
    if not as_text(value):
        raise UserError(f"{record.place} has no id in '{data.id}'. Fill it in, or unset {_WHERE}.id.")
    return value if type(value) is int else as_text(value)


def _label(value: Any) -> Any:
    """As JSON can hold it. An empty one is no label."""
    if not as_text(value).strip():
        return None
    if type(value) in (str, int):
        return value
    return json.loads(json.dumps(value, default=str), parse_constant=str)
