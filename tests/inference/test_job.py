import json
import shutil
import tracemalloc

import pytest
import torch
from support import read_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune import files
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import JobFailed, UserError
from mixtune.generation.native.core import Engine
from mixtune.inference import inputs, job
from mixtune.inference.ledger import Ledger
from mixtune.inference.targets.local import target as local
from mixtune.tasks import infer

pytestmark = pytest.mark.usefixtures("workers")


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the engine."""
    prompts, run = [], Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda self, given, how: prompts.extend(given) or run(self, given, how)
    )
    return prompts


def test_predictions_equal_stock_generate_in_order_with_ids_and_labels(scoring, workers):
    metrics = scoring()
    assert scoring.outputs() == scoring.stock()
    assert [line["label"] for line in scoring.lines()] == ["Negative", "Positive"] * 6
    summary = scoring.folder.summary()
    assert summary["metrics"] == metrics and metrics["predictions/records"] == 12
    assert summary["inference"]["predictions"]["model"] == str(scoring.model)
    assert scoring() == metrics and len(workers) == 1


def test_the_command_with_two_workers(mixtune, scoring):
    data = [f"path={scoring.file}", "prompt='{text}'", f"system={scoring.system}"]
    mixtune(
        *(
            "task=infer",
            "tracking=none",
            "hydra.run.dir=out",
            "inference.processes=2",
            "inference.max_new_tokens=6",
        ),
        *(f"inference.data.{setting}" for setting in data),
    )
    lines = read_jsonl(mixtune.folder / "out" / "predictions.jsonl")
    assert [(line["id"], line["output"]) for line in lines] == list(enumerate(scoring.stock()))


def test_a_rerun_does_only_the_ids_still_owed(scoring, monkeypatch, asked):
    with monkeypatch.context() as patch:
        run = Engine.run

        def interrupted(self, prompts, settings):
            yield from run(self, prompts[:5], settings)
            raise KeyboardInterrupt

        patch.setattr(Engine, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            scoring()
    asked.clear()
    scoring(batch_tokens=100)
    assert [prompt.id for prompt in asked] == list(range(5, 12))
    assert scoring.outputs() == scoring.stock()


def test_a_target_that_loses_records_fails_the_job(scoring, monkeypatch):
    monkeypatch.setattr(local, "run", lambda work: work.ledger.save({0: {"output": "Negative"}}))
    with pytest.raises(JobFailed, match="11 of 12 records got no result"):
        scoring(max_errors=100)
    assert scoring.outputs() == ["Negative"] + [None] * 11
    assert all(line["error"] for line in scoring.lines()[1:])
    assert scoring.folder.summary()["metrics"] == {}


def test_a_bad_record_gets_its_own_error_and_is_not_retried(scoring, workers):
    expected = scoring.stock()
    scoring.records[3]["text"] = "x " * 600
    del scoring.records[7]["text"]
    scoring.write(scoring.records)
    with pytest.raises(JobFailed, match=r"(?s)2 of 12 records ended in an error.*max_errors=2"):
        scoring()
    expected[3] = expected[7] = None
    assert scoring.outputs() == expected
    assert "limit of 512" in scoring.lines()[3]["error"]
    assert "line 8 has no field 'text'" in scoring.lines()[7]["error"]
    assert scoring(max_errors=2)["predictions/errors"] == 2 and len(workers) == 1
    scoring(max_errors=2, retry_errors=True)
    assert len(workers) == 2 and scoring.outputs() == expected


def test_truncation_keeps_both_ends_of_the_prompt(scoring, asked):
    scoring.write([{"key": "a", "text": "first " + "x " * 600 + "last", "label": 0}])
    scoring(on_too_long="truncate", max_length=106)
    text = AutoTokenizer.from_pretrained(scoring.model).decode(asked[0].tokens)
    assert len(asked[0].tokens) == 100 and scoring.lines()[0]["truncated"] > 500
    assert "first" in text and text.endswith("last<|im_end|>\n<|im_start|>assistant\n")


def test_outputs_end_before_a_stop_string(scoring):
    whole = scoring.stock()
    stop = next(text[2:4] for text in whole if text[2:4].isascii() and len(text) > 4)
    scoring(stop=[stop])
    assert scoring.outputs() == [text.partition(stop)[0] for text in whole] != whole


def test_choices_are_picked_by_the_likelihood_of_the_whole_reply(scoring):
    choices = ["Positive", "Negative", "Positive, mostly"]
    metrics = scoring(choices=choices)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(scoring.model),
        AutoTokenizer.from_pretrained(scoring.model),
    )
    for chat, line in zip(scoring.chats(), scoring.lines(), strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        totals = []
        for reply in tokenizer([f"{choice}<|im_end|>" for choice in choices])["input_ids"]:
            loss = model(
                torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])
            ).loss
            totals.append(-loss.item() * len(reply))
        expected = dict(zip(choices, torch.tensor(totals).softmax(0).tolist(), strict=True))
        assert line["probabilities"] == pytest.approx(expected, rel=1e-3)
        assert line["output"] == max(expected, key=expected.get)
    assert (
        metrics["predictions/accuracy"]
        == sum(line["output"] == line["label"] for line in scoring.lines()) / 12
    )


def test_a_reply_in_the_data_never_enters_the_prompt(scoring, asked):
    turns = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "SECRET"}]
    scoring.write(
        [
            {"key": 1, "label": 0, "messages": turns},
            {"key": 2, "label": 0, "prompt": "q", "response": "SECRET"},
        ]
    )
    scoring(data={"prompt": None})
    texts = AutoTokenizer.from_pretrained(scoring.model).batch_decode([prompt.tokens for prompt in asked])
    assert len(texts) == 2 and all(text.endswith("assistant\n") and "SECRET" not in text for text in texts)


@pytest.mark.parametrize("raw", [False, True])
def test_a_prompt_has_exactly_one_start_token(scoring, model_with_start_token, asked, raw):
    scoring(model=str(model_with_start_token), data={"raw": raw, "system": None})
    assert all(prompt.tokens[0] == 0 and prompt.tokens.count(0) == 1 for prompt in asked) and asked


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"id": "label"}}, r"line 1 and .*line 3 share the id 'Negative'"),
        ({"data": {"id": "uid"}}, "no field 'uid'"),
        ({"data": {"label": "stars"}}, "no field 'stars'"),
        ({"data": {"prompt": "{review}"}}, "no field 'review'"),
        ({"data": {"path": "/no/such.jsonl"}}, "such.jsonl"),
        ({"data": {"path": None}}, "inference.data.path"),
        (
            {"data": {"values": {}}, "choices": ["Positive", "Negative"]},
            "label '0' is not among inference.choices",
        ),
        ({"choices": ["Positive"]}, "two or more"),
        ({"scoring": {"_target_": "no_such.function"}}, "cannot import"),
        ({"scoring": {"pattern": "("}}, "regular expression"),
        ({"model": "./nowhere"}, "inference.model: there is no folder"),
        ({"name": "metrics"}, "training uses"),
        ({"name": "../up"}, "cannot be"),
        ({"name": "c++"}, "cannot be"),
        ({"kind": "none"}, "nothing to do"),
        ({"extra_body": {"top_k": 5}}, "inference=local runs none"),
        ({"kind": "sagemaker", "extra_body": {"top_k": 5}}, "container=handler runs none"),
        ({"kind": "server", "extra_body": {"stream": True}}, "cannot set stream"),
        ({"kind": "server"}, "needs inference.url"),
        ({"kind": "server", "url": "localhost:1"}, "must look like"),
        ({"kind": "server", "url": "http://127.0.0.1:1", "choices": ["a", "b"]}, "likelihood"),
        ({"kind": "server", "url": "http://127.0.0.1:1", "top": {"task": "run"}}, "whatever its URL serves"),
        ({"top": {"model": {"name": "a/b", "init": "random"}}}, "no model to score"),
    ],
)
def test_refusals_come_first_and_leave_nothing(scoring, settings, message):
    with pytest.raises(UserError, match=message):
        infer.job(scoring.config(**settings), scoring.folder).check()
    assert not scoring.folder.path.exists()


def test_bad_records_are_refused_while_training_is_still_ahead(scoring):
    del scoring.records[7]["text"]
    scoring.write(scoring.records)
    with pytest.raises(UserError, match=r"(?s)line 8.*max_errors=1"):
        infer.job(scoring.config(top={"task": "run"}), scoring.folder).check()
    infer.job(scoring.config(top={"task": "run"}, max_errors=1), scoring.folder).check()


def test_a_file_of_the_users_is_not_overwritten(scoring):
    files.write_text(scoring.folder.path / "mine.jsonl", "{}\n")
    with pytest.raises(UserError, match="is not this run's"):
        scoring(name="mine")


def test_a_change_that_would_alter_the_outputs_is_refused_by_key(scoring, tiny_models, tmp_path, workers):
    scoring()
    first = scoring.lines()
    for settings, message in [
        ({"max_new_tokens": 3}, "inference.max_new_tokens: was 6, now 3"),
        ({"data": {"system": "Be brief."}}, "inference.data.system"),
        ({"model": str(tiny_models("gpt2"))}, "the model: was"),
        ({"top": {"model": {"name": str(scoring.model), "chat_template": "{{ 1 }}"}}}, "model.chat_template"),
        ({"top": {"task": "run"}}, "the one that this run trains"),
    ]:
        with pytest.raises(UserError, match=f"(?s){message}.*new inference.name"):
            scoring(**settings)
    # Where the model and the data lie does not matter. What they hold does.
    copy = shutil.copytree(scoring.model, tmp_path / "copy")
    scoring(model=str(copy), data={"path": str(shutil.copy(scoring.file, tmp_path / "copy.jsonl"))})
    with (copy / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"\1\2\3\4")
    with pytest.raises(UserError, match="the model"):
        scoring(model=str(copy))
    scoring.write(scoring.records[::-1])
    with pytest.raises(UserError, match="its records changed"):
        scoring()
    assert len(workers) == 1
    assert "again/accuracy" in scoring(name="again", max_new_tokens=3)
    assert scoring.lines() == first and len(scoring.outputs("again")) == 12


def test_a_job_that_made_no_output_can_be_corrected_in_place(scoring):
    with pytest.raises(JobFailed, match="12 of 12"):
        scoring(max_new_tokens=510)
    scoring()
    assert scoring.outputs() == scoring.stock()


def test_scoring_can_change_without_running_the_model_again(scoring, workers):
    assert scoring(scoring={"_target_": "operator.ne"})["predictions/score"] == 1
    scoring()
    assert "predictions/score" not in scoring.folder.summary()["metrics"] and len(workers) == 1


def test_the_runs_own_model_is_scored_and_never_the_base_instead(scoring, adapter, tmp_path):
    trained = scoring.config().to_dict()
    files.write_json(scoring.folder.training_file, {"format_version": 1, "config": trained})
    with pytest.raises(UserError, match="has not finished"):
        scoring()
    shutil.copytree(adapter[1], scoring.folder.model)
    scoring(top={"model": {"name": "unused/default", "chat_template": "{{ 'unused' }}"}})
    assert scoring.outputs() == scoring.stock(adapter[1]) != scoring.stock()

    earlier = scoring.folder.path
    scoring.folder = type(scoring.folder)(tmp_path / "later")
    scoring(model=str(earlier))
    assert scoring.outputs() == scoring.stock(adapter[1])


def test_an_adapter_is_scored_on_its_base(scoring, adapter):
    scoring(model=str(adapter[0]))
    assert scoring.outputs() == scoring.stock(adapter[1]) != scoring.stock()


def test_a_ledger_from_a_later_release_is_refused(scoring):
    scoring()
    with Ledger(job.ledger_file(scoring.folder, "predictions")) as ledger:
        ledger.set("format_version", 99)
    with pytest.raises(UserError, match="Upgrade"):
        scoring()


def test_memory_does_not_grow_with_the_records(scoring, monkeypatch):
    def answer(work):
        for chats in work.ledger.pending(500):
            work.ledger.save({position: {"output": "Positive" + " " * 1000} for position in chats})

    def records(count):
        return ({"key": index, "text": "words " * 200, "label": index % 2} for index in range(count))

    monkeypatch.setattr(local, "run", answer)
    monkeypatch.setattr(json, "records_for_test", records, raising=False)
    peaks = []
    for count in (10, 1500, 3500):
        tracemalloc.start()
        data = {"path": None, "_target_": "json.records_for_test", "args": {"count": count}}
        assert scoring(name=f"n{count}", data=data)[f"n{count}/accuracy"] == 0.5
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 500_000  # The further prompts alone are 2 MB.


@pytest.mark.parametrize(
    ("reply", "data", "said"),
    [
        ("", {}, "12 of 12 outputs are empty"),
        ("Positive", {}, "every record got the same answer, 'Positive'"),
        ("Positive", {"label": None}, "there is no accuracy"),
    ],
)
def test_a_result_that_means_little_says_so(scoring, monkeypatch, capsys, reply, data, said):
    monkeypatch.setattr(Tokenizer, "decode", lambda self, tokens: f"{reply}.")
    scoring(data=data, stop=["."])
    notices = [line for line in capsys.readouterr().err.splitlines() if line.startswith("notice:")]
    notices = [line for line in notices if "max_new_tokens" not in line]
    assert len(notices) == 1 and said in notices[0]


@pytest.mark.parametrize("data", [{}, {"raw": True, "system": None}], ids=["chat", "raw"])
def test_an_empty_prompt_is_that_records_error(scoring, asked, data):
    for index, text in ((2, ""), (3, " \n"), (4, None)):
        scoring.records[index]["text"] = text
    scoring.write(scoring.records)
    with pytest.raises(JobFailed, match=r"(?s)3 of 12 records ended in an error.*line 3 has an empty prompt"):
        scoring(data=data)
    assert [prompt.id for prompt in asked] == [0, 1, *range(5, 12)]


@pytest.mark.parametrize("on_too_long", ["error", "truncate"])
def test_a_huge_prompt_is_never_tokenized_whole(scoring, monkeypatch, asked, on_too_long):
    text = "first " + "x " * 20_000 + "last"
    scoring.write([*scoring.records, {"key": "huge", "text": text, "label": 0}])
    scoring(on_too_long=on_too_long, max_errors=1, name="whole")
    whole, sizes, encode = list(asked), [], Tokenizer.encode_prompts
    asked.clear()
    monkeypatch.setattr(inputs, "_LONGEST_PROMPT", 5000)
    monkeypatch.setattr(
        Tokenizer,
        "encode_prompts",
        lambda self, *given: sizes.append(len(str(given))) or encode(self, *given),
    )
    scoring(on_too_long=on_too_long, max_errors=1)
    assert asked == whole and max(sizes) < 10_000
    if on_too_long == "error":
        assert "characters pass the limit of 5000" in scoring.lines()[-1]["error"]
    else:
        assert scoring.lines()[-1]["truncated"] == pytest.approx(
            scoring.lines("whole")[-1]["truncated"], abs=2
        )
