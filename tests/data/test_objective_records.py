"""What the objectives other than causal make of records."""

import json
from collections import Counter

import numpy as np
import pytest
from data_support import turns
from objective_runs import TEMPLATE, records
from support import write_jsonl

from mixtune.config.schema import Config
from mixtune.data import form as forms
from mixtune.data import labels
from mixtune.data.prepare import prepare
from mixtune.data.tokenizer import load_tokenizer
from mixtune.errors import UserError
from mixtune.mixing.batches import gather


@pytest.fixture
def prepared(tmp_path, tiny_models):
    def prepared(kind, data, seq_len=64, others=None, **settings):
        model = {
            "name": str(
                tiny_models({"masked": "bert", "classify": "bert", "seq2seq": "t5"}.get(kind, "llama"))
            )
        }
        model |= {"chat_template": TEMPLATE} if kind in ("dpo", "kto") else {}
        sources = {"data": {"records": data, **settings}} | (others or {})
        for name, source in sources.items():
            given = source.pop("records")
            path = write_jsonl(tmp_path / f"{name}.jsonl", given) if isinstance(given, list) else given
            sources[name] = {"path": str(path), "holdout": 0} | source
        values = {"objective": {"kind": kind}, "model": model, "mixture": {"sources": sources}}
        prepared.config = Config.from_dict(
            values | {"train": {"seq_len": seq_len}, "cache_dir": str(tmp_path)}
        )
        prepared.all = prepare(prepared.config)
        return prepared.all["data"]

    return prepared


def everything(rows):
    return gather([rows], np.zeros(len(rows)), np.arange(len(rows)))


def shown(prepared, rows):
    """Each piece as its tag, what is not supervised, and what is."""
    batch, decode = everything(rows), load_tokenizer(prepared.config.model).decode
    pieces = zip(
        *(np.split(each, batch.starts[1:]) for each in (batch.ids, batch.supervised)),
        batch.per_piece["tag"],
        strict=True,
    )
    return [(tag, decode(ids[~supervised]), decode(ids[supervised])) for ids, supervised, tag in pieces]


PROMPT = "<|im_start|>user\nWhy?<|im_end|><|im_start|>assistant\n"
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Because.", "No."))


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"prompt": "Why?", "chosen": "Because.", "rejected": "No."}, {}),
        ({"question": "Why?", "chosen": "Because.", "rejected": "No."}, {}),
        ({"instruction": "Why?", "input": "", "chosen": "Because.", "rejected": "No."}, {}),
        ({"prompt": turns("Why?"), "chosen": [GOOD], "rejected": [BAD]}, {}),
        ({"chosen": turns("Why?", "Because."), "rejected": turns("Why?", "No.")}, {}),
        ({"prompt": "Why?", "chosen": turns("Why?", "Because."), "rejected": turns("Why?", "No.")}, {}),
        (
            {"conversations": [{"from": "human", "value": "Why?"}]}
            | {"chosen": {"from": "gpt", "value": "Because."}, "rejected": {"from": "gpt", "value": "No."}},
            {},
        ),
        ({"q": "Why", "a": "Because", "b": "No"}, {"prompt": "{q}?", "chosen": "{a}.", "rejected": "{b}."}),
    ],
)
def test_the_usual_shapes_give_one_pair(prepared, record, settings):
    sides = [(PROMPT, "Because.<|im_end|>"), (PROMPT, "No.<|im_end|>")]
    for kind, tags in {
        "dpo": (forms.CHOSEN, forms.REJECTED),
        "kto": (forms.DESIRABLE, forms.UNDESIRABLE),
    }.items():
        found = shown(prepared, prepared(kind, [record], **settings).train)
        assert sorted(found) == [(tag, *side) for tag, side in zip(tags, sides, strict=True)]


def test_texts_that_begin_alike_are_judged_where_they_part(prepared):
    record = {"chosen": "Human: hi\nAssistant: the work", "rejected": "Human: hi\nAssistant: any form"}
    (_, start, good), (_, other, bad) = shown(prepared, prepared("dpo", [record]).train)
    assert start == other == "Human: hi\nAssistant:" and (good, bad) == (
        " the work<|im_end|>",
        " any form<|im_end|>",
    )


def test_only_the_last_reply_of_a_shared_conversation_is_judged(prepared):
    record = {"prompt": turns("Hi", "Hello", "Why?"), "chosen": [GOOD], "rejected": [BAD]}
    assert [each[2] for each in shown(prepared, prepared("dpo", [record]).train)] == [
        "Because.<|im_end|>",
        "No.<|im_end|>",
    ]


