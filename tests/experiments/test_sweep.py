import os
import shlex
import signal
import socket
import uuid

import pytest
import yaml
from written_runs import finished_run, is_of_its_command, make_config, mlflow_runs, wait_until

from mixtune.errors import UserError
from mixtune.experiments import children, sweep
from mixtune.experiments.children import folder_digest, identity
from mixtune.runs.folder import RunFolder

pytestmark = pytest.mark.slow

SHORT = ["task=train", "train.steps=2", "hydra.sweep.dir=sweep"]


@pytest.fixture
def experiment():
    return uuid.uuid4().hex


def family(store, experiment):
    """The one parent run, and its children by name."""
    runs = mlflow_runs(store, experiment)
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    named = {
        run.info.run_name: run
        for run in runs
        if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    }
    assert len(named) == len(runs) - 1
    return parent, named


def statuses(runs):
    return {name: run.info.status for name, run in runs.items()}


def trained(tmp_path):
    """When each job last wrote a metric."""
    return {file.parent: file.stat().st_mtime_ns for file in tmp_path.glob("sweep/*/metrics.jsonl")}


def test_two_values_on_two_ranks_then_a_larger_grid(mixtune, shared_store, experiment, tmp_path):
    common = ["-m", *SHORT, f"tracking.experiment={experiment}", "backend.processes=2", "sampler=temperature"]
    output = mixtune(*common, "backend=fsdp", "sampler.alpha=0,1")
    parent, runs = family(shared_store, experiment)
    assert statuses(runs) == {"sampler.alpha=0": "FINISHED", "sampler.alpha=1": "FINISHED"}
    assert parent.info.status == "FINISHED"
    assert [run.data.tags["mixtune.world_size"] for run in runs.values()] == ["2", "2"]
    first = trained(tmp_path)
    assert len(first) == 2
    winner = min(runs, key=lambda name: runs[name].data.metrics["eval/loss"])
    named = parent.data.tags["mixtune.winner.name"]
    assert f"Lowest eval/loss: {named}.\n" in output and named == f"{winner}.0"

    # A key that cannot alter a result makes no job new.
    mixtune(*common, "backend=single,fsdp", "sampler.alpha=1", "train.micro_batch_size=1")
    assert first.items() < trained(tmp_path).items()
    (added,) = trained(tmp_path).keys() - first.keys()
    _, runs = family(shared_store, experiment)
    assert set(runs) == {"sampler.alpha=0", "backend=fsdp", "backend=single"}
    logged = [{name for name in run.data.metrics if not name.startswith("system/")} for run in runs.values()]
    assert {"eval/loss", "loss", "share/sums/planned", "share/sums/realised"} <= set.intersection(*logged)
    shared = [{name for name in run.data.params if not name.startswith("backend.")} for run in runs.values()]
    assert shared[0] == shared[1] == shared[2]
    assert len((tmp_path / "sweep/report.csv").read_text().splitlines()) == 1 + 3
    plan = yaml.safe_load((added / "plan.json").read_text())
    assert all(source["cached"] for source in plan["sources"].values())
    folder = RunFolder(added)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        assert is_of_its_command(folder.read_config(), folder.summary()["command"])


def test_failed_jobs_are_marked_and_the_rest_go_on(mixtune, shared_store, experiment, tmp_path):
    output = mixtune("-m", *SHORT, f"tracking.experiment={experiment}", "train.lr=-1,1e30,0.001", ok=False)
    parent, runs = family(shared_store, experiment)
    assert sorted(statuses(runs).items()) == [
        ("train.lr=-1", "FAILED"),
        ("train.lr=0.001", "FINISHED"),
        ("train.lr=1e+30", "FAILED"),
    ]
    assert "train.lr must be at least 0" in runs["train.lr=-1"].data.tags["mixtune.error"]
    assert parent.info.status == "FAILED"
    assert "2 of 3 jobs failed" in output
    assert "Traceback" not in output
    assert (tmp_path / "sweep/report.html").exists()

    # Jobs that are no longer in the grid do not fail it.
    assert "finished already" in mixtune("-m", *SHORT, "tracking=none", "train.lr=0.001")


def test_ctrl_c_stops_the_sweep_and_prints_how_to_continue(mixtune, shared_store, experiment, tmp_path):
    arguments = ["-m", "task=train", "train.steps=100000", "train.compile=false", "seed=0,1"]
    with mixtune.start(*arguments, f"tracking.experiment={experiment}") as process:
        try:
            (file,) = wait_until(lambda: list(tmp_path.glob("outputs/*/*/metrics.jsonl")))
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate(timeout=180)
        finally:
            process.kill()
    assert process.returncode == 130
    parent, runs = family(shared_store, experiment)
    assert (parent.info.status, statuses(runs)) == ("KILLED", {"seed=0": "KILLED"})
    command = shlex.split(output.rpartition("To continue this sweep: ")[2])
    assert {"--multirun", "seed=0,1", f"hydra.sweep.dir={file.parents[1]}"} <= set(command)


