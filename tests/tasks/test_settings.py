"""Settings that are left unset choose themselves."""

import json
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
import yaml
from support import read_jsonl, write_jsonl

from mixtune.config import training
from mixtune.config.compose import compose
from mixtune.data import lengths
from mixtune.data.prepare import Versions
from mixtune.tasks import prepare

WORDS = ["the", "work", "shall", "mean", "any", "form", "of", "this", "license"]


def reviews(count, seed=0):
    draw = random.Random(seed)
    moods = [draw.choice(["Positive", "Negative"]) for _ in range(count)]
    marks = {"Positive": "you", "Negative": "may"}
    return [
        {"prompt": " ".join([*draw.choices(WORDS, k=6), marks[mood]]), "completion": mood} for mood in moods
    ]


@pytest.fixture
def planned(tmp_path, tiny_model):
    def plan(records, *overrides, width=None):
        file, model = write_jsonl(tmp_path / "a.jsonl", records), tiny_model
        if width:
            config = (
                shutil.copytree(tiny_model, model := tmp_path / f"{width}", dirs_exist_ok=True)
                / "config.json"
            )
            config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_size": width}))
        given = ["mixture=file", f"mixture.sources.data.path={file}", f"model.name={model}", *overrides]
        return prepare.make(compose([*given, f"cache_dir={tmp_path / 'cache'}"]), Versions())

    return plan


def test_a_newcomers_command_trains_well_and_says_what_it_chose(mixtune, tmp_path, shared_store):
    write_jsonl(tmp_path / "train.jsonl", reviews(300))
    write_jsonl(tmp_path / "test.jsonl", reviews(40, seed=1))
    command = ["mixture=file", "mixture.sources.data.path=train.jsonl", "hydra.run.dir=run"]
    command += ["inference.data.path=test.jsonl", "inference.data.label=completion"]
    output = mixtune(*command)
    summary, plan = (
        json.loads((tmp_path / "run" / name).read_text()) for name in ("summary.json", "plan.json")
    )
    metrics, history = summary["metrics"], read_jsonl(tmp_path / "run/metrics.jsonl")
    assert metrics["predictions/accuracy"] > 0.9 > metrics["predictions_before/accuracy"]
    assert metrics["eval/loss"] == min(each["eval/loss"] for each in history if "eval/loss" in each)
    assert f"± {metrics['eval/stderr/data']:.3f}" in output and "the scorer reads classes" in output
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    for key in ("seq_len", "batch_size", "epochs", "lr", "select", "eval_every", "checkpoint_every"):
        choice = plan["settings"][f"train.{key}"]
        assert config["train"][key] == choice["value"] and choice["reason"] in output
    assert max(each.get("lr", 0) for each in history) == pytest.approx(config["train"]["lr"])
    with closing(sqlite3.connect(shared_store.removeprefix("sqlite:///"))) as store:
        logged = dict(
            store.execute("select key, value from params where run_uuid = ?", [summary["mlflow_run_id"]])
        )
    assert float(logged["train.lr"]) == config["train"]["lr"]
    # Whatever the rules would choose by now, it keeps what it began with.
    record = json.loads((tmp_path / "run/training.json").read_text())
    record["config"]["train"]["lr"] = record["settings"]["train.lr"]["value"] = 0.0123
    (tmp_path / "run/training.json").write_text(json.dumps(record))
    assert "train.lr=0.0123" in mixtune(*command, "tracking=none")
    assert "train.lr: was 0.0123, now 0.5" in mixtune(*command, "train.lr=0.5", ok=False)


