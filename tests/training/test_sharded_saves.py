"""Each rank writes its part of a checkpoint, and any other layout reads it."""

import json
import os
import shutil
import subprocess
import sys
import threading

import forked
import pytest
from training_runs import assert_same_curve

from mixtune.training.checkpoints import Checkpoints, writing

pytestmark = pytest.mark.slow


@pytest.fixture
def disturbed(mixtune, settings, tmp_path):
    def run(fault, *overrides):
        arguments = mixtune.argv(*settings, "train.checkpoint_every=3", *overrides, "hydra.run.dir=run")[3:]
        command = [sys.executable, "-c", "import save_faults; save_faults.command()", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with forked.popen(command, cwd=tmp_path, env=os.environ | {"FAULT": str(fault)}, **pipes) as process:
            try:
                return process.communicate(timeout=300)[0]
            finally:
                process.kill()

    return run


def files_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())["files"]


def test_a_kill_during_a_save_on_each_backend_loses_nothing(disturbed, reference, tmp_path):
    legs = [("single", 1), ("ddp", 2), ("deepspeed backend.stage=3", 2), ("fsdp", 3), ("deepspeed", 2)]
    for index, (backend, ranks) in enumerate(legs):
        layout, saved = (
            [*f"backend={backend}".split(), *[f"backend.processes={ranks}"] * (ranks > 1)],
            3 * index + 3,
        )
        output = disturbed(saved + 3, *layout)
        assert "SIGKILL" in output or "cannot write" in output, output
        assert not index or f"continuing after step {saved - 3}." in output
        newest = max((tmp_path / "run/checkpoints").glob("step-*"))
        sizes = [entry["bytes"] for entry in files_of(newest).values()]
        assert newest.name == f"step-{saved:06d}" and len(sizes) == ranks and max(sizes) < 1.3 * min(sizes)
    output = disturbed(0, "backend=fsdp", "backend.processes=2", "backend.shard_size=1")
    assert "continuing after step 15." in output and "damaged" not in output
    assert_same_curve(tmp_path / "run", reference())
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step-000018", "step-000020"]


def test_rank_0_saves_and_reads_for_a_rank_that_cannot_see_the_folder(disturbed, reference, tmp_path):
    run = shutil.copytree(reference("train.checkpoint_every=3"), tmp_path / "run")
    for each in ("model", "checkpoints/step-000020"):
        shutil.rmtree(run / each)
    output = disturbed("blind", "backend=fsdp", "backend.processes=2")
    assert "go through rank 0" in output and "continuing after step 18." in output
    assert_same_curve(run, reference("train.checkpoint_every=3"))
    assert list(files_of(run / "checkpoints/step-000020")) == ["tensors-00000-00000.safetensors"]


def test_two_ranks_save_to_s3(mixtune, settings, reference, tmp_path, s3):
    s3.create_bucket(Bucket="kept")
    command = [*settings, "train.checkpoint_every=8", "train.checkpoint_uri=s3://kept", "hydra.run.dir=run"]
    mixtune(*command, "backend=fsdp", "backend.processes=2")
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="kept")["Contents"]]
    s3.delete_object(Bucket="kept", Key=next(key for key in keys if "000020/tensors-00001" in key))
    shutil.rmtree(tmp_path / "run/model")
    output = mixtune(*command, "backend=single")
    assert "step-000020 is damaged" in output and "continuing after step 16." in output
    assert_same_curve(tmp_path / "run", reference())


def test_a_save_that_has_no_room_for_a_copy_holds_up_only_the_update(train, monkeypatch):
    def checksums(folder):
        return files_of(folder.checkpoints / "step-000002")

    copied = checksums(train("train.checkpoint_every=2", name="copied"))
    waiting, write, wait = threading.Event(), writing.Writer._write_file, Checkpoints.wait_until_copied

    def late(self, *arguments):
        assert waiting.wait(60), "the next step did not run beside the save"
        return write(self, *arguments)

    monkeypatch.setattr("mixtune.training.checkpoints._ROOM_ON_CPU", 0)
    monkeypatch.setattr(writing.Writer, "_write_file", late)
    monkeypatch.setattr(
        Checkpoints, "wait_until_copied", lambda self: (self._pending and waiting.set(), wait(self))
    )
    assert checksums(train("train.checkpoint_every=2")) == copied
