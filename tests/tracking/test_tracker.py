import json
import subprocess
import sys
import uuid

import forked
import mlflow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name, _validate_param_name
from written_runs import (
    add_predictions,
    add_steps,
    finished_run,
    make_config,
    mlflow_runs,
    start_run,
    wait_until,
)

from mixtune.config.compose import compose
from mixtune.errors import JobFailed, UserError
from mixtune.runs.folder import RunFolder
from mixtune.tracking import names, store
from mixtune.tracking.tracker import Tracker, tracking_uri

pytestmark = pytest.mark.slow


@pytest.fixture
def tracking(shared_store):
    return {"uri": shared_store, "experiment": uuid.uuid4().hex}


def runs(tracking):
    return mlflow_runs(**tracking)


def history(tracking, run, name):
    points = store.connect(tracking["uri"]).get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def artifact(tracking, run, name, tmp_path):
    path = store.connect(tracking["uri"]).download_artifacts(run.info.run_id, name, str(tmp_path))
    with open(path, encoding="utf-8") as file:
        return file.read()


def script(body, *arguments, **options):
    """Start a process that has `config`, from the JSON of its tracking keys, and a started `folder`."""
    start = (
        "import json, os, sys, time; from written_runs import *\n"
        "from mixtune.tracking.tracker import Tracker\n"
        "config = make_config(tracking=json.loads(sys.argv[1])); folder = start_run(sys.argv[2], config)\n"
    )
    argv = [sys.executable, "-c", start + body, *map(str, arguments)]
    return forked.popen(argv, text=True, **options)


def test_the_run_folder_is_mirrored(tracking, tmp_path):
    config = make_config(tracking=tracking | {"tags": {"team": "nlp"}}, train={"lr": 0.25})
    folder = RunFolder(tmp_path / "run")
    folder.write_config(config)
    stages = [
        {"last_step": 2, "shares": {"web": 1.0, "maths": 0.0}},
        {"last_step": 4, "shares": {"web": 0.25, "maths": 0.75}},
    ]
    with Tracker(config.tracking, folder, run_name="mine"):
        wait_until(lambda: runs(tracking))
        start_run(folder.path, config, ["mixtune", "a=b c"], stages)
        add_steps(folder, range(3))
        live = wait_until(lambda: [run for run in runs(tracking) if run.data.metrics.get("loss") == 0.5])
        assert live[0].info.status == "RUNNING"
        wait_until(lambda: any("system/cpu_utilization_percentage" in r.data.metrics for r in runs(tracking)))
        folder.update_summary(metrics=add_steps(folder, [3, 4]), backend="fsdp", status="finished")
        add_predictions(folder, [{"id": 0, "output": "a\u2028b", "label": "x"}, {"id": 1, "error": "long"}])

    (run,) = runs(tracking)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "mine")
    assert folder.summary()["mlflow_run_id"] == run.info.run_id
    assert history(tracking, run, "loss") == [(step, 1 / step) for step in (1, 2, 3, 4)]
    assert history(tracking, run, "eval/loss/maths") == [(step, 3.0) for step in range(5)]
    assert history(tracking, run, "share/web/realised") == [(1, 1), (2, 1 / 2), (3, 2 / 3), (4, 1 / 2)]
    assert history(tracking, run, "share/web/planned") == [(1, 1), (2, 1), (3, 0.75), (4, 0.625)]
    assert history(tracking, run, "predictions/accuracy") == [(4, 0.5)]
    assert run.data.metrics["mfu"] == 0.25
    assert next(iter(run.data.metrics)) == "eval/loss"
    expected = {
        "train.lr": "0.25",
        "train.steps": "null",
        "source.web.tokens": "900",
        "source.web.share": "0.5",
    }
    assert expected.items() <= run.data.params.items()
    expected = {"team": "nlp", "mixtune.backend": "fsdp", "version.mlflow": mlflow.__version__}
    assert expected.items() <= run.data.tags.items()
    assert run.data.tags["mixtune.command"].startswith("mixtune 'a=b c' hydra.run.dir=")
    assert {used.dataset.name for used in run.inputs.dataset_inputs} == {"web", "maths", "predictions"}
    for name in ("config.yaml", "plan.json", "metrics.jsonl", "predictions.jsonl"):
        assert artifact(tracking, run, name, tmp_path) == (folder.path / name).read_text()
    table = store.connect(tracking["uri"]).load_table(run.info.experiment_id, "tables/predictions.json")
    assert table["output"].tolist() == ["a\u2028b", ""]
    table = store.connect(tracking["uri"]).load_table(run.info.experiment_id, "confusion/predictions.json")
    assert table.set_index("label")["answered y"].to_dict() == {"x": 1, "y": 2}


