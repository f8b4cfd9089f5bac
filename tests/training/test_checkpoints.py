import errno
import json
import multiprocessing
import os
import signal
import time

import pytest
import torch

from mixtune.config.training import Train
from mixtune.errors import JobFailed, UserError
from mixtune.launch.world import World
from mixtune.training.checkpoints import Checkpoints, writing
from mixtune.training.shards import Shard


class Tensors:
    """The least that a checkpoint needs of a backend."""

    parts = ("weight", "exp_avg", "exp_avg_sq")

    def __init__(self, fill):
        self.shapes = {"a": torch.Size([4, 3]), "b": torch.Size([5])}
        self.values = {
            f"{part}/{name}": torch.full(shape, float(fill + index))
            for index, part in enumerate(self.parts)
            for name, shape in self.shapes.items()
        }
        self.layout = {key: value.shape for key, value in self.values.items()}

    def shards(self):
        return {key: Shard(0, value) for key, value in self.values.items()}

    def load(self, fill, step):
        fill(self.shards())
        self.step = step


@pytest.fixture(autouse=True)
def several_files(monkeypatch):
    monkeypatch.setattr(writing, "_FILE_BYTES", 60)


def opened(location, **keep):
    store = Checkpoints(str(location), Train(**keep), World())
    store.check_writable()
    return store


def save(store, step, eval_loss=None):
    store.save(Tensors(step), step, eval_loss)
    store.wait()


def assert_restores(location, step):
    backend = Tensors(-1)
    assert opened(location).restore(backend) == backend.step == step
    torch.testing.assert_close(backend.values, Tensors(step).values)


def test_the_writer_has_let_go_of_the_state_after_a_wait(tmp_path):
    freed = []

    class Slow(dict):
        def __del__(self):
            time.sleep(0.1)
            freed.append(True)

    backend, store = Tensors(1), opened(tmp_path)
    backend.shards = lambda: Slow(Tensors(1).shards())
    store.save(backend, 1, None)
    store.wait()
    assert freed


def test_keeps_the_last_and_the_best(tmp_path):
    store = opened(tmp_path, keep_last=2, keep_best=1)
    for step, loss in enumerate([3.0, 1.0, None, 2.0, 2.5], 1):
        save(store, step, loss)
    assert sorted(os.listdir(tmp_path)) == ["step-000002", "step-000004", "step-000005"]
    assert_restores(tmp_path, 5)


@pytest.mark.parametrize("damage", ["flipped", "missing", "manifest"])
def test_damage_falls_back_with_a_notice(tmp_path, capsys, damage):
    store = opened(tmp_path)
    save(store, 1)
    save(store, 2)
    file = tmp_path / "step-000002/tensors-00000-00001.safetensors"
    if damage == "flipped":
        file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    else:
        (file if damage == "missing" else file.with_name("manifest.json")).unlink()
    assert_restores(tmp_path, 1)
    assert "step-000002 is damaged" in capsys.readouterr().err


def edits(value):
    """`value` with one key renamed or removed, or one leaf changed, in every such way."""
    if isinstance(value, dict):
        for name, item in value.items():
            rest = {other: each for other, each in value.items() if other != name}
            yield from [rest, rest | {f"{name}x": item}, *(value | {name: each} for each in edits(item))]
    elif isinstance(value, list):
        yield from (value[1:], [*value[1:], "weight/other"])
    yield "x"


@pytest.mark.parametrize("first_release", [False, True])
def test_any_edit_of_the_manifest_falls_back(tmp_path, first_release):
    store = opened(tmp_path)
    save(store, 1)
    save(store, 2, 1.5)
    file = tmp_path / "step-000002/manifest.json"
    manifest = json.loads(file.read_text())
    own_hash = {"manifest_xxh3": manifest.pop("manifest_xxh3")}
    if first_release:  # One process writes whole tensors, as version 1 did.
        del manifest["shapes"]
        manifest["format_version"] = 1
        for entry in manifest["files"].values():
            del entry["starts"]
    changed = [
        *edits(manifest),
        manifest | {"step": 1},
        *[manifest | {"eval_loss": 0.5}] * (not first_release),
    ]
    for each in changed:
        file.write_text(json.dumps(each if first_release or each == "x" else each | own_hash))
        assert_restores(tmp_path, 1)
    file.write_text(json.dumps(manifest if first_release else manifest | own_hash))
    assert_restores(tmp_path, 2)


def test_damaged_checkpoints_do_not_trip_later_saves(tmp_path):
    store = opened(tmp_path, keep_last=3, keep_best=1)
    save(store, 1, 1.0)
    (tmp_path / "step-000001/manifest.json").write_text('{"format_version": 1}')
    for name in ("step-000002", "step-000009"):
        (tmp_path / name).write_bytes(bytes(10))
    assert store.restore(Tensors(0)) == 0
    save(store, 2)
    assert os.listdir(tmp_path) == ["step-000002"]


def test_the_best_losses_are_known_after_a_restart(tmp_path):
    save(opened(tmp_path, keep_best=1), 1, 2.0)
    store = opened(tmp_path, keep_best=1)
    store.restore(Tensors(0))
    assert store.is_among_best(1.9) and not store.is_among_best(2.1)


def fail_on_second_file(monkeypatch, fail):
    real = writing.Writer._write_file

    def write_file(self, path, tensors):
        entry = real(self, path, tensors)
        if path.endswith("-00001.safetensors"):
            fail()
        return entry

    monkeypatch.setattr(writing.Writer, "_write_file", write_file)


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = opened(tmp_path, keep_last=1)
    save(store, 1)
    fail_on_second_file(monkeypatch, full)
    with pytest.raises(JobFailed, match="No space left"):
        save(store, 2)
    assert os.listdir(tmp_path) == ["step-000001"]
    assert_restores(tmp_path, 1)


def test_a_kill_during_a_save_loses_no_earlier_checkpoint(tmp_path, monkeypatch):
    save(opened(tmp_path, keep_last=1), 1)
    fail_on_second_file(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
    process = multiprocessing.get_context("fork").Process(
        target=lambda: save(opened(tmp_path, keep_last=1), 2)
    )
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL and len(os.listdir(tmp_path)) == 2
    assert_restores(tmp_path, 1)
    assert os.listdir(tmp_path) == ["step-000001"]


def test_a_later_format_is_refused(tmp_path):
    save(opened(tmp_path), 1)
    manifest = tmp_path / "step-000001/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade mixtune"):
        opened(tmp_path).restore(Tensors(0))


def test_s3(s3):
    with pytest.raises(JobFailed, match="cannot write checkpoints"):
        opened("s3://checkpoints/run")
    s3.create_bucket(Bucket="checkpoints")
    store = opened("s3://checkpoints/run")
    assert store.restore(Tensors(0)) == 0
    for step in (1, 2, 3):
        save(store, step)
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="checkpoints")["Contents"]]
    assert {key.split("/")[1] for key in keys} == {"step-000002", "step-000003"}
    assert_restores("s3://checkpoints/run", 3)
    key = "run/step-000003/tensors-00000-00000.safetensors"
    content = s3.get_object(Bucket="checkpoints", Key=key)["Body"].read()
    s3.put_object(Bucket="checkpoints", Key=key, Body=content[:-4] + bytes(4))
    assert_restores("s3://checkpoints/run", 2)
    s3.put_object(Bucket="checkpoints", Key=key, Body=content)
    s3.delete_object(Bucket="checkpoints", Key="run/step-000003/manifest.json")
    assert_restores("s3://checkpoints/run", 2)
