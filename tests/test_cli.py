"""The command as a user meets it, from a checkout and from a wheel."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT, read_jsonl

from mixtune import files
from mixtune.errors import UserError, explain
from mixtune.imports import require_extra
from mixtune.runs.folder import RunFolder


@pytest.mark.parametrize("arguments", [["--help"], ["train.lrr=1"], ["train.lr=fast"]], ids=" ".join)
def test_help_and_config_errors_import_nothing_heavy_and_leave_no_folder(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mixtune", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported and not imported & {"torch", "transformers", "mlflow", "datasets", "numpy"}
    assert done.returncode == (0 if arguments == ["--help"] else 2)
    assert "train.lr" in done.stdout + done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.glob("*/*"))


def test_a_flag_may_stand_between_overrides(mixtune):
    assert "lr: 0.5" in mixtune("train.lr=0.5", "--cfg", "job", "seed=1")
    assert "Did you mean '--multirun'" in mixtune("--multi-run", ok=False)


def test_a_credential_is_refused_before_anything_is_written(mixtune, tmp_path):
    output = mixtune("-m", "tracking.uri=mysql://me:hunter2@db/x", ok=False)
    assert "credential" in output and "hunter2" not in output and not list(tmp_path.iterdir())


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"launcher=ray needs .* pip install '\.\[ray\]'"):
        require_extra("ray", "launcher=ray")


def test_a_row_longer_than_the_model_is_refused(mixtune):
    output = mixtune("task=train", "tracking=none", "train.seq_len=1024", ok=False)
    assert "Set train.seq_len=512 or less" in output and "Traceback" not in output


@pytest.mark.slow
def test_the_wheel_runs_the_sample_and_scores_it_again(mixtune, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    installed = {"fresh": True, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    short = ["inference.max_new_tokens=2", "hydra.run.dir=run", "tracking=none"]
    output = mixtune("train.steps=30", "train.lr=5e-3", *short, **installed)
    run = tmp_path / "run"
    assert str(tmp_path / "site/mixtune/sample") in (run / "config.yaml").read_text()
    first, *_, last = read_jsonl(run / "metrics.jsonl")
    for name, share in {"logbook": "25%", "sums": "25%", "tickets": "50%"}.items():
        before, after = (record[f"eval/loss/{name}"] for record in (first, last))
        assert after < before
        assert re.search(rf"{name} +{share} +{before:.3f} ± \S+ +{after:.3f} ± ", output)
    assert "accuracy before" in output and len(read_jsonl(run / "predictions.jsonl")) == 48

    mixtune("task=infer", "inference.name=again", *short, **installed)
    summary = json.loads((run / "summary.json").read_text())
    assert summary["status"] == "finished" and summary["metrics"]["loss"] == last["loss"]
    assert {"predictions/accuracy", "predictions_before/accuracy", "again/accuracy"} <= summary[
        "metrics"
    ].keys()
    assert "steps: 30" in (run / "config.yaml").read_text()


def test_a_full_disk_is_named(tmp_path):
    for writing, name in (
        (files.atomic(tmp_path / "a.json"), tmp_path / "a.json"),
        (RunFolder(tmp_path).claim(), tmp_path),
    ):
        with pytest.raises(OSError) as caught, writing:
            Path("/dev/full").write_text("text")
        assert explain(caught.value).startswith(f"cannot write {name}: No space left")


def test_a_folder_that_was_being_replaced_is_put_back(tmp_path):
    for name in (".model.1234abcd.replaced", ".adapter.1234abcd.replaced", "adapter"):
        (tmp_path / name).mkdir()
    files.remove_leftovers(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "model"]
