import json
import random
import uuid

import pytest
from training_runs import WORDS
from written_runs import is_of_its_command, make_config, mlflow_runs, start_run

from mixtune.config.compose import compose
from mixtune.errors import JobFailed, UserError
from mixtune.experiments import search, search_result
from mixtune.imports import load_target
from mixtune.launch import local
from mixtune.report.groups import Group
from mixtune.report.runs import Run
from mixtune.runs.folder import RunFolder
from mixtune.tasks import job

pytestmark = pytest.mark.slow


@pytest.fixture
def overrides(tiny_model, tmp_path):
    return [
        "task=search",
        f"model.name={tiny_model}",
        f"cache_dir={tmp_path / 'cache'}",
        *["train.seq_len=128", "train.steps=8", "train.batch_size=8", "train.lr=0.01"],
        "train.precision=fp32",  # At this size bf16 is slower, as it compiles a kernel for each shape.
        "tracking=none",
    ]


@pytest.fixture
def trainings(monkeypatch):
    """Train for real but in this process, which saves a dozen start-ups. Lists the jobs trained."""
    jobs = []

    def run_here(target, job, processes):
        jobs.append(job.config.to_dict())
        load_target(target, "target")(job)

    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(local, "run_ranks", run_here)
    monkeypatch.setattr(local, "preload", lambda modules: None)
    return jobs


def run_search(overrides, path):
    search.run(compose(overrides), RunFolder(path), ["mixtune", *overrides, f"hydra.run.dir={path}"])
    return json.loads((path / "search.json").read_text())


def children(path):
    return [Run(RunFolder(file.parent)) for file in path.glob("*/summary.json")]


def test_a_search_trains_each_distinct_mixture_and_writes_the_best(overrides, trainings, tmp_path):
    for name, lines in {"c++": 40, "near": 900, "junk": 900}.items():
        draw, words = random.Random(name), list("0123456789+=#") if name == "junk" else WORDS
        (tmp_path / f"{name}.txt").write_text(
            "".join(" ".join(draw.choices(words, k=12)) + "\n" for _ in range(lines))
        )
        overrides += [f"mixture.sources.{name}.path={tmp_path / name}.txt"]
    overrides += ["mixture=none", "report.metric=eval/loss/c++", "mixture.sources.c++.holdout=16"]
    overrides += ["train.steps=36", "train.batch_size=4", "train.packing=false", "train.seq_len=48"]
    path = tmp_path / "search"
    mixtures = (result := run_search(overrides, path))["mixtures"]

    assert mixtures.keys() == {"adaptive", "uniform", "proportional", "temperature 0.5", "targets only"}
    assert len(trainings) == 5 and all(is_of_its_command(run.config, run.command) for run in children(path))
    losses = sorted(run.folder.summary()["metrics"]["eval/loss/c++"] for run in children(path))
    assert [each["mean"] for each in mixtures.values()] == losses and result["winner"] == next(iter(mixtures))
    assert mixtures["adaptive"]["weights"]["junk"] < 0.02

    # The written mixture gives the winner's run again, and a rerun trains nothing.
    assert run_search(overrides, path) == result and len(trainings) == 5
    again = [word for word in overrides if not word.startswith("mixture")]
    summary = job.run(
        compose([*again, "task=train", "mixture=best"], path), RunFolder(tmp_path / "again"), ["mixtune"]
    )
    assert summary["metrics"]["eval/loss/c++"] == pytest.approx(losses[0], abs=0.02)


def test_seeds_repeat_every_mixture_within_the_sources_caps(overrides, trainings, tmp_path):
    overrides += [
        "mixture.sources.sums.weight=0",
        "mixture.sources.sums.holdout=0",
        "train.eval_sources=[sums]",
    ]
    overrides += ["mixture.sources.tickets.max_epochs=0.05", "search.seeds=2"]
    result = run_search([*overrides, "train.steps=4"], tmp_path / "search")
    assert {len(mixture["losses"]) for mixture in result["mixtures"].values()} == {2}
    full = children(tmp_path / "search")
    assert all(run.sources["tickets"]["epochs"] <= 0.05 and not run.realised("sums") for run in full)