def test_optuna_in_parallel_finds_the_best_trial_and_a_rerun_repeats_none(
    mixtune, shared_store, experiment, tmp_path
):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    arguments = ["-m", *SHORT, "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=2"]
    arguments += ["mixture.sources.sums.weight=interval(0.1,9.0)", "train.batch_size=8"]
    arguments += ["report.metric=eval/loss/sums", "report.goal=max", f"tracking.experiment={experiment}"]
    mixtune(*arguments, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    _, runs = family(shared_store, experiment)
    assert list(statuses(runs).values()) == ["FINISHED"] * 2
    losses = [run.data.metrics["eval/loss/sums"] for run in runs.values()]
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())["best_value"]
    assert best == max(losses) > min(losses)
    plans = [yaml.safe_load((folder / "plan.json").read_text())["sources"] for folder in trained(tmp_path)]
    for source in plans[0]:
        assert sorted(plan[source]["cached"] for plan in plans) == [False, True]

    before = trained(tmp_path)
    assert mixtune(*arguments, "tracking=none").count("finished already") == 2
    assert trained(tmp_path) == before


def test_optuna_with_every_trial_failed_says_so(mixtune):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    arguments = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "train.lr=interval(-2.0,-1.0)"]
    output = mixtune("-m", *SHORT, *arguments, "tracking=none", ok=False)
    assert "3 of 3 jobs failed" in output
    assert "Traceback" not in output


def test_a_sweep_goes_on_without_mlflow_and_stores_no_password(mixtune, tmp_path):
    data = tmp_path / "data.txt"
    data.write_text("".join(f"line {number}\n" for number in range(40)))
    arguments = ["-m", *SHORT, "mixture=file", "mixture.sources.data.path=data.txt", "train.seq_len=32"]
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        uri = f"http://me:url-secret-1234@127.0.0.1:{refusing.getsockname()[1]}"
        environment = {**os.environ, "MLFLOW_TRACKING_URI": uri}
        output = mixtune(*arguments, "tracking.uri=null", "tracking.patience=0", env=environment)
    assert "lacks part of this run" in output
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"secret-1234" not in stored + output.encode()

    data.write_text("".join(f"another line {number}\n" for number in range(40)))
    assert "its data or the tokenizer changed" in mixtune(*arguments, "tracking=none")


@pytest.mark.parametrize(
    ("override", "message"),
    [("tracking.experiment=a,b", "cannot be swept"), ("task=search", "cannot be part of a sweep")],
)
def test_what_cannot_be_swept_is_refused_before_anything_is_written(override, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        sweep.run([override, "seed=0,1"])
    assert not list(tmp_path.iterdir())


def test_a_job_is_known_by_what_it_would_find():
    plain = identity(make_config())
    assert identity(make_config(seed=0, cache_dir="/x", train={"micro_batch_size": 1})) == plain
    assert identity(make_config(train={"micro_batch_size": 1}), ["train.micro_batch_size"]) != plain
    assert identity(make_config(launcher={"kind": "ray"}), ["launcher"]) != plain
    moved = make_config()
    moved.mixture.sources["web"].path = "/other.txt"
    others = [
        make_config(seed=1),
        make_config(backend={"kind": "fsdp"}),
        make_config(["maths", "web"]),
        moved,
    ]
    assert len({plain, *map(identity, others)}) == 5


@pytest.mark.parametrize(
    "sections",
    [
        {"inference": {"model": "org/a"}},
        {"inference": {"image": "other"}},
        {"inference": {"instance_type": "ml.c5.xlarge"}},
        {"inference": {"environment": {"OPTION_QUANTIZE": "fp8"}}},
        {"inference": {"endpoint_url": "http://127.0.0.1:1"}},
        {"model": {"name": "some/model", "trust_remote_code": True}},
        {"mixture": {"sources": {"web": {"path": "/data/0.txt", "eval_path": "/data/test.txt"}}}},
    ],
    ids=str,
)
def test_a_key_that_a_continued_run_may_change_can_still_make_a_job_new(sections):
    plain = {"inference": {"kind": "sagemaker"}}
    changed = sections | {"inference": plain["inference"] | sections.get("inference", {})}
    assert identity(make_config(["web"], **changed)) != identity(make_config(["web"], **plain))


def test_a_job_of_the_first_release_is_found_by_its_config(tmp_path, monkeypatch):
    monkeypatch.setattr("mixtune.tasks.job.run", lambda *_: None)
    configs = [make_config(task="train", inference={"model": name}) for name in ("org/a", "org/b", None)]
    RunFolder(tmp_path).update_summary(format_version=1)
    old = finished_run(tmp_path / "job-f6cb23c41485", configs[0])  # As that release named all three.
    found = [children.run_child(RunFolder(tmp_path), "job", config, ["mixtune"]).path for config in configs]
    assert found[0] == old.path and len(set(found)) == 3


def test_an_old_job_is_found_whatever_order_its_release_hashed_the_keys_in(tmp_path):
    config = make_config(task="train", sampler={"kind": "temperature", "alpha": 0.5}, seed=3)
    RunFolder(tmp_path).update_summary(format_version=1)
    finished_run(tmp_path / "job-0123456789ab", config)
    assert folder_digest(RunFolder(tmp_path), config, ()) == "0123456789ab"


def test_job_folders_are_safe_and_short_whatever_the_values(tmp_path):
    parent = RunFolder(tmp_path)
    for value in ["../../up", "/abs", "x" * 500, "x" * 501, "日本語", "a\nb", ".."]:
        children.refuse_child(parent, value, ["mixtune", value], UserError("no"))
    folders = [folder.path for _, folder in children.jobs(parent)]
    assert len(set(folders)) == 7
    assert all(path.resolve().parent == tmp_path and len(path.name) < 120 for path in folders)
