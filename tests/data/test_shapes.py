import json

import pytest
from data_support import example, fields, turns
from support import write_jsonl

from mixtune.config.sources import InferenceData, Source
from mixtune.data.examples.records import Record
from mixtune.data.examples.shapes import Shaper
from mixtune.data.readers.chunks import BadRecord, Dropped
from mixtune.errors import UserError

SHAREGPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "T"}, "T"),
        ({"text": "T", "messages": None}, "T"),
        ({"messages": turns("Q", "A")}, turns("Q", "A")),
        ({"messages": json.dumps(turns("Q", "A"))}, turns("Q", "A")),
        ({"messages": turns([{"type": "text", "text": "Q"}], "A")}, turns("Q", "A")),
        ({"conversations": SHAREGPT}, turns("S", "Q", "A", first="system")),
        ({"conversations": SHAREGPT[1:], "system": "S"}, turns("S", "Q", "A", first="system")),
        ({"instruction": "I", "input": "", "output": "A", "text": "rendered"}, turns("I", "A")),
        (
            {"instruction": "I", "input": "X", "output": "A", "history": [["q", "a"]]},
            turns("q", "a", "I\n\nX", "A"),
        ),
        ({"instruction": "I", "context": "C", "response": "A"}, turns("I\n\nC", "A")),
        ({"prompt": "Q", "completion": "A"}, turns("Q", "A")),
        ({"prompt": "Q", "response": 0}, turns("Q", "0")),
    ],
)
def test_shapes_are_recognised(record, expected):
    assert example(record) == expected


def test_sharegpt_and_openai_tool_turns_agree():
    function, schema = {"name": "f", "arguments": {"a": 1}}, {"name": "f", "parameters": {}}
    sharegpt = [("human", "Q"), ("function_call", json.dumps(function)), ("observation", "R"), ("gpt", "A")]
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    openai = [*turns("Q"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    openai += [{"role": "tool", "content": "R"}, {"role": "assistant", "content": "A"}]
    found = example(
        {"conversations": [{"from": a, "value": b} for a, b in sharegpt], "tools": json.dumps([schema])}
    )
    assert found == example({"messages": openai, "tools": [{"type": "function", "function": schema}]})
    assert [turn["role"] for turn in found] == ["user", "assistant", "tool", "assistant"]
    assert found[1]["tool_calls"] == [{"type": "function", "function": function}]


def test_templates_reach_nested_fields_and_leave_values_as_text():
    record = {"a": {"b": [{"c": "{x} ${y}"}, 2]}, "a.d": None, "flag": True, "list": ["é"]}
    found = example(record, text="{{{a.b[0].c}}} {a.b.1} {a.b[-1]}|{a.d}|{flag} {list}")
    assert found == '{{x} ${y}} 2 2||true ["é"]'
    with pytest.raises(BadRecord, match=r"no field 'flag\.__class__'"):
        example(record, text="{flag.__class__}")


def test_the_system_template_replaces_a_record_s_own():
    assert example({"conversations": SHAREGPT, "n": 1}, system="S{n}") == turns(
        "S1", "Q", "A", first="system"
    )


@pytest.mark.parametrize(
    ("record", "error", "message"),
    [
        ({"text": " \n"}, Dropped, "empty text"),
        ({"prompt": "Q", "completion": None}, Dropped, "empty reply"),
        ({"prompt": "", "completion": "A", "system": "S"}, Dropped, "empty prompt"),
        ({"messages": turns("Q")}, Dropped, "no reply"),
        (
            {"question": "Q"},
            BadRecord,
            r"no known shape \(it has: question\)\. Set mixture\.sources\.data\.text",
        ),
        ({"messages": [{"role": "narrator", "content": "x"}]}, BadRecord, "role 'narrator'"),
        ({"messages": turns([{"type": "image"}], "A")}, BadRecord, "not text"),
        ({"messages": 3}, BadRecord, "must be a list"),
        ({"input_ids": [1, 2.5]}, BadRecord, "not whole numbers"),
        ({"input_ids": [1, [2]]}, BadRecord, "not whole numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, BadRecord, "1 values in 'labels' for 2"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, BadRecord, "Do not shift"),
    ],
)
def test_records_that_give_no_example(record, error, message):
    with pytest.raises(error, match=message):
        example(record)


def test_ready_tokens_lose_their_padding():
    found = example({"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]})
    assert (found.ids.tolist(), found.ignored.tolist()) == ([5, 6, 7], [True, True, False])


def test_values_match_as_text_and_an_unlisted_one_is_an_error(tmp_path):
    labels = [0, "1", 1.0, " 0 ", "1E+00", "Yes"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"label": label} for label in [*labels, 2]])
    values = {"label": {"0": "No", "1": "Yes"}}
    found = fields(path, values=values, max_examples=6, shuffle=False)
    assert [record["label"] for record in found] == ["No", "Yes", "Yes", "No", "Yes", "Yes"]
    with pytest.raises(UserError, match=r"line 7 has '2' in 'label', which .*values\.label does not list"):
        fields(path, values=values)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"number": 3}, [3]),
        ({"number": ["1", 2]}, [1, 2]),
        ({"number": {"not": [0, 1], "max": 3}}, [2, 3]),
        ({"number": {"min": 9}, "text": {"max_length": 6}}, [9]),
        ({"text": {"matches": "1$"}}, [1, 11]),
    ],
)
def test_filters(rule, expected):
    found = fields(_target_="data_support.counting", args={"count": 12}, filter=rule)
    assert [record["number"] for record in found] == expected