@pytest.mark.parametrize("count", [30, 100, 300, 3000, 20000])
def test_any_amount_of_data_makes_a_real_run(planned, count):
    plan = planned(reviews(count))
    source = plan.sources["data"]
    assert plan.schedule.steps >= min(count, 70) and not source.truncated
    assert source.examples + source.holdout_examples >= 0.99 * count
    assert min(count // 7, 40) <= source.holdout_examples <= count / 5


def test_gsm8k_makes_hundreds_of_steps(planned, shared_data):
    templates = ["mixture.sources.data.prompt={question}", "mixture.sources.data.response={answer}"]
    assert planned(read_jsonl(shared_data / "gsm8k_train.jsonl"), *templates).schedule.steps > 300


def test_the_hardware_changes_nothing(planned):
    others = ["backend=fsdp", "backend.processes=8", "backend.device=h100", "train.micro_batch_size=1"]
    assert planned(reviews(300), *others).choices == planned(reviews(300)).choices


def test_a_key_that_is_set_wins_and_the_others_adapt(planned):
    usual = planned(reviews(3000), width=768)
    larger = planned(reviews(3000), "train.batch_size=100", width=768)
    assert "train.batch_size" not in larger.choices and larger.schedule.batch_size == 100
    assert (
        larger.config.train.lr > usual.config.train.lr
        and larger.config.train.epochs > usual.config.train.epochs
    )
    assert planned(reviews(3000), "train.seq_len=512").config.train.batch_size < usual.config.train.batch_size
    short = planned(reviews(3000), "train.epochs=0.2")
    assert short.schedule.steps >= 35 and (short.config.train.select, usual.config.train.select) == (
        "last",
        "best",
    )
    assert planned(reviews(3000), "train.min_lr=0.01").config.train.lr == 0.01
    assert planned(reviews(300), "mixture.sources.data.max_epochs=1.5").schedule.epochs["data"] <= 1.5


def test_the_rate_follows_the_objective_the_adapter_and_the_model(planned):
    pairs = [each | {"chosen": each["completion"], "rejected": "No"} for each in reviews(300)]
    pairs = [{key: each[key] for key in ("prompt", "chosen", "rejected")} for each in pairs]
    full, lora, wide, dpo = (
        planned(records, *more, width=width).config.train.lr
        for records, more, width in [
            (reviews(300), [], 576),
            (reviews(300), ["adapter=lora"], 576),
            (reviews(300), [], 4096),
            (pairs, ["objective=dpo"], 576),
        ]
    )
    assert 5e-5 < full < 3e-4 and 3e-4 < lora < 2e-3 and 5e-6 < wide < 3e-5 and 2e-6 < dpo < full / 4


def test_no_step_is_chosen_on_the_records_that_are_scored(planned, tmp_path):
    test = write_jsonl(tmp_path / "test.jsonl", reviews(40, seed=1))
    evaluated = f"mixture.sources.data.eval_path={test}"
    assert planned(reviews(300), evaluated).config.train.select == "best"
    assert planned(reviews(300), evaluated, f"inference.data.path={test}").config.train.select == "last"
    assert planned(reviews(5)).config.train.select == "last"


@pytest.mark.parametrize(
    ("sizes", "texts", "context", "expected"),
    [
        ([20] * 100, [], None, 128),
        ([20] * 100 + [1500], [], None, 2048),
        ([20] * 100 + [9000], [], None, 2048),
        ([3000] * 100, [], None, 4096),
        ([3000] * 100, [], 1000, 1000),
        ([10**5] * 100, [], 10**6, 16384),
        ([], [10**8], None, 2048),
        ([], [20000], None, 256),
        ([], [30] * 10**4, None, 128),
    ],
)
def test_a_row_holds_the_examples(sizes, texts, context, expected):
    import numpy as np

    from mixtune.data.store.shards import EXAMPLE

    block = np.array([(0, 0, size, 1, at >= len(sizes)) for at, size in enumerate(sizes + texts)], EXAMPLE)
    assert lengths.row_length([lengths.measure([block], False)], context).value == expected


def test_a_limit_on_a_sorted_file_takes_a_random_sample(planned, tmp_path):
    from mixtune.config.sources import InferenceData
    from mixtune.data.examples.records import read_records

    records = [{"text": f"review {n}", "label": "bad" if n < 500 else "good"} for n in range(1000)]

    def good(*more):
        source = planned(
            records, "objective=classify", "mixture.sources.data.max_examples=200", *more
        ).sources["data"]
        tags = [rows.tags(range(len(rows))).tolist() for rows in (source.train, source.holdout)]
        assert sum(map(len, tags)) == 200
        return [min(map(part.count, set(part))) / len(part) for part in tags]

    assert all(0.3 < share <= 0.5 for share in good())
    scored = read_records(InferenceData(path=str(tmp_path / "a.jsonl"), max_examples=200), "inference.data")
    assert 70 < sum(record.fields["label"] == "good" for record in scored) < 130


@pytest.mark.parametrize(("function", "is_sample"), [("listed", True), ("endless", False)])
def test_only_a_stream_that_may_be_endless_gives_its_first(
    tmp_path, tiny_model, monkeypatch, function, is_sample
):
    code = "import itertools\ndef endless():\n    return (f'line {n}' for n in itertools.count())\n"
    (tmp_path / "own_lines.py").write_text(
        code + "def listed():\n    return list(itertools.islice(endless(), 9000))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    source = [f"mixture.sources.a._target_=own_lines.{function}", "mixture.sources.a.max_examples=50"]
    config = compose(["mixture=none", *source, f"model.name={tiny_model}", f"cache_dir={tmp_path}"])
    plan = prepare.make(config, Versions())
    assert plan.choices["mixture.sources.a.shuffle"].value == is_sample
    assert (plan.sources["a"].tokens / plan.sources["a"].examples > 7) == is_sample  # Longer numbers.


@pytest.mark.parametrize(
    ("metric", "goal"),
    [
        ("eval/loss", "min"),
        ("eval/loss/accuracy", "min"),
        ("eval/accuracy/errors", "max"),
        ("predictions/wer", "min"),
        ("errors/accuracy", "max"),
        ("predictions/cut_off", "min"),
        ("benchmark/arc_easy/acc_norm", "max"),
        ("benchmark/wikitext/word_perplexity", "min"),
        ("tokens_per_second", "max"),
        ("predictions/score", None),
        ("predictions/error_free", None),
    ],
)
def test_which_end_of_a_metric_is_best(metric, goal):
    assert training.known_goal(metric) == goal