def test_a_rerun_trains_nothing_and_sends_mlflow_all_that_it_lacks(
    overrides, trainings, shared_store, tmp_path
):
    experiment, path = uuid.uuid4().hex, tmp_path / "search"
    overrides += ["mixture.sources.sums.weight=0", "train.eval_sources=[sums]", "sampler=temperature"]
    overrides += ["sampler.alpha=0.1"]
    result, count = run_search(overrides, path), len(trainings)
    assert all(
        run.realised("sums") == 0 and is_of_its_command(run.config, run.command) for run in children(path)
    )
    tracking = ["tracking=mlflow", f"tracking.uri={shared_store}", f"tracking.experiment={experiment}"]
    assert run_search([word for word in overrides if word != "tracking=none"] + tracking, path) == result
    assert len(trainings) == count
    logged = mlflow_runs(shared_store, experiment)
    parent = RunFolder(path).summary()["mlflow_run_id"]
    assert (
        [run.data.tags.get("mlflow.parentRunId") for run in logged].count(parent) == count == len(logged) - 1
    )
    assert {run.info.status for run in logged} == {"FINISHED"}
    with pytest.raises(UserError, match="source 'sums' has other tokens"):
        run_search([*overrides, "mixture.sources.sums.holdout=20"], path)


def test_a_failed_run_stops_the_search(overrides, trainings, tmp_path):
    with pytest.raises(JobFailed, match="'adaptive' failed"):
        run_search([*overrides, "train.lr=1e30"], tmp_path / "search")
    assert RunFolder(tmp_path / "search").summary()["status"] == "failed"
    (failed,) = tmp_path.glob("search/adaptive*")
    assert "finite" in RunFolder(failed).summary()["error"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (["mixture.sources.sums.weight=0", "mixture.sources.tickets.weight=0"], "two or more sources"),
        (["search.trials=4"], "search.trials"),
        (["report.metric=loss"], "a measure of the holdouts"),
        (
            ["mixture.sources.sums.holdout=0", "train.eval_sources=[sums]"],
            "Raise mixture.sources.sums.holdout",
        ),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_training(wrong, message, overrides, trainings, tmp_path):
    with pytest.raises(UserError, match=message):
        run_search(overrides + wrong, tmp_path / "search")
    assert not trainings


@pytest.mark.parametrize(
    ("searched", "winner", "said"),
    [
        ([2.00, 2.01], "adaptive", "leads the best rule, uniform, by 1.0000. That is beyond the noise"),
        ([2.00], "adaptive", "by 1.0050. That is one seed"),
        ([2.98, 3.01], "adaptive", "by 0.0100. That is within the noise"),
        ([3.50, 3.51], "uniform", "trails the best rule, uniform, by 0.5000"),
    ],
)
def test_the_verdict_is_plain(searched, winner, said, tmp_path, capsys):
    losses = {"adaptive": searched, "uniform": [3.0, 3.01], "proportional": [4.0, 4.01]}
    groups = {name: Group([], {"mixture": name}) for name in losses}
    for name, group in groups.items():
        for seed, loss in enumerate(losses[name]):
            folder = start_run(tmp_path / f"{name}-{seed}", make_config(seed=seed))
            curve = [{"step": 0, "eval/loss": 3.9}, {"step": 10, "eval/loss": loss}]
            folder.metrics_file.write_text("".join(json.dumps(point) + "\n" for point in curve))
            folder.update_summary(status="finished", metrics=curve[-1])
            group.runs.append(Run(folder))
    search_result.write(make_config().mixture, "eval/loss", RunFolder(tmp_path), groups)
    result, output = json.loads((tmp_path / "search.json").read_text()), capsys.readouterr().out
    assert (result["winner"], result["beat_baselines"]) == (winner, "beyond" in said)
    assert said in " ".join(output.split())


def test_the_written_mixture_keeps_text_as_it_was(tmp_path):
    config = make_config(["no", "c++"])
    config.mixture.sources["no"].text = "It costs ${price}: {{ok}}\n007"
    config.mixture.sources["no"].values = {"price": {"0": "No", "007": "1.50"}}
    (tmp_path / "mixture").mkdir()
    (tmp_path / "mixture/best.yaml").write_text(
        search_result.mixture_yaml(config.mixture, {"no": 1e-06, "c++": 1}, "x")
    )
    config.mixture.sources["no"].weight, config.mixture.sources["c++"].weight = 1e-06, 1
    assert compose(["mixture=best"], tmp_path).mixture == config.mixture