def test_a_continued_run_is_the_same_run_with_each_step_once(tracking, tmp_path):
    config = make_config(tracking=tracking, backend={"kind": "ddp"})
    folder = start_run(tmp_path, config)
    with pytest.raises(JobFailed), Tracker(config.tracking, folder):
        add_steps(folder, range(6))
        folder.update_summary(status="failed", error="rank 1 died")
        raise JobFailed
    (run,) = runs(tracking)
    assert (run.info.status, run.data.tags["mixtune.error"]) == ("FAILED", "rank 1 died")

    config.backend.kind = "fsdp"
    start_run(tmp_path, config)
    folder.metrics_file.unlink()
    with pytest.raises(KeyboardInterrupt), Tracker(config.tracking, folder):
        add_steps(folder, range(4))
        raise KeyboardInterrupt
    assert [run.info.status for run in runs(tracking)] == ["KILLED"]

    with Tracker(config.tracking, folder):
        folder.update_summary(status="finished", metrics=add_steps(folder, range(4, 9)))
    (run,) = runs(tracking)
    assert run.info.status == "FINISHED"
    assert "mixtune.error" not in run.data.tags
    assert history(tracking, run, "loss") == [(step, 1 / step) for step in range(1, 9)]
    assert history(tracking, run, "share/web/realised")[-1] == (8, 0.5)
    assert (run.data.params["backend.kind"], run.data.tags["now.backend.kind"]) == ("ddp", "fsdp")


def test_awkward_names_and_long_values_are_logged_apart(tracking, tmp_path):
    sources = ["c++", "c##", "c__", "..", "a/../b", "x" * 300, "x" * 301, "中文"]
    config = make_config(sources, tracking=tracking)
    config.mixture.sources["c++"].system = "a" * 10_000
    config.mixture.sources["c##"].system = "a" * 9_999 + "b"
    folder = finished_run(tmp_path / "run", config)
    assert Tracker(config.tracking, folder).catch_up(0)
    (run,) = runs(tracking)
    losses = [value for name, value in run.data.metrics.items() if name.startswith("eval/loss/")]
    assert sorted(losses) == [2.0 + index for index in range(len(sources))]
    assert len({value for value in run.data.params.values() if value.startswith("aaaa")}) == 2
    assert len(run.inputs.dataset_inputs) == len(sources)
    assert "a" * 10_000 in artifact(tracking, run, "config.yaml", tmp_path)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.text() | st.text("./_+a\n", max_size=5), min_size=2, max_size=2, unique=True))
def test_any_two_sources_get_two_valid_names(sources):
    metrics = {names.mlflow_name(f"eval/loss/{source}") for source in sources}
    params = names.flatten({"sources": {source: {"path": 1} for source in sources}})
    assert len(metrics) == len(params) == 2
    for metric, param in zip(metrics, params, strict=True):
        _validate_metric_name(metric)
        _validate_param_name(param)


def test_four_jobs_start_on_a_new_database(tmp_path):
    tracking = {"uri": f"sqlite:///{tmp_path}/new/mlflow.db", "experiment": "together"}
    body = "with Tracker(config.tracking, folder): add_steps(folder, range(50))"
    jobs = [
        script(body, json.dumps(tracking), tmp_path / str(job), stderr=subprocess.PIPE) for job in range(4)
    ]
    assert [job.communicate()[1] for job in jobs] == [""] * 4
    logged = runs(tracking)
    assert [(run.info.status, len(history(tracking, run, "loss"))) for run in logged] == [
        ("FINISHED", 49)
    ] * 4
    assert all(run.info.artifact_uri.startswith(str(tmp_path / "new")) for run in logged)


def test_a_job_killed_outright_is_not_left_running(tracking, tmp_path):
    body = (
        "with folder.claim(), Tracker(config.tracking, folder): add_steps(folder, range(3)); time.sleep(300)"
    )
    with script(body, json.dumps(tracking), tmp_path) as job:
        try:
            wait_until(lambda: runs(tracking))
        finally:
            job.kill()
    wait_until(
        lambda: (
            [(run.info.status, run.data.metrics.get("loss")) for run in runs(tracking)] == [("KILLED", 0.5)]
        )
    )


