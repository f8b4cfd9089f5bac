"""Score each output against its record."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mixtune.config.scoring import Scoring
from mixtune.scoring import text
from mixtune.scoring.labels import Kind, Label
from mixtune.scoring.own import OwnFunction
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


class Scorer:
    def __init__(self, scoring: Scoring, reader: Reader) -> None:
        self.reader = reader
        self._rouge = text.Rouge() if "rouge" in scoring.text else None
        self._own = OwnFunction(scoring._target_, scoring.args) if scoring._target_ else None
        self.needs_fields = bool(self._own and self._own.takes_record)

    def __call__(self, outputs: Sequence[Output], records: Sequence[Record]) -> list[Score]:
        return [self._score(*pair) for pair in zip(outputs, records, strict=True)]

    def _score(self, output: Output, record: Record) -> Score:
        label, verdict, scores = None, None, {}
        if record.label is not None:
            label, reply = self.reader.label(record.label), output.text or ""
            # What it would have gone on to say is unknown, so an output that was cut off has no answer.
            verdict = Verdict(None) if output.cut_off else self.reader(reply, label, record.prompt)
            if self.reader.kind is Kind.TEXT:
                scores["word_f1"] = text.word_f1(reply, label.text)
            if self._rouge:
                scores |= self._rouge(reply, label.text)
        if self._own and output.text is not None:
            scores |= self._own(output.text, record.label, record.fields, record.id)
        return Score(label, verdict, scores)
