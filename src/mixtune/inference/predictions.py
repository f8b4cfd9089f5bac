"""The predictions file, and what it amounts to: counts, scores, and whether the job is done."""

import dataclasses
import itertools
import json
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.config.inference import Inference
from mixtune.config.training import UNSEEN
from mixtune.data.examples.shapes import last_said
from mixtune.errors import JobFailed, UserError
from mixtune.inference import entries
from mixtune.inference.ledger import NOT_RUN, Ledger
from mixtune.scoring import totals
from mixtune.scoring.scorer import Output, Record, Score
from mixtune.scoring.scorers.judge.metric import Ruling

Line = dict[str, Any]
SHARES = ("unreadable", "cut_off")  # Of outputs with no answer.
_REASONS_SHOWN = 3


@dataclasses.dataclass
class Outcome:
    scorer: str  # How the outputs were read.
    records: int = 0
    errors: int = 0
    pending: int = 0
    truncated: int = 0  # Prompts that lost their middle.
    unfinished: int = 0  # Outputs that were cut off.
    only_reasoned: int = 0  # Those of them that had not got to an answer.
    empty: int = 0
    set_aside: int = 0  # Records that chose the training's best step, and so count in no score.
    unjudged: int = 0  # Records to which the judge gave no score.
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    seen: int | None = None  # Of the `scored` records, those that training had.
    scored: int = 0
    unseen: dict[str, float] = dataclasses.field(default_factory=dict)  # The scores of the others.
    confusion: dict[str, Any] | None = None
    example: str | None = None  # The first output in which no answer was found.
    # A few reasons, each with an id: why records are pending, and why they ended in an error.
    reasons: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def metrics(self, name: str) -> dict[str, float]:
        unseen = {score + UNSEEN: value for score, value in self.unseen.items() if score not in SHARES}
        scores = unseen | self.scores | ({} if self.seen is None else {"seen": self.seen})
        return {f"{name}/{score}": value for score, value in scores.items()}

    def count(self, line: Line) -> None:
        self.records += 1
        self.pending += "owed" in line
        self.errors += "error" in line and "owed" not in line
        self.truncated += "truncated" in line
        self.unfinished += "unfinished" in line
        self.only_reasoned += "unfinished" in line and "reasoning" in line and not line["output"].strip()
        self.empty += "error" not in line and "reasoning" not in line and not line["output"].strip()
        self.set_aside += "chose_step" in line
        if "error" in line and line["error"] != NOT_RUN:
            self._note("owed" if "owed" in line else "errors", line["error"], line["id"])
        elif "judge_error" in line:
            self.unjudged += 1
            self._note("unjudged", line["judge_error"][:200], line["id"])
        has_no_answer = line.get("answer", "") is None and not line.keys() & {"error", "unfinished"}
        if self.example is None and has_no_answer:
            self.example = line["output"]

    def _note(self, kind: str, reason: str, id_: Any) -> None:
        if len(known := self.reasons.setdefault(kind, {})) < _REASONS_SHOWN:
            known.setdefault(reason, id_)

    def problems(self, kind: str) -> list[str]:
        return [f"id {id_!r}: {reason}" for reason, id_ in self.reasons.get(kind, {}).items()]