def test_an_unusable_store_is_one_notice_and_a_later_command_catches_up(tracking, tmp_path, capsys):
    (tmp_path / "broken.db").write_text("not a database" * 100)
    config = make_config(tracking={"uri": f"sqlite:///{tmp_path}/broken.db", "patience": 0})
    folder = start_run(tmp_path / "run", config)
    with Tracker(config.tracking, folder):
        add_steps(folder, range(3))
    assert "lacks part of this run" in capsys.readouterr().err
    assert "mlflow_run_id" not in folder.summary()

    with Tracker(make_config(tracking=tracking).tracking, folder):
        pass
    (run,) = runs(tracking)
    assert history(tracking, run, "loss") == [(1, 1.0), (2, 0.5)]


def test_the_store_is_the_key_else_the_environment_else_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tracking_uri(compose().tracking) == f"sqlite:///{tmp_path}/outputs/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:5000")
    assert tracking_uri(compose().tracking) == "http://127.0.0.1:5000"
    assert tracking_uri(compose(["tracking.uri=sqlite:///a.db"]).tracking) == f"sqlite:///{tmp_path}/a.db"
    with pytest.raises(UserError, match=r"tracking\.uri.*sqlite:///"):
        compose(["tracking.uri=./mlruns"])


def test_many_sources_log_few_rows_and_end_on_their_true_shares(tracking, tmp_path):
    sources = [f"s{index}" for index in range(40)]
    config = make_config(sources, tracking=tracking)
    folder = start_run(tmp_path, config)
    with folder.metrics_file.open("w") as file:
        for step in range(1, 101):
            losses = {f"loss/{name}": step for name in sources}
            file.write(json.dumps({"step": step, "loss": step, **losses, "rows": {f"s{step % 4}": 1}}) + "\n")
    for _ in range(2):
        assert Tracker(config.tracking, folder).catch_up(0)
    (run,) = runs(tracking)
    assert len(history(tracking, run, "loss")) == 100
    assert history(tracking, run, "loss/s7") == [(1, 1), (40, 40), (80, 80)]
    assert history(tracking, run, "share/s1/realised") == [(40, 0.25), (80, 0.25), (100, 0.25)]
    assert {key for key in run.data.params if ".s7." in key} == {"mixture.sources.s7.path", "source.s7.share"}


def test_steps_around_nul_bytes_are_logged(tracking, tmp_path):
    config = make_config(tracking=tracking)
    folder = start_run(tmp_path, config)
    for steps, damage in (([0, 1], bytes(50)), ([2], b'{"st\xff\n'), ([3], bytes(50))):
        add_steps(folder, steps)
        folder.metrics_file.write_bytes(folder.metrics_file.read_bytes() + damage)
    assert Tracker(config.tracking, folder).catch_up(0)
    assert history(tracking, *runs(tracking), "loss") == [(step, 1 / step) for step in (1, 2, 3)]


def test_a_damaged_link_to_mlflow_is_named(tracking, tmp_path, capsys):
    config = make_config(tracking=tracking)
    folder = finished_run(tmp_path, config)
    (tmp_path / ".tracking.json").write_text('{"format_version": 1}')
    assert not Tracker(config.tracking, folder).catch_up(60)
    assert ".tracking.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("uri", "advice"),
    [
        ("databricks://work", "tracking.experiment=/Users/<your user name>/mixtune"),
        ("arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/a", ".[sagemaker-mlflow]"),
    ],
)
def test_what_a_managed_mlflow_needs_is_said_at_the_start(tmp_path, capsys, monkeypatch, uri, advice):
    monkeypatch.setitem(sys.modules, "sagemaker_mlflow", None)
    monkeypatch.setattr(Tracker, "_sync", lambda *_: pytest.fail("it was contacted"))
    with Tracker(make_config(tracking={"uri": uri}).tracking, RunFolder(tmp_path)):
        assert advice in capsys.readouterr().err


def test_the_selected_steps_metrics_stand_beside_the_curves(tracking, tmp_path):
    folder = start_run(tmp_path, config := make_config(tracking=tracking))
    with Tracker(config.tracking, folder):
        best = add_steps(folder, [0, 1], loss=1.0)
        add_steps(folder, [2], loss=3.0)
        folder.update_summary(selected_step=1, metrics=best | {"step": 1})
    metrics = runs(tracking)[0].data.metrics
    assert [metrics[name] for name in ("eval/loss", "selected/eval/loss", "selected/step")] == [3, 1, 1]
