"""Tell the user what an inference found."""

from pathlib import Path
from typing import Any

from mixtune import console
from mixtune.config.inference import Inference
from mixtune.inference.predictions import SHARES, Outcome
from mixtune.runs.text import seen_line

_LARGEST_PRINTED_MATRIX = 10


def show(inference: Inference, outcome: Outcome, path: Path) -> None:
    name = inference.name
    for notice in _notices(inference, outcome):
        console.notice(notice)
    console.say(f"{name}: {outcome.records} records in {path}")
    if outcome.scorer:
        console.say(f"{name}: the scorer reads {outcome.scorer}")
    if outcome.seen is not None:
        console.say(f"{name}: {seen_line(outcome.seen, outcome.scored)}")
    if outcome.seen and outcome.unseen:
        rest = outcome.scored - outcome.seen
        console.say(f"{name}: on the other {rest:,}: {', '.join(_scores(inference, outcome.unseen))}")
    if parts := _scores(inference, outcome.scores):
        console.say(f"{name}: {'with those that it saw: ' if outcome.seen else ''}{', '.join(parts)}")
    if outcome.confusion and not has_no_answer(outcome.scores):
        _show_confusion(outcome.confusion)


def has_no_answer(scores: dict[str, float]) -> bool:
    """Whether an accuracy of 0 would only say that nothing could be read."""
    return scores.get("accuracy") == 0 and scores["unreadable"] + scores["cut_off"] > 1 - 1e-9


def _notices(inference: Inference, outcome: Outcome) -> list[str]:
    notices = []
    if outcome.errors:
        first = outcome.problems("errors")[0]
        notices.append(f"{outcome.errors} record(s) ended in an error, and count as wrong: {first}")
    if outcome.unjudged:
        notices.append(f"the judge gave no score to {outcome.unjudged} record(s), which its mean leaves out.")
    if outcome.truncated:
        notices.append(f"{outcome.truncated} prompt(s) were too long and lost their middle.")
    if outcome.unfinished:
        notices.append(
            f"{outcome.unfinished} output(s) were cut off by inference.max_new_tokens="
            f"{inference.max_new_tokens}, and are never right. Raise it, or end outputs with inference.stop."
        )
    if outcome.only_reasoned:
        notices.append(
            f"{outcome.only_reasoned} of those were still reasoning, and have no answer. Raise it, or "
            "turn reasoning off if the template can, as with model.chat_template_args.enable_thinking=false."
        )
    if outcome.empty:
        notices.append(
            f"{outcome.empty} of {outcome.records} outputs are empty. A model that was trained too "
            "little often stops at once: raise train.epochs or train.lr."
        )
    if outcome.example and outcome.scores.get("unreadable", 0) > 0.5:
        notices.append(
            f"most outputs hold no answer that can be read, such as {outcome.example!r:.120}. Ask for one in "
            "the prompt, or set inference.choices or inference.scoring.pattern."
        )
    if outcome.set_aside:
        notices.append(
            f"{outcome.set_aside} of the {outcome.records} records choose the training's best step, so the "
            f"scores are those of the other {outcome.records - outcome.set_aside}."
        )
    if "word_f1" in outcome.scores and not inference.scoring.judge.rubric:
        notices.append("free text has no accuracy. For a model to grade it, set inference.scoring.judge.")
    if outcome.scores.keys() <= {"cut_off"}:
        notices.append("there is no accuracy, as inference.data.label names no field with labels.")
    return notices


def _scores(inference: Inference, measured: dict[str, float]) -> list[str]:
    scores, parts = dict(measured), []
    if has_no_answer(scores):
        parts.append("no accuracy, as no output has an answer that can be read")
        scores = {name: value for name, value in scores.items() if not name.startswith(_OF_ANSWERS)}
    elif "accuracy" in scores:
        accuracy, low, high = (scores.pop(f"accuracy{part}") for part in ("", "_low", "_high"))
        parts.append(f"accuracy {accuracy:.1%} (95% interval {low:.1%} to {high:.1%})")
    if inference.scoring.judge.rubric and "judge" in scores:
        low, high = inference.scoring.judge.scale
        parts.append(f"the judge's mean score {scores.pop('judge'):.2f} (from {low} to {high})")
    shares = [name for name in SHARES if name in scores]
    parts += [f"{name} {value:.4g}" for name, value in scores.items() if name not in shares]
    return parts + [f"{name.replace('_', ' ')} {scores[name]:.1%}" for name in shares]


_OF_ANSWERS = ("accuracy", "macro_f1", "majority_accuracy", "pass_at_")


def _show_confusion(confusion: dict[str, Any]) -> None:
    if sum(map(any, confusion["counts"])) > 1:
        given = [any(column) for column in zip(*confusion["counts"], strict=True)]
        if sum(given) == 1 and not given[-1]:  # The last stands for the unreadable ones.
            console.notice(f"every record got the same answer, '{confusion['answers'][given.index(True)]}'.")
    if len(confusion["labels"]) <= _LARGEST_PRINTED_MATRIX:
        rows = zip(confusion["labels"], confusion["counts"], strict=True)
        console.table(["label \\ answer", *confusion["answers"]], ([label, *row] for label, row in rows))
