"""An inference's predictions, named as training data."""

import numpy as np
import pytest
from support import write_jsonl

from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.data.tokenizer import load_tokenizer
from mixtune.errors import UserError


@pytest.fixture
def trained(tiny_model, tmp_path):
    """A function from a source's keys to it, and to each part's examples as (context, supervised text)."""

    def run(**keys):
        values = {
            "model": {"name": str(tiny_model)},
            "cache_dir": str(tmp_path / "cache"),
            "train": {"packing": False},
        }
        config = Config.from_dict(values | {"mixture": {"sources": {"a": {"holdout": 0} | keys}}})
        source, decode = prepare(config)["a"], load_tokenizer(config.model).decode
        parts = [
            [rows.gather(np.array([at])) for at in range(len(rows))]
            for rows in (source.train, source.holdout)
        ]
        return source, *(
            [(decode(x.ids[~x.supervised]), decode(x.ids[x.supervised])) for x in part] for part in parts
        )

    return run


def test_replies_are_trained_after_their_prompts(scoring, answering, trained):
    special = {3: {"error": "no"}, 4: {"output": "Positive", "unfinished": True}}
    answering(lambda at: special.get(at, {"output": f"Positive {at}"}))
    scoring(max_errors=1)
    path, right = (
        str(scoring.folder.path / "predictions.jsonl"),
        [x["id"] for x in scoring.lines() if x["correct"]],
    )
    source, examples, _ = trained(path=path)
    assert [reply for _, reply in examples] == [
        f"Positive {at}<|im_end|>" for at in range(12) if at not in special
    ]
    assert scoring.records[0]["text"] in examples[0][0]
    assert source.dropped == {"cut off": 1, "ended in an error": 1} and not source.warnings
    assert 0 < len(right) == trained(path=path, filter={"correct": True})[0].examples < 10


def test_each_sample_is_filtered_on_its_own_and_held_out_with_its_prompt(scoring, answering, trained):
    said = ["Negative.", "Positive.", "Positive.", "It is positive."]
    answering(lambda at: {"output": said[at % 4]})
    scoring.write([record | {"text": f"review {at}"} for at, record in enumerate(scoring.records)])
    scoring(samples=4, temperature=1.0)
    path = str(scoring.folder.path / "predictions.jsonl")
    source, examples, _ = trained(path=path, filter={"correct": True})
    expected = [
        x for line in scoring.lines() for x in (said[2:] if line["label"] == "Positive" else said[:1])
    ]
    assert [reply.removesuffix("<|im_end|>") for _, reply in examples] == expected
    assert source.dropped["repeated reply"] == 12
    _, examples, held_out = trained(path=path, holdout=5)
    assert len(held_out) == 6 and not {asked for asked, _ in examples} & {asked for asked, _ in held_out}


def test_only_the_last_reply_is_trained_with_its_reasoning(trained, tmp_path):
    turns = [
        {"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))
    ]
    line = {"id": 0, "output": "d", "reasoning": "hm", "prompt": turns}
    ((_, reply),) = trained(path=str(write_jsonl(tmp_path / "p.jsonl", [line])))[1]
    assert "hm" in reply and reply.endswith("d<|im_end|>") and reply.count("<|im_end|>") == 1


@pytest.mark.parametrize(
    ("more", "said"), [({}, "Run its inference again"), ({"raw_prompt": "x"}, "raw prompt")]
)
def test_a_prediction_without_messages_says_what_to_do(trained, tmp_path, more, said):
    with pytest.raises(UserError, match=said):
        trained(path=str(write_jsonl(tmp_path / "p.jsonl", [{"id": 0, "output": "y"} | more])))


def test_a_prompt_keeps_its_tools(scoring, answering, trained, tmp_path):
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
    asked = [{"role": "user", "content": "Is it raining?"}]
    answering(lambda at: {"output": "No."})
    scoring.write([{"messages": asked, "tools": tools}])
    scoring(data={"prompt": None, "label": None, "id": None, "system": None, "values": {}})
    direct = write_jsonl(
        tmp_path / "d.jsonl",
        [{"messages": [*asked, {"role": "assistant", "content": "No."}], "tools": tools}],
    )
    _, examples, _ = trained(path=str(scoring.folder.path / "predictions.jsonl"))
    assert examples == trained(path=str(direct))[1] and "look_up" in examples[0][0]


@pytest.mark.parametrize("asked", [{"prompt": "fix"}, {"answer": "fix"}])
def test_other_data_with_the_same_fields_is_left_alone(trained, tmp_path, asked):
    lines = [
        {"id": at, "error": error, "output": f"do {at}"} | asked
        for at, error in enumerate(["KeyError", None])
    ]
    keys = {"prompt": f"{{{next(iter(asked))}}} {{error}}", "response": "{output}"}
    examples = trained(path=str(write_jsonl(tmp_path / "bugs.jsonl", lines)), **keys)[1]
    assert [reply for _, reply in examples] == ["do 0<|im_end|>", "do 1<|im_end|>"]
