"""A line of an inference's predictions, as the records that it stands for: one for each sampled reply."""

from collections.abc import Iterator

from mixtune.data.examples import reasoning
from mixtune.data.readers.chunks import BadRecord, Dropped
from mixtune.data.readers.fields import Fields

# For each field of one reply, the field that has it for all samples.
_BY_SAMPLE = {
    "output": "outputs",
    "reasoning": "reasonings",
    "answer": "answers",
    "correct": "verdicts",
    "scores": "sample_scores",
}
_FIELDS = {
    *(
        "id",
        "prompt",
        "raw_prompt",
        "label",
        "error",
        "owed",
        "truncated",
        "chose_step",
        "seen",
        "probabilities",
    ),
    *("unfinished", "unfinished_outputs", "times_correct", "majority", "majority_correct"),
    *("judge_reason", "judge_reasons", "judge_error", *_BY_SAMPLE, *_BY_SAMPLE.values()),
}


class Prediction(Fields):
    """One reply. Its `messages` are its prompt and itself."""


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value or [0])


def samples(line: Fields, has_templates: bool) -> Iterator[Fields | Dropped]:
    """Any other record is given back as it is."""
    is_ours = "id" in line and line.keys() <= _FIELDS
    if is_ours and not has_templates and "prompt" not in line and "error" not in line:
        if "raw_prompt" in line:
            advice = "To train on it as it is, set the source's text to '{raw_prompt}{output}'."
            raise BadRecord(f"is a prediction for a raw prompt. {advice}", "missing field")
        raise BadRecord(
            "is a prediction without its prompt. Run its inference again, which adds it.", "missing field"
        )
    has_no_prompt = "prompt" not in line and line["output"] is None and line.get("error")
    if not (is_ours and (_is_conversation(line.get("prompt")) or "raw_prompt" in line or has_no_prompt)):
        yield line
        return
    if line.get("error"):
        raise Dropped("ended in an error")
    cut_off, seen = line.get("unfinished_outputs", [0] if line.get("unfinished") else []), []
    for at in range(len(line.get("outputs", [None]))):
        one = Prediction(
            line | {name: line[every][at] for name, every in _BY_SAMPLE.items() if every in line}
        )
        reply = {"role": "assistant", "content": one["output"]}
        reply |= {reasoning.KEY: one["reasoning"]} if one.get("reasoning") else {}
        if at in cut_off or reply in seen:
            yield Dropped("cut off" if at in cut_off else "repeated reply")
            continue
        seen.append(reply)
        if "raw_prompt" not in line:  # Only the reply is learnt, and not the earlier ones of a conversation.
            one["messages"] = [
                *(x | {"weight": 0} if x["role"] == "assistant" else x for x in line["prompt"]),
                reply,
            ]
            one["tools"] = one["messages"][0].get("tools")
            one["messages"][0] = {
                name: value for name, value in one["messages"][0].items() if name != "tools"
            }
        yield one
