"""The predictions file, and what it amounts to: counts, scores, and whether the job is done."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mixtune import console, files
from mixtune.config.inference import Inference
from mixtune.errors import JobFailed
from mixtune.inference.ledger import NOT_RUN, Ledger
from mixtune.inference.scoring import Scorer

_LARGEST_PRINTED_MATRIX = 10


@dataclasses.dataclass
class Outcome:
    records: int
    errors: int
    owed: int
    truncated: int  # Prompts that lost their middle.
    unfinished: int  # Outputs that were cut off.
    only_reasoned: int  # Those of them that had not got to an answer.
    empty: int
    scores: dict[str, float]
    confusion: dict[str, Any] | None
    problems: list[str]  # A few of the reasons why records are owed, or else of the errors.


def write(ledger: Ledger, inference: Inference, path: Path) -> Outcome:
    """Write one line per record."""
    scoring = Scorer.for_ledger(inference, ledger)
    records = errors = owed = truncated = unfinished = empty = only_reasoned = 0
    problems: dict[bool, dict[str, Any]] = {True: {}, False: {}}  # A few reasons of owed ids, and of errors.
    with (
        files.atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for line in _lines(ledger, inference.samples):
            scoring.add(line)
            records, owed = records + 1, owed + ("owed" in line)
            errors += "error" in line and "owed" not in line
            truncated += "truncated" in line
            unfinished += "unfinished" in line
            only_reasoned += "unfinished" in line and "reasoning" in line and not line["output"].strip()
            empty += "error" not in line and "reasoning" not in line and not line["output"].strip()
            if "error" in line and line["error"] != NOT_RUN and len(reasons := problems["owed" in line]) < 3:
                reasons.setdefault(line["error"], line["id"])
            file.write(_one_line(line) + "\n")
    return Outcome(
        records=records,
        errors=errors,
        owed=owed,
        truncated=truncated,
        unfinished=unfinished,
        empty=empty,
        only_reasoned=only_reasoned,
        scores=scoring.metrics(),
        confusion=scoring.confusion(),
        problems=[f"id {id_!r}: {reason}" for reason, id_ in problems[owed > 0].items()],
    )


def _lines(ledger: Ledger, count: int) -> Iterator[dict[str, Any]]:
    """One for each record, of its `count` samples. It has outputs only once all of them have."""
    if count == 1:
        yield from ledger.lines()
        return
    for samples in zip(*[ledger.lines()] * count, strict=True):
        if failed := [each for each in samples if "error" in each]:
            yield max(failed, key=lambda each: ("owed" in each, each["error"] != NOT_RUN))
            continue
        line = samples[0] | {"outputs": [each["output"] for each in samples]}
        if any("reasoning" in each for each in samples):
            line["reasonings"] = [each.get("reasoning") for each in samples]
        if cut := [index for index, each in enumerate(samples) if "unfinished" in each]:
            line |= {"unfinished": True, "unfinished_outputs": cut}
        yield line


def _one_line(value: Any) -> str:
    # `str.splitlines` and many editors also break at these three.
    text = json.dumps(value, ensure_ascii=False)
    return text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")


def failure(outcome: Outcome, inference: Inference, path: Path) -> JobFailed | None:
    """Why the job is not done, if it is not."""
    examples = "".join(f"\n  {problem}" for problem in outcome.problems)
    if outcome.owed:
        such_as = f", such as:{examples}" if examples else "."
        return JobFailed(
            f"{outcome.owed} of {outcome.records} records got no result{such_as}\n"
            "The others are saved. Running the command again does only these."
        )
    if outcome.errors > inference.max_errors:
        return JobFailed(
            f"{outcome.errors} of {outcome.records} records ended in an error, such as:{examples}\n"
            f"{path} has every line. Accept them with inference.max_errors={outcome.errors}, or run them "
            "again with inference.retry_errors=true."
        )
    return None


def show(name: str, outcome: Outcome, path: Path) -> None:
    if outcome.errors:
        console.notice(
            f"{outcome.errors} record(s) ended in an error, and count as wrong: {outcome.problems[0]}"
        )
    if outcome.truncated:
        console.notice(f"{outcome.truncated} prompt(s) were too long and lost their middle.")
    if outcome.unfinished:
        console.notice(f"{outcome.unfinished} output(s) were cut off by inference.max_new_tokens.")
    if outcome.only_reasoned:
        console.notice(
            f"{outcome.only_reasoned} of those were still reasoning, and have no answer. Raise it, or "
            "turn reasoning off if the template can, as with model.chat_template_args.enable_thinking=false."
        )
    if outcome.empty:
        console.notice(
            f"{outcome.empty} of {outcome.records} outputs are empty. A model that was trained too "
            "little often stops at once: raise train.epochs or train.lr."
        )
    if not outcome.scores:
        console.notice("there is no accuracy, as inference.data.label names no field with labels.")
    console.say(f"{name}: {outcome.records} records in {path}")
    scores = dict(outcome.scores)
    parts = []
    if "accuracy" in scores:
        accuracy, low, high = (scores.pop(f"accuracy{part}") for part in ("", "_low", "_high"))
        parts.append(f"accuracy {accuracy:.1%} (95% interval {low:.1%} to {high:.1%})")
        parts.append(f"unreadable {scores.pop('unreadable'):.1%}")
    if parts := parts + [f"{score} {value:.4g}" for score, value in scores.items()]:
        console.say(f"{name}: {', '.join(parts)}")
    confusion = outcome.confusion
    if confusion and sum(map(any, confusion["counts"])) > 1:
        given = [any(column) for column in zip(*confusion["counts"], strict=True)]
        if sum(given) == 1 and not given[-1]:  # The last stands for the unreadable ones.
            console.notice(f"every record got the same answer, '{confusion['answers'][given.index(True)]}'.")
    if confusion and len(confusion["labels"]) <= _LARGEST_PRINTED_MATRIX:
        rows = zip(confusion["labels"], confusion["counts"], strict=True)
        console.table(["label \\ answer", *confusion["answers"]], ([label, *row] for label, row in rows))