def write(
    ledger: Ledger,
    inference: Inference,
    path: Path,
    part: entries.Part = entries.Part.ALL,
    seen: Container[int] | None = None,
    rulings: Mapping[int, Ruling] | None = None,
) -> Outcome:
    """Write one line per record, and score those of `part`.

    `seen` has the records that training had, if that is known. `rulings` are the judge's, by position."""
    scorer, count = entries.scorer(ledger, inference), inference.samples
    summed, outcome = totals.Totals(scorer, count), Outcome(scorer.reader.name)
    # A scorer's metrics keep sums of their own.
    unseen = totals.Totals(entries.scorer(ledger, inference), count) if seen else summed
    prompts = itertools.islice(ledger.prompts(), 0, None, count)
    all_fields = entries.fields(inference.data) if scorer.needs_fields else None
    with (
        files.atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for place, (line, prompt) in enumerate(zip(_lines(ledger, count), prompts, strict=True)):
            record = Record(line["id"], line.get("label"), last_said(prompt), _fields(all_fields, line))
            is_scored = part.holds(place)
            if part is entries.Part.CHOOSING and not is_scored:
                continue
            outputs = _outputs(line, count)
            scores = scorer(outputs, [record] * count)
            if rulings is not None:
                line |= _judged(scores, [rulings[place * count + sample] for sample in range(count)])
            line |= totals.describe(scores)
            if seen and place in seen:
                line["seen"] = True
            if is_scored:
                summed.add(outputs, scores)
                if seen and place not in seen:
                    unseen.add(outputs, scores)
            else:
                line["chose_step"] = True
            outcome.count(line)
            if prompt is not None:  # So that the file can be trained on.
                line["raw_prompt" if isinstance(prompt, str) else "prompt"] = prompt
            file.write(_one_line(line) + "\n")
    outcome.scores, outcome.confusion = summed.metrics(), summed.confusion()
    if seen is not None:
        outcome.seen, outcome.scored = summed.records - unseen.records, summed.records
        outcome.unseen = {} if not unseen.records else unseen.metrics() if seen else outcome.scores
    return outcome


def _lines(ledger: Ledger, count: int) -> Iterator[Line]:
    """One for each record, of its `count` samples. It has outputs only once all of them have."""
    if count == 1:
        yield from ledger.lines()
        return
    for samples in zip(*[ledger.lines()] * count, strict=True):
        if failed := [sample for sample in samples if "error" in sample]:
            yield max(failed, key=lambda sample: ("owed" in sample, sample["error"] != NOT_RUN))
            continue
        line = samples[0] | {"outputs": [sample["output"] for sample in samples]}
        if any("reasoning" in sample for sample in samples):
            line["reasonings"] = [sample.get("reasoning") for sample in samples]
        if cut := [index for index, sample in enumerate(samples) if "unfinished" in sample]:
            line |= {"unfinished": True, "unfinished_outputs": cut}
        yield line


def _outputs(line: Line, count: int) -> list[Output]:
    cut = line.get("unfinished_outputs", [0] if "unfinished" in line else [])
    texts = line.get("outputs") or [line["output"]] * count
    return [Output(text, at in cut) for at, text in enumerate(texts)]


def _fields(all_fields: Iterator[tuple[Any, dict[str, Any]]] | None, line: Line) -> dict[str, Any]:
    """The ledger does not hold them, so the records are read again."""
    id_, fields = next(all_fields, (None, {})) if all_fields else (line["id"], {})
    if id_ != line["id"]:
        raise UserError(f"inference.data changed while it was scored, at id {line['id']!r}. Put it back.")
    return fields


def _judged(scores: Sequence[Score], rulings: Sequence[Ruling]) -> Line:
    if failed := [r for r in rulings if r.score is None]:
        return {"judge_error": failed[0].reason or "it said nothing"}
    for score, ruling in zip(scores, rulings, strict=True):
        score.scores["judge"] = ruling.score or 0.0
    reasons = [r.reason for r in rulings]
    return {"judge_reason": reasons[0]} | ({"judge_reasons": reasons} if len(reasons) > 1 else {})


def _one_line(value: Any) -> str:
    # `str.splitlines` and many editors also break at these three.
    text = json.dumps(value, ensure_ascii=False)
    return text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")


def failure(outcome: Outcome, inference: Inference, path: Path) -> JobFailed | None:
    """Why the job is not done, if it is not."""

    def examples(kind: str) -> str:
        return "".join(f"\n  {problem}" for problem in outcome.problems(kind))

    if outcome.pending:
        such_as = f", such as:{examples('owed')}" if examples("owed") else "."
        return JobFailed(
            f"{outcome.pending} of {outcome.records} records got no result{such_as}\n"
            "The others are saved. Running the command again does only these."
        )
    if outcome.errors > inference.max_errors:
        return JobFailed(
            f"{outcome.errors} of {outcome.records} records ended in an error, such as:{examples('errors')}\n"
            f"{path} has every line. Accept them with inference.max_errors={outcome.errors}, or run them "
            "again with inference.retry_errors=true."
        )
    if outcome.unjudged > inference.max_errors:
        return JobFailed(
            f"the judge gave no score to {outcome.unjudged} of {outcome.records} records, such as:"
            f"{examples('unjudged')}\n{path} has every line. Choose a better judge, or leave them out of its "
            f"mean with inference.max_errors={outcome.unjudged}."
        )
    return None
