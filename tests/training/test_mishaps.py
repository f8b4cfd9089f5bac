"""What changes or breaks around a training: its base model, its files and its disk."""

import errno
import json
import os
import shutil

import pytest
import safetensors.torch
import xxhash
from support import TINY_ARCHITECTURES, make_tiny_model, make_tiny_tokenizer
from training_runs import assert_same_curve, held_out_loss
from transformers import AutoModelForCausalLM

from mixtune.errors import Interrupted, JobFailed, UserError
from mixtune.launch import stop
from mixtune.runs.folder import RunFolder
from mixtune.training.checkpoints import space
from mixtune.training.evaluate import Evaluator
from mixtune.training.loop import Loop
from mixtune.training.stepper import Stepper

LORA = ("adapter=lora", "adapter.rank=4")
MODEL_BYTES = 4 * 30_880  # Of the tiny model.


@pytest.fixture
def stopped(train, tmp_path, monkeypatch):
    """Like `train`, but Ctrl-C comes during step 2."""

    def run(*overrides):
        real = Stepper.update

        def update(self, split, lr):
            if split.batch.step == 2:
                stop.requested.set()
            return real(self, split, lr)

        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(Stepper, "update", update)
            train(*overrides)
        stop.requested.clear()
        return RunFolder(tmp_path / "run")

    return run


def other_weights(folder):
    make_tiny_model(folder, "llama", **TINY_ARCHITECTURES["llama"], initializer_range=0.1)


def assert_exported(folder):
    loss = held_out_loss(AutoModelForCausalLM.from_pretrained(folder.model), folder)
    assert loss == pytest.approx(folder.summary()["metrics"]["eval/loss"], abs=1e-4)


def test_a_replaced_base_is_refused_until_it_is_put_back(train, stopped, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    stopped(*LORA, f"model.name={base}")
    other_weights(base)
    shutil.copy(tiny_model / "config.json", base)
    with pytest.raises(UserError, match=r"base model .* has changed .*\(model.safetensors\)"):
        train(*LORA, f"model.name={base}")
    shutil.copy(tiny_model / "model.safetensors", base)
    (base / "notes.txt").write_text("This is no part of the model.")
    assert_exported(train(*LORA, f"model.name={base}"))


def test_a_base_replaced_during_the_run_is_not_merged(train, tiny_model, tmp_path, monkeypatch):
    base, real = shutil.copytree(tiny_model, tmp_path / "base"), Loop.run
    monkeypatch.setattr(Loop, "run", lambda *given: (real(*given), other_weights(base))[0])
    with pytest.raises(UserError, match="has changed"):
        train(*LORA, f"model.name={base}")
    assert not (tmp_path / "run/model").exists()


def test_a_hub_model_stays_at_its_first_commit(train, stopped, tiny_model, tmp_path, monkeypatch):
    repository, first, second = tmp_path / "hub/models--tests--tiny", "a" * 40, "b" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(tiny_model, repository / "snapshots" / first)
    other_weights(repository / "snapshots" / second)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    stopped(*LORA, "model.name=tests/tiny")
    (repository / "refs/main").write_text(second)
    with pytest.raises(UserError, match=r"model\.revision"):
        train(*LORA, "model.name=tests/tiny", f"model.revision={second}")
    folder = train(*LORA, "model.name=tests/tiny")
    assert_same_curve(folder.path, train(*LORA, name="unbroken").path)
    adapter = json.loads((folder.adapter / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("tests/tiny", first)


def test_an_adapter_of_the_first_release_goes_on_and_trains_its_added_tokens(
    train, stopped, tmp_path, capsys
):
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_tokens(["shall"])
    tokenizer.save_pretrained(tmp_path / "larger")
    command = (*LORA, f"model.tokenizer.name={tmp_path / 'larger'}")
    folder = stopped(*command)
    # That release recorded no base, and its checkpoints hold no embeddings and no hash of the manifest.
    recorded = json.loads(folder.training_file.read_text())
    del recorded["base"]
    folder.training_file.write_text(json.dumps(recorded))
    file = folder.checkpoints / "step-000002/tensors-00000-00000.safetensors"
    tensors = {
        name: value.clone() for name, value in safetensors.torch.load_file(file).items() if "lora" in name
    }
    file.write_bytes(content := safetensors.torch.save(tensors))
    entry = {"bytes": len(content), "xxh3": xxhash.xxh3_64_hexdigest(content), "tensors": list(tensors)}
    manifest = {"format_version": 1, "step": 2, "eval_loss": None, "files": {file.name: entry}}
    file.with_name("manifest.json").write_text(json.dumps(manifest))
    assert_exported(train(*command))
    said = capsys.readouterr().err
    assert "continuing after step 2" in said and "frozen so far" in said


def test_the_best_evaluated_step_is_kept(train, monkeypatch):
    losses = [5.0, 4.0, 2.0, 3.0, 2.5]
    monkeypatch.setattr(Evaluator, "losses", lambda self, step: {"eval/loss": losses[step // 2]})
    folder = train("train.steps=8", "train.eval_every=2", "train.keep_best=1", "train.keep_last=1")
    assert sorted(os.listdir(folder.checkpoints)) == ["step-000004", "step-000008"]


@pytest.mark.parametrize("tail", [b"\0" * 4096, b'{"step": 3, "lo', b'{"step": 3, "lo\0\0\n\xff\n[]\n'])
def test_a_torn_end_of_the_metrics_is_dropped(train, stopped, tail):
    folder = stopped()
    whole = folder.metrics_file.read_bytes()
    folder.metrics_file.write_bytes(whole + tail)
    train()
    lines = folder.metrics_file.read_bytes()
    assert lines.startswith(whole) and [json.loads(line)["step"] for line in lines.splitlines()] == [
        0,
        1,
        2,
        3,
    ]


def test_a_lost_last_evaluation_is_made_again(train, capsys):
    folder = train()
    shutil.rmtree(folder.model)
    *kept, last = folder.metrics_file.read_bytes().splitlines(keepends=True)
    folder.metrics_file.write_bytes(b"".join(kept) + bytes(len(last)))
    assert train().metrics()[-1]["eval/loss"] == pytest.approx(json.loads(last)["eval/loss"])
    assert "lacks 1 of the steps" in capsys.readouterr().err


def test_a_disk_too_small_is_refused_before_the_first_step(train, tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_free", lambda folder: 5 * MODEL_BYTES)
    with pytest.raises(UserError, match=r"0\.6 MB free, and this run needs 0\.9 MB"):
        train("train.checkpoint_every=1")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_model_comes_before_the_last_checkpoint(train, monkeypatch, capsys):
    monkeypatch.setattr(space, "_free", lambda folder: 3.5 * MODEL_BYTES)
    folder = train()
    assert_exported(folder)
    assert not os.listdir(folder.checkpoints) and "no room for the model" in capsys.readouterr().err


def disk_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_disk_that_fills_at_the_last_checkpoint_still_gets_the_model(train, monkeypatch, capsys):
    monkeypatch.setattr("mixtune.training.checkpoints.writing.Writer._write_file", disk_full)
    folder = train()
    assert_exported(folder)
    assert not os.listdir(folder.checkpoints) and "No space left" in capsys.readouterr().err


def test_a_disk_that_fills_at_the_model_loses_no_step(train, monkeypatch, capsys):
    with (
        monkeypatch.context() as patch,
        pytest.raises(JobFailed, match=r"cannot write .*model: .*No space left"),
    ):
        patch.setattr("transformers.PreTrainedModel.save_pretrained", disk_full)
        train()
    assert_exported(train())
    assert "continuing after step 3" in capsys.readouterr().err
