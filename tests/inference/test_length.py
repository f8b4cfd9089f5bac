"""The longest output chooses itself, and what is printed of a score is true."""

import shutil
import sys

import pytest
from support import read_jsonl
from transformers import AutoTokenizer

from mixtune.inference.targets.local import target as local


@pytest.fixture
def roomy(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "roomy")
    config = folder / "config.json"
    config.write_text(config.read_text().replace(": 512,", ": 16384,"))
    return folder


@pytest.fixture
def chosen(scoring, answering):
    answering(lambda at: {"output": "Positive"})

    def run(name="predictions", **settings):
        scoring(max_new_tokens=None, name=name, **settings)
        return scoring.folder.summary()["inference"][name]["max_new_tokens"]

    return run


def test_gsm8k_gets_room_for_every_solution_and_is_scored_with_no_key(
    scoring, monkeypatch, roomy, shared_data
):
    records = read_jsonl(file := shared_data / "gsm8k_test.jsonl")
    tokenizer, limits = AutoTokenizer.from_pretrained(roomy), []

    def run(work):
        limits.append(work.settings().max_new_tokens)
        finals = [each["answer"].rpartition("#### ")[2] for each in records]
        work.ledger.save({at: {"output": f"So she has {final} in all."} for at, final in enumerate(finals)})

    monkeypatch.setattr(local, "run", run)
    data = {
        "path": str(file),
        "prompt": "{question}",
        "label": "answer",
        "id": None,
        "system": None,
        "values": {},
    }
    metrics = scoring(data=data, model=str(roomy), max_new_tokens=None)
    assert metrics["predictions/accuracy"] == 1
    assert limits[0] > max(len(tokenizer.encode(each["answer"])) for each in records)
    assert scoring.folder.summary()["inference"]["predictions"]["scorer"] == "worked solutions"


def test_a_list_of_answers_is_scored_with_no_key(scoring, answering, capsys):
    scoring.write(
        [record | {"label": [f"Port {at}", "Dunmore"]} for at, record in enumerate(scoring.records)]
    )
    answering(lambda at: {"output": ["Dunmore", f"It is port {at}.", "Kells"][at % 3]})
    assert scoring(data={"values": {}}, max_new_tokens=None)["predictions/accuracy"] == pytest.approx(2 / 3)
    assert "the scorer reads lists of accepted answers" in capsys.readouterr().out


def test_the_length_follows_the_labels_the_template_and_the_context(scoring, chosen, roomy):
    assert chosen("classes", model=str(roomy)) == 128
    assert chosen("unlabelled", model=str(roomy), data={"label": None, "values": {}}) == 512
    tokenizer = AutoTokenizer.from_pretrained(roomy)
    longest = max(
        len(tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"])
        for each in scoring.chats()
    )
    assert chosen("short_context", data={"label": None, "values": {}}) == 512 - longest
    template = roomy / "chat_template.jinja"
    template.write_text(template.read_text() + "{% if enable_thinking is false %}<think></think>{% endif %}")
    assert chosen("reasons", model=str(roomy)) > 4096
    told = {"model": {"name": str(roomy), "chat_template_args": {"enable_thinking": False}}}
    assert chosen("told_not_to", top=told) == 128


def test_a_prompt_that_cannot_fit_takes_no_room_from_the_others(scoring, chosen):
    scoring.write([*scoring.records, {"key": "long", "text": "~" * 2000, "label": 0}])
    assert chosen() == 128


def test_a_rerun_keeps_the_length_of_its_outputs(scoring, chosen, answering):
    scoring(max_new_tokens=7)
    assert chosen() == 7


def test_outputs_that_cannot_be_read_give_no_accuracy_on_the_screen(mixtune, scoring):
    data = [
        f"inference.data.path={scoring.file}",
        "inference.data.prompt={text}",
        "inference.data.label=label",
    ]
    output = mixtune("task=infer", "tracking=none", *data, "inference.max_new_tokens=2")
    assert "no accuracy, as no output has an answer" in output and "none (100% cut off)" in output
    assert "accuracy 0.0%" not in output


def test_the_users_function_gets_the_whole_record(scoring, answering, monkeypatch):
    monkeypatch.setattr(sys, "own", lambda output, label, record: len(record["text"]), raising=False)
    answering(lambda at: {"output": "Positive"})
    scoring(scoring={"_target_": "sys.own"}, samples=2, temperature=1.0)
    assert [line["scores"]["score"] for line in scoring.lines()] == [
        len(each["text"]) for each in scoring.records
    ]
