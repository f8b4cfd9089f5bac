"""A score says how many of its records training had, and leads with the others."""

import json
import random
import shutil
import statistics

import planted
import pytest
import yaml
from support import Command, read_jsonl, write_jsonl

from mixtune.config.compose import compose
from mixtune.config.training import Train
from mixtune.runs.folder import RunFolder
from mixtune.runs.seen import Training
from mixtune.tasks import prepare
from mixtune.training.best_step import BestStep

LEAKED = set(range(0, 40, 3))
SCORE = [
    "inference.data.path=test.jsonl",
    "inference.data.label=completion",
    "inference.choices=[positive,negative]",
]
TRAIN = ["mixture=file", "mixture.sources.data.path=train.jsonl", "train.steps=2", "tracking=none"]


def written(path, pairs):
    return write_jsonl(path, [{"prompt": f"Is this review good? {a}", "completion": b} for a, b in pairs])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model, shared_store, shared_data):
    """A run on reviews, among which are retyped copies of the test's records `LEAKED`."""
    folder, chance = tmp_path_factory.mktemp("seen"), random.Random(0)
    pairs = [x for x in planted.distinct(planted.real(shared_data, "reviews")) if len(x[0]) > 40]
    written(folder / "test.jsonl", pairs[:40])
    written(folder / "train.jsonl", pairs[40:140] + [planted.retyped(pairs[at], chance) for at in LEAKED])
    written(folder / "more.jsonl", pairs[140:170] + pairs[1:3])
    command = Command(folder, tiny_model, shared_store)
    printed = command(
        *TRAIN, *SCORE, "mixture.sources.data.holdout=0", "train.score_every=2", "hydra.run.dir=out"
    )
    return command, printed


def seen_in(file):
    return {line["id"] for line in read_jsonl(file) if line.get("seen")}


def test_the_score_of_the_rest_leads(trained):
    command, printed = trained
    run = RunFolder(command.folder / "out")
    metrics = run.summary()["metrics"]
    for name in ("predictions_before", "predictions"):
        lines = read_jsonl(run.path / f"{name}.jsonl")
        assert seen_in(run.path / f"{name}.jsonl") == LEAKED and metrics[f"{name}/seen"] == len(LEAKED)
        honest = statistics.fmean(line["correct"] for line in lines if line["id"] not in LEAKED)
        assert metrics[f"{name}/accuracy_unseen"] == pytest.approx(honest)
        assert metrics[f"{name}/accuracy"] == pytest.approx(statistics.fmean(x["correct"] for x in lines))
    assert run.metrics()[-1]["predictions/accuracy_unseen"] == pytest.approx(honest)
    assert printed.index(f"predictions: on the other 26: accuracy {honest:.1%}") < printed.index(
        "predictions: with"
    )
    assert "Training saw 14 of the 40 records; these scores are those of the others." in printed
    report = command("task=report", "report.runs=out", "hydra.run.dir=report")
    assert "predictions/accuracy_unseen" in report and "Training saw up to 14" in report


def test_the_training_file_is_all_seen_even_when_the_cache_is_gone(trained):
    command, _ = trained
    arguments = ["task=infer", *SCORE, "inference.data.path=train.jsonl", "tracking=none", "cache_dir=fresh"]
    shutil.rmtree(command.folder / "cache")
    printed = command(*arguments, "inference.model=out", "hydra.run.dir=all")
    metrics = RunFolder(command.folder / "all").summary()["metrics"]
    assert "training saw all 114 records" in printed
    assert metrics["predictions/seen"] == 114 and "predictions/accuracy_unseen" not in metrics


def test_what_an_earlier_training_saw_counts_and_what_is_unknown_is_said(trained):
    command, _ = trained
    more = [*TRAIN, *SCORE, "mixture.sources.data.path=more.jsonl", "mixture.sources.data.holdout=0"]
    command(*more, "model.name=out/model", "inference.baseline=false", "hydra.run.dir=next")
    assert seen_in(command.folder / "next" / "predictions.jsonl") == LEAKED | {1, 2}
    shutil.rmtree(command.folder / "cache")
    written(command.folder / "more.jsonl", [("Another file.", "positive")])
    printed = command("task=infer", *SCORE, "inference.name=later", "tracking=none", "hydra.run.dir=next")
    assert (
        "it is not known how many of these records training saw" in printed and "has changed since" in printed
    )
    assert "later/seen" not in RunFolder(command.folder / "next").summary()["metrics"]


