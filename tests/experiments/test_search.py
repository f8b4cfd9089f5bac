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


def test_a_search_costs_five_runs_and_its_proxies_repeat_as_the_full_run_does(
    overrides, trainings, tiny_model, tmp_path
):
    for name, lines in {"c++": 40, "near": 900, "junk": 900}.items():
        draw, words = random.Random(name), list("0123456789+=#") if name == "junk" else WORDS
        (tmp_path / f"{name}.txt").write_text(
            "".join(" ".join(draw.choices(words, k=12)) + "\n" for _ in range(lines))
        )
        overrides += [f"mixture.sources.{name}.path={tmp_path / name}.txt"]
    overrides += ["mixture=none", "report.metric=eval/loss/c++", "mixture.sources.c++.holdout=16"]
    overrides += ["train.steps=36", "train.batch_size=4", "train.packing=false", "train.seq_len=48"]
    path = tmp_path / "search"
    result = run_search(overrides, path)

    pilot = next(run.plan["pilot"]["cost"] for run in children(path) if "pilot" in run.plan)
    assert (
        4.5 < sum(each["train"]["steps"] for each in trainings) / 36 + pilot == pytest.approx(result["cost"])
    )
    assert result["cost"] <= 5
    assert {(each["train"]["eval_part"], each["train"]["steps"], each["seed"]) for each in trainings} == {
        ("even", 6, 0),
        ("odd", 36, 1),
    }
    # A pass over the target's 24 rows is six steps in full, and one in a proxy.
    assert {(each["train"]["steps"], each["train"]["lr"]) for each in trainings} == {(36, 0.01), (6, 0.01414)}
    assert all(is_of_its_command(run.config, run.command) for run in children(path))
    names = [trial["name"] for trial in result["trials"]]
    assert names[:2] == ["adaptive", "uniform"] and "targets only" in names
    for number, trial in enumerate(result["trials"], 1):
        (proxy,) = path.glob(f"proxy_{number}-*")
        in_full = trial["weights"]["c++"] * 36 * 4 / 24
        assert RunFolder(proxy).plan()["sources"]["c++"]["epochs"] == pytest.approx(in_full, abs=0.7)
    rules = {
        trial["name"]: trial["loss"] for trial in result["trials"] if trial["name"] in result["mixtures"]
    }
    assert result["best_baseline"] == min(rules.keys() - {"adaptive"}, key=rules.get)
    mixtures = result["mixtures"]
    assert mixtures.keys() >= {"searched", "adaptive", "uniform", "proportional", "temperature 0.5"}
    assert all(bool(each["losses"]) != each.get("estimated", False) for each in mixtures.values())
    assert mixtures["searched"]["mean"] <= mixtures["adaptive"]["mean"]
    assert mixtures["searched"]["weights"]["junk"] < 0.02

    # The written mixture gives the winner's run again, and a rerun trains nothing.
    trained = len(trainings)
    assert run_search(overrides, path) == result and len(trainings) == trained
    again = [word for word in overrides if not word.startswith("mixture")]
    again += ["task=train", "mixture=best", "seed=1", "train.eval_part=odd"]
    summary = job.run(compose(again, path), RunFolder(tmp_path / "again"), ["mixtune"])
    assert summary["metrics"]["eval/loss/c++"] == pytest.approx(mixtures[result["winner"]]["mean"], abs=0.02)


def test_seeds_confirm_every_rule_within_the_sources_caps(overrides, trainings, tmp_path):
    overrides += [
        "mixture.sources.sums.weight=0",
        "mixture.sources.sums.holdout=0",
        "train.eval_sources=[sums]",
    ]
    overrides += ["mixture.sources.tickets.max_epochs=0.05", "search.seeds=2", "search.trials=4"]
    result = run_search([*overrides, "train.steps=4"], tmp_path / "search")
    assert {len(mixture["losses"]) for mixture in result["mixtures"].values()} == {2}
    full = [run for run in children(tmp_path / "search") if run.config.train.eval_part == "odd"]
    assert all(run.sources["tickets"]["epochs"] <= 0.05 and not run.realised("sums") for run in full)