def test_pairs_stay_whole_in_packed_rows_and_what_is_lost_is_counted(prepared):
    data = [
        *records("dpo", 40),
        {"prompt": "Why?", "chosen": "Same.", "rejected": "Same."},
        {"prompt": "Why?", "chosen": "", "rejected": "No."},
        {"prompt": "the work " * 99, "chosen": "Yes.", "rejected": "No."},
        {"prompt": "Why?", "chosen": "the work " * 99, "rejected": "No."},
    ]
    source = prepared("dpo", data, seq_len=128)
    batch = everything(source.train)
    assert (source.examples, source.truncated, sum(source.dropped.values())) == (41, 1, 3)
    assert batch.per_piece["tag"].tolist() == [forms.CHOSEN, forms.REJECTED] * 41 and source.rows < 30
    assert (
        not (batch.pieces_per_row % 2).any() and (batch.tokens_per_row[batch.pieces_per_row > 2] <= 128).all()
    )


def test_replies_to_one_prompt_are_held_out_together(prepared):
    data = [
        {"prompt": f"Why {at % 10}?", "completion": f"For {at}.", "label": at % 3 > 0} for at in range(40)
    ]
    source = prepared("kto", data, holdout=8)
    trained, held = (
        {prompt for _, prompt, _ in shown(prepared, rows)} for rows in (source.train, source.holdout)
    )
    assert (len(trained), len(held), trained & held) == (8, 2, set())


def test_real_preference_files_need_no_template(prepared, shared_data):
    source = prepared("dpo", shared_data / "preferences_sharegpt.json", seq_len=2**15)
    assert source.examples + sum(source.dropped.values()) == 300 and source.examples > 290
    file = shared_data / "chat_messages.json"
    verdicts = Counter(forms.GOOD if each["label"] else forms.BAD for each in json.loads(file.read_bytes()))
    assert prepared("kto", file, seq_len=2**15).labels == verdicts


@pytest.mark.parametrize(
    ("kind", "shape", "suits"),
    [
        ("causal", "dpo", "objective=dpo"),
        ("dpo", "kto", "objective=kto"),
        ("dpo", "seq2seq", "objective=causal"),
        ("kto", "classify", "objective=classify"),
        ("masked", "seq2seq", "objective=seq2seq"),
        ("masked", "dpo", "objective=dpo"),
        ("seq2seq", "masked", "objective=masked"),
        ("classify", "masked", "objective=masked"),
        ("classify", "seq2seq", "objective=causal"),
    ],
)
def test_a_record_that_does_not_suit_names_the_objective_that_would(prepared, kind, shape, suits):
    with pytest.raises(UserError, match=suits):
        prepared(kind, records(shape, 3))


def test_a_later_source_that_does_not_suit_is_refused_before_any_is_tokenized(prepared, tmp_path):
    with pytest.raises(UserError, match="objective=masked"):
        prepared("seq2seq", records("seq2seq", 3), others={"later": {"records": records("masked", 3)}})
    assert not list(tmp_path.glob("sources/*/tokens.bin"))


def test_a_source_cannot_mix_records_with_and_without_preferences(prepared):
    with pytest.raises(UserError, match=r"2 example.s. with a preference and 1 without"):
        prepared("dpo", [*records("dpo", 2), *records("seq2seq", 1)])


def labelled(*names):
    return [{"text": f"the work {at}", "label": name} for at, name in enumerate(names)]


def test_sources_share_a_head_by_their_labels_or_by_its_name(prepared):
    others = {
        "same": {"records": labelled("b", "a")},
        "one": {"records": labelled("a")},
        "stars": {"records": labelled(10, 2.0, "1"), "head": "rating"},
        "few": {"records": labelled(3, 2), "head": "rating"},
    }
    source = prepared("classify", [*labelled("a", "b", " a "), {"text": "x", "label": None}], others=others)
    assert (source.labels, source.dropped) == ({"a": 2, "b": 1}, {"unlabelled": 1})
    assert labels.heads(prepared.config.objective.examples, prepared.config.mixture, prepared.all) == (
        labels.Head("data", ("a", "b"), ("data", "same", "one"), (0, 1, 2)),
        labels.Head("rating", ("1", "2", "3", "10"), ("stars", "few"), (3, 4)),
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a", "a"], "nothing to tell apart"),
        (["Good", "good", "bad"], "look like one class"),
        ([["a"]], "only one class"),
    ],
)
def test_labels_that_make_no_task_are_refused(prepared, names, message):
    with pytest.raises(UserError, match=message):
        prepared("classify", labelled(*names))