@pytest.mark.slow
def test_a_benchmark_and_its_group_are_split_too(trained):
    command, _ = trained
    (tasks := command.folder / "tasks").mkdir()
    for name, file in (("leaked", "test.jsonl"), ("learnt", "train.jsonl")):
        files = {
            "data_files": {"test": str(command.folder / file)},
            "cache_dir": str(command.folder / "sets"),
        }
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        task |= {
            "output_type": "multiple_choice",
            "doc_to_text": "Q: {{prompt}}\nA:",
            "doc_to_target": "completion",
        }
        task |= {"doc_to_choice": ["negative", "positive"], "metric_list": [{"metric": "acc"}]}
        (tasks / f"{name}.yaml").write_text(yaml.safe_dump(task))
    group = {"group": "both", "task": ["leaked", "learnt"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tasks / "both.yaml").write_text(yaml.safe_dump(group))
    asked = ["benchmark.include_path=tasks", "benchmark.tasks=[both]", "benchmark.num_fewshot=1"]
    printed = command("task=benchmark", *asked, "tracking=none", "hydra.run.dir=out")
    metrics, lines = RunFolder(command.folder / "out").summary()["metrics"], "out/benchmark/leaked.jsonl"
    assert seen_in(command.folder / lines) == LEAKED and "learnt: training saw all 114" in printed
    honest = statistics.fmean(
        x["scores"]["acc"] for x in read_jsonl(command.folder / lines) if "seen" not in x
    )
    assert (
        metrics["benchmark/leaked/acc_unseen"]
        == metrics["benchmark/both/acc_unseen"]
        == pytest.approx(honest)
    )
    assert metrics["benchmark/both/seen"] == 128 and "benchmark/learnt/acc_unseen" not in metrics
    command("task=audit", *TRAIN[:2], *asked, "audit.sample=0", "hydra.run.dir=audit")
    findings = json.loads((command.folder / "audit" / "audit.json").read_text())["findings"]
    (leak,) = (finding for finding in findings if finding["other"] == "benchmark/leaked")
    assert leak["records"] == list(range(100, 114)) and set(leak["matches"]) == LEAKED


def test_every_turn_of_the_rows_that_are_used_counts(tmp_path, tiny_model):
    asked = [f"Capital of {name}?" for name in ("France", "Peru", "Kenya", "Japan", "Chile", "Ghana")]
    turns = [[{"role": "user", "content": x}, {"role": "assistant", "content": "I forget."}] for x in asked]
    write_jsonl(tmp_path / "a.jsonl", [{"messages": turns[at] + turns[at + 1]} for at in (0, 2)])
    given = [
        f"mixture.sources.data.path={tmp_path / 'a.jsonl'}",
        f"model.name={tiny_model}",
        "train.packing=false",
    ]
    for subset, count in ((1, 4), (0.5, 2)):
        config = compose(
            ["mixture=file", *given, f"cache_dir={tmp_path / 'cache'}", f"train.subset={subset}"]
        )
        (run := RunFolder(tmp_path / str(count))).write_config(config)
        prepare.prepare_and_plan(config, run)
        seen = Training(run.path, config.model, config.cache_dir).seen(turn[:1] for turn in turns)
        assert len(seen) == count and max(seen) < 4


def test_the_best_step_is_not_the_one_that_memorised_most():
    best = BestStep(Train(select="best", select_by="predictions/accuracy"))
    for step, every, unseen in ((1, 0.7, 0.65), (2, 0.9, 0.6)):
        scores = {"accuracy": every, "accuracy_unseen": unseen, "seen": 50}
        best.compare({"step": step} | {f"predictions/{name}": value for name, value in scores.items()})
    assert best.selected == 1