def test_a_rerun_trains_nothing_and_sends_mlflow_all_that_it_lacks(
    overrides, trainings, shared_store, tmp_path
):
    experiment, path = uuid.uuid4().hex, tmp_path / "search"
    overrides += ["mixture.sources.sums.weight=0", "train.eval_sources=[sums]", "sampler=temperature"]
    overrides += ["sampler.alpha=0.1", "search.trials=4"]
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


def test_a_failed_proxy_run_stops_the_search(overrides, trainings, tiny_models, tmp_path, monkeypatch):
    overrides += [f"search.proxy_model={tiny_models('gpt2')}", "search.proxy_steps=3"]
    monkeypatch.setattr("mixtune.experiments.refine._shrunk", lambda *_: {"train.lr": 1e30})
    with pytest.raises(JobFailed, match="'proxy 1' failed"):
        run_search(overrides, tmp_path / "search")
    assert [each["model"]["name"] for each in trainings[1:]] == [str(tiny_models("gpt2"))]
    assert RunFolder(tmp_path / "search").summary()["status"] == "failed"
    (proxy,) = tmp_path.glob("search/proxy*")
    assert "finite" in RunFolder(proxy).summary()["error"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (["mixture.sources.sums.weight=0", "mixture.sources.tickets.weight=0"], "two or more sources"),
        (["search.method=regmix"], "search.method cannot be 'regmix'"),
        (["report.metric=loss"], "held-out loss"),
        (["train.eval_part=odd"], "Unset train.eval_part"),
        (["mixture.sources.sums.holdout=1"], "Raise mixture.sources.sums.holdout"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_training(wrong, message, overrides, trainings, tmp_path):
    with pytest.raises(UserError, match=message):
        run_search(overrides + wrong, tmp_path / "search")
    assert not trainings


@pytest.mark.parametrize(
    ("searched", "winner", "said"),
    [
        ([2.00, 2.01], "searched", ["beat every baseline", "after 5 of 10 steps"]),
        ([2.00], "searched", ["leads uniform by 1.0050 in the full runs, and led every rule", "one seed"]),
        ([3.01], "searched", ["trails uniform by 0.0050", "led every rule in the proxy runs"]),
        ([3.03], "uniform", ["the searched mixture is behind it by 0.0250"]),
        ([2.98, 3.01], "searched", ["Nothing clearly beat the baselines"]),
        ([3.00, 3.01], "uniform", ["Nothing beat the baseline uniform: the searched mixture ties with it"]),
        ([3.50, 3.51], "uniform", ["Nothing beat the baseline uniform", "never reached"]),
    ],
)
def test_the_verdict_is_plain(searched, winner, said, tmp_path, capsys):
    losses = {"searched": searched, "uniform": [3.0, 3.01], "proportional": [4.0, 4.01], "other": [5.0, 5.01]}
    groups = {name: Group([], {"mixture": name}) for name in losses}
    for name, group in groups.items():
        for seed, loss in enumerate(losses[name]):
            folder = start_run(tmp_path / f"{name}-{seed}", make_config(seed=seed))
            curve = [{"step": 0, "eval/loss": 3.9}, {"step": 10, "eval/loss": loss}]
            folder.metrics_file.write_text("".join(json.dumps(point) + "\n" for point in curve))
            folder.update_summary(status="finished", metrics=curve[-1])
            group.runs.append(Run(folder))
    found = search_result.Found("refine", groups, list(groups)[1:], [], 0.9, 8, leads_in_proxies=True)
    search_result.write(make_config().mixture, "eval/loss", RunFolder(tmp_path), 10, found)
    result, output = json.loads((tmp_path / "search.json").read_text()), capsys.readouterr().out
    assert (result["winner"], result["beat_baselines"]) == (winner, searched[0] == 2)
    assert all(sentence in output for sentence in said), output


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


def test_steps_to_reach_a_loss():
    curve = {0: 5.0, 10: 3.0, 20: 2.0}
    assert [search_result.steps_to_reach(curve, loss) for loss in (6, 3, 2.5, 2, 1.9)] == [
        0,
        10,
        15,
        20,
        None,
    ]
