"""Chats and preferences as other tools write them give what the plain shape gives."""

import json

import pytest
from data_support import example, turns
from support import write_jsonl

from mixtune.config.objective import Format
from mixtune.config.sources import Source
from mixtune.data.examples.preferences import PreferenceShaper
from mixtune.data.examples.shapes import Shaper
from mixtune.data.readers.chunks import BadRecord
from mixtune.errors import UserError

FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASKED = turns("Be brief.", "Add 6.", first="system")
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Twelve.", "No."))
OPENAI = {"input": {"messages": ASKED, "tools": TOOLS}, "preferred_output": GOOD, "non_preferred_output": BAD}


def pair(record, **templates):
    shaper = PreferenceShaper(Source(**templates), "mixture.sources.data", Format.PAIRS)
    return shaper.example(record), shaper.notes


@pytest.mark.parametrize(
    ("record", "templates"),
    [
        (OPENAI, {}),
        (OPENAI, {"prompt": "{input}", "chosen": "{preferred_output}", "rejected": "{non_preferred_output}"}),
        (OPENAI, {"prompt": "{input.messages}", "chosen": "{preferred_output[0]}", "rejected": "{rejected}"}),
        ({"messages": ASKED, "functions": [FUNCTION], "chosen": GOOD[0], "rejected": "No."}, {}),
        (
            {
                "prompt": ASKED,
                "tools": json.dumps(TOOLS),
                "chosen_response": "Twelve.",
                "rejected_response": BAD,
            },
            {},
        ),
    ],
)
def test_a_preference(record, templates):
    plain, _ = pair({"prompt": ASKED, "chosen": GOOD, "rejected": BAD, "tools": TOOLS})
    assert plain.chosen == [ASKED[0] | {"tools": TOOLS}, ASKED[1], *GOOD]
    assert pair(record, **templates) == (plain, set())


def test_a_template_that_names_a_field_of_messages_takes_them_as_messages():
    named = example(OPENAI, prompt="{input}", response="{preferred_output}")
    assert named == example({"messages": ASKED + GOOD, "tools": TOOLS})
    within = example(OPENAI, prompt="Rate this: {input.messages}", response="{preferred_output[0].content}")
    assert within == turns(f"Rate this: {json.dumps(ASKED)}", "Twelve.")


@pytest.mark.parametrize("times", [1, 2, 3])
def test_a_call_and_its_tools_however_often_they_were_encoded(times):
    arguments = {"a": 6}
    for _ in range(times):
        arguments = json.dumps(arguments)
    call = {"role": "assistant", "content": None, "function_call": {"name": "add", "arguments": arguments}}
    written = FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}
    for tools in ({"functions": [FUNCTION]}, {"tools": [json.dumps(TOOLS[0])]}, {"functions": [written]}):
        first, *_, last = example({"messages": [*ASKED, call], **tools})
        assert (first["tools"], last["tool_calls"][0]["function"]["arguments"]) == (TOOLS, {"a": 6})


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"prompt": "a?", "completion": "b!", "history": [["earlier", "turn"]]}, "history"),
        ({"prompt": "a?", "completion": "b!", "system_prompt": "Be brief."}, "system_prompt"),
        (
            {"messages": turns("a?", "b!"), "conversations": [{"from": "human", "value": "other"}]},
            "conversations",
        ),
        ({"messages": turns("a?", "b!"), "tools": TOOLS, "functions": [FUNCTION]}, "functions"),
        ({"text": "a text", "prompt": "what it answers"}, "prompt"),
        ({"prompt": json.dumps(ASKED), "completion": "b!"}, "prompt"),
        ({"prompt": "a?", "chosen": "b!", "rejected": "c!", "context": "a page"}, "context"),
        ({"prompt": "a?", "chosen": "b!", "rejected": "c!", "images": ["a.png"]}, "images"),
        ({"instruction": "a?", "output": "b!", "history": [["earlier", "turn"]]}, None),
        ({"prompt": "a?", "messages": turns("a?", "b!"), "prompt_id": "1"}, None),
    ],
)
def test_a_part_of_the_conversation_that_is_left_out_is_counted(record, name):
    shaper = PreferenceShaper(Source(), "s", Format.PAIRS) if "chosen" in record else Shaper(Source(), "s")
    shaper.example(record)
    assert [f"'{name}'" in note for note in shaper.notes] == ([True] if name else [])


def test_scores_are_not_taken_for_classes(prepared, tmp_path):
    def classes(labels):
        path = write_jsonl(
            tmp_path / "a.jsonl", [{"text": f"t {at}", "label": each} for at, each in enumerate(labels)]
        )
        return prepared({"path": path}, objective={"kind": "classify"}).labels

    assert len(classes([stars / 2 for stars in range(1, 11)] * 3)) == 10
    with pytest.raises(UserError, match="scores and not classes"):
        classes([at / 61 for at in range(1, 61)])


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_replies_that_differ_only_where_they_are_cut_are_dropped(prepared, tmp_path, kind):
    records = [
        {"prompt": f"q{at}", "chosen": "x" * at + "a" * 9, "rejected": "x" * at + "b" * 9}
        for at in (1, 20, 90)
    ]
    sections = {"objective": {"kind": kind}, "train": {"seq_len": 64}}
    source = prepared({"path": write_jsonl(tmp_path / "a.jsonl", records)}, **sections)
    each = 1 if kind == "dpo" else 2
    assert (source.examples, list(source.dropped.values())) == (2 * each, [each])
    assert source.tokens - source.overflow <= source.rows * 64


def test_a_reply_that_is_a_whole_conversation_has_its_prompt_once():
    record = {"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "b")}
    shaper = Shaper(Source(prompt="{prompt}", response="{chosen}"), "data")
    assert shaper.example(record) == turns("q", "a")
    with pytest.raises(BadRecord, match="with another prompt than"):
        pair(record, prompt="Be brief: {prompt}", chosen="{chosen}", rejected="{rejected}")


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"messages": turns("q", "a")}, turns("q")),
        ({"query": "q"}, turns("q")),
        ({"prompt": "q", "chosen": {"content": "a"}}, turns("q")),
        ({"prompt": "q2", "messages": turns("q", "x", "q2")}, turns("q", "x", "q2")),
        ({"prompt": "q", "system": [{"text": "S"}]}, turns("S", "q", first="system")),
        ({"messages": [{"role": "user", "content": {"type": "text", "text": "q"}}]}, turns("q")),
    ],
)
def test_the_prompt_of_a_pair(record, prompt):
    shaped, notes = pair({"chosen": "a", "rejected": "b"} | record)
    for side, reply in ((shaped.chosen, "a"), (shaped.rejected, "b")):
        assert [turn["content"] for turn in side] == [*(turn["content"] for turn in prompt), reply]
    assert not notes


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"prompt": "q", "completion": "bad", "label": 0}, "label: 0"),
        ({"messages": turns("q", "a0", "q2"), "response": "a"}, "'response'"),
        ({"messages": turns("q", "a"), "system_instruction": "S"}, "'system_instruction'"),
    ],
)
def test_more_fields_that_are_counted(record, note):
    (shaper := Shaper(Source(), "data")).example(record)
    assert any(note in each for each in shaper.notes)
