"""Inference as one stage of a run folder, and as one job of a sweep."""

import shutil
from types import SimpleNamespace

import pytest
from written_runs import finished_run, make_config, mlflow_runs

from mixtune import files
from mixtune.config.tasks import Report
from mixtune.data.prepare import Versions
from mixtune.errors import JobFailed
from mixtune.experiments import children
from mixtune.report import output
from mixtune.runs.folder import RunFolder
from mixtune.tasks import job, train

pytestmark = pytest.mark.usefixtures("workers")
UNTRACKED = {"tracking": {"kind": "none"}}


def trained(scoring, **sections):
    config = make_config(model={"name": str(scoring.model)}, **sections)
    folder = finished_run(scoring.folder.path, config)
    files.write_json(
        folder.training_file,
        {"format_version": 1, "config": config.to_dict(), "id": "a", "fingerprints": {}, "stages": []},
    )
    folder.update_summary(stages={"train": {"status": "finished"}})
    shutil.copytree(scoring.model, folder.model)
    return folder


def test_a_failed_inference_leaves_the_training_finished_and_ranked(scoring, shared_store, tmp_path, capsys):
    tracking = {"uri": shared_store, "experiment": "stages"}
    folder = trained(scoring, tracking=tracking)
    with pytest.raises(JobFailed, match="12 of 12"):
        job.run(scoring.config(max_new_tokens=510), folder, ["mixtune"])
    summary = folder.summary()
    assert (summary["status"], summary.get("error")) == ("finished", None)
    assert summary["stages"]["inference/predictions"]["status"] == "failed"
    (run,) = mlflow_runs(**tracking)
    assert (run.info.status, run.data.tags["mixtune.stage.inference/predictions"]) == ("FINISHED", "failed")
    capsys.readouterr()
    output.write(Report(), [folder.path], RunFolder(tmp_path / "out"))
    printed = capsys.readouterr().out
    assert "2.0000" in printed and "run is ranked without inference/predictions: failed (12 of 12" in printed


def test_an_inference_finishes_a_run_only_if_nothing_else_is_owed(scoring):
    folder = trained(scoring, **UNTRACKED)
    folder.update_summary(status="failed", error="no", stages={"inference/predictions": {"status": "failed"}})
    assert job.run(scoring.config(name="other"), folder, ["mixtune"])["status"] == "failed"
    assert job.run(scoring.config(), folder, ["mixtune"])["status"] == "finished"

    shutil.rmtree(folder.model)
    folder.update_summary(status="interrupted", stages={"train": {"status": "interrupted"}})
    config = scoring.config(name="base", model=str(scoring.model))
    assert job.run(config, folder, ["mixtune"])["status"] == "interrupted"


def test_a_finished_training_keeps_its_result_when_its_last_metrics_are_lost(scoring):
    folder = trained(scoring, **UNTRACKED)
    folder.update_summary(metrics={"step": 5, "eval/loss": 1.5})  # The file ends at step 4.
    train.run(
        SimpleNamespace(config=folder.read_config(), sources={}, schedule=None, versions=Versions()), folder
    )
    assert folder.summary()["metrics"]["eval/loss"] == 1.5


@pytest.fixture
def child(scoring, tmp_path):
    parent = RunFolder(tmp_path / "sweep")
    parent.path.mkdir()

    def run(**settings):
        scoring.folder = children.run_child(
            parent, "job", scoring.config(top=UNTRACKED, **settings), ["mixtune"]
        )
        return scoring.folder.path

    return run


def test_a_sweep_with_another_model_to_score_is_a_new_job(scoring, child, adapter, workers):
    first = child(model=str(scoring.model))
    assert child(model=str(adapter[1])) != first
    assert scoring.outputs() == scoring.stock(adapter[1]) != scoring.stock()
    assert child(model=str(scoring.model), batch_tokens=900) == first and len(workers) == 2


def test_a_finished_job_does_what_a_free_key_newly_asks_for(scoring, child, workers, capsys):
    scoring.records[3]["text"] = "x " * 600
    scoring.write(scoring.records)
    first = child(max_errors=1)
    assert child(max_errors=1, retry_errors=True) == first and len(workers) == 2
    assert child() == first and scoring.folder.summary()["status"] == "failed"
    child(max_errors=1)
    scoring.write(scoring.records[::-1])
    capsys.readouterr()
    child(max_errors=1)
    assert "its records changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["summary.json", "config.yaml"])
def test_a_sweep_writes_a_jobs_damaged_file_anew(scoring, child, workers, capsys, name):
    path, metrics = child() / name, scoring.folder.summary()["metrics"]
    path.write_bytes(bytes(100))
    child()
    assert f"{path} is damaged" in capsys.readouterr().err
    assert (
        scoring.folder.summary()["metrics"] == metrics and scoring.folder.read_config() and len(workers) == 1
    )
