"""Score each output against its record."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mixtune.config.scoring import Scoring
from mixtune.scoring.labels import Label
from mixtune.scoring.reader import Reader, Verdict


class Output(NamedTuple):
    text: str | None  # None if the record ended in an error.
    cut_off: bool = False


class Record(NamedTuple):
    id: Any
    label: Any = None
    prompt: str = ""  # What the user last said.
    fields: Mapping[str, Any] = {}  # All of it, as its file has it.


class Score(NamedTuple):
    """`label` and `verdict` are None for a record without a label."""

    label: Label | None
    verdict: Verdict | None
    scores: dict[str, float]  # Those whose mean over the records is a metric.


class Metric:
    """What a folder of `scorers/` computes. By default, nothing."""

    needs_fields = False  # Whether it reads `Record.fields`.
    # Its scores that are averaged over the records that have them. Any other missing score counts as 0.
    optional: tuple[str, ...] = ()

    def score(self, output: Output, record: Record, label: Label | None) -> dict[str, float]:
        return {}

    def add(self, output: Output, label: Label) -> None:
        """Count an output towards `totals`."""

    def of_one(self, output: Output, label: Label) -> dict[str, float]:
        """For a reward: `totals` of this output alone, between 0 and 1."""
        return {}

    def totals(self) -> dict[str, float]:
        """The metrics of the set that are not means over its records."""
        return {}


class Scorer:
    def __init__(self, scoring: Scoring, reader: Reader) -> None:
        self.reader = reader
        self.metrics: list[Metric] = [
            importlib.import_module(f"{type(config).__module__}.metric").create(config, reader)
            for config in scoring.scorers()
        ]
        self.needs_fields = any(metric.needs_fields for metric in self.metrics)

    def __call__(self, outputs: Sequence[Output], records: Sequence[Record]) -> list[Score]:
        return [self._score(*pair) for pair in zip(outputs, records, strict=True)]

    def _score(self, output: Output, record: Record) -> Score:
        label, verdict = None, None
        scores: dict[str, float] = {}
        if record.label is not None:
            label, reply = self.reader.label(record.label), output.text or ""
            # What it would have gone on to say is unknown, so an output that was cut off has no answer.
            verdict = Verdict(None) if output.cut_off else self.reader(reply, label, record.prompt)
        for metric in self.metrics:
            scores |= metric.score(output, record, label)
        return Score(label, verdict, scores)