def test_a_transform_gets_the_index_and_its_arguments(tmp_path):
    (tmp_path / "table.json").write_text('{"reply": "R"}')
    stream = {"_target_": "data_support.counting", "args": {"count": 3}}
    found = fields(
        **stream, transform="data_support.with_table", transform_args={"table": tmp_path / "table.json"}
    )
    assert [example(record) for record in found] == [turns("line 0", "0: R"), turns("line 2", "2: R")]
    found = fields(**stream, transform="data_support.Suffix", transform_args={"suffix": "!"})
    assert found[2] == {"text": "line 2!", "number": 2}
    with pytest.raises(UserError, match=r"cannot be called with a record.*'table'"):
        fields(**stream, transform="data_support.with_table")


def test_a_prompt_never_holds_its_reply():
    def prompt(record, **settings):
        return Shaper(InferenceData(**settings), "inference.data").prompt(Record(record, "a.jsonl line 1", 0))

    assert prompt({"messages": turns("q", "a", "Q", "A")}) == (turns("q", "a", "Q"), "A")
    assert prompt({"instruction": "Q", "output": "A"}) == (turns("Q"), "A")
    assert prompt({"instruction": "Q"}) == prompt({"text": "Q"}) == (turns("Q"), None)
    assert prompt({"q": "Q"}, prompt="{q}", response="{a}") == (turns("Q"), None)
    assert prompt({"prompt": "Q", "completion": "A"}, raw=True) == ("Q", "A")
    with pytest.raises(UserError, match=r"inference\.data: a\.jsonl line 1 has no field 'q'"):
        prompt({}, prompt="{q}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text": 'Answer {"a": 1}'}, "Double it"),
        ({"text": "{a}", "prompt": "{b}", "response": "{c}"}, "not both"),
        ({"hub": "a/b"}, "only one of path, hub"),
        ({"revision": "main"}, "no effect without here.hub"),
        ({"encoding": "rot13"}, "not a text encoding"),
        ({"delimiter": ";;"}, "one character"),
        ({"filter": {"a": {"minimum": 1}}}, "Did you mean 'min'"),
        ({"filter": {"a": {"matches": "("}}}, "not a regular expression"),
        ({"holdout": 1.5}, "fraction below 1 or a whole number"),
        ({"holdout": 3, "eval_path": "b"}, "only one of holdout"),
    ],
)
def test_contradictory_keys_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Source(path="a.jsonl", **settings).check("here")
