"""Every objective gives one curve: on one process, and stopped on DDP and on FSDP to go on under ZeRO-3."""

import json
import signal

import pytest
from objective_runs import MODELS, write_sources
from support import read_jsonl
from training_runs import SETTINGS, assert_same_curve, wait_for_step

pytestmark = pytest.mark.slow

OWN = {
    "dpo": ["train.micro_batch_size=1"],
    "kto": ["adapter=lora", "train.lr=5e-3"],
    "masked": ["sampler.batching=homogeneous", "train.micro_batch_size=1"],
    "seq2seq": ["train.activation_checkpointing=true"],
    "classify": ["train.batch_size=1"],  # So that one rank is idle.
}


@pytest.mark.parametrize("kind", MODELS)
def test_sharded_backends_and_a_stop_change_nothing(mixtune, tiny_models, tmp_path, kind):
    (tmp_path / "conf/mixture").mkdir(parents=True)
    (tmp_path / "conf/mixture/own.yaml").write_text(json.dumps({"sources": write_sources(kind, tmp_path)}))
    model = tiny_models({"seq2seq": "flan"}.get(kind, MODELS[kind]))
    command = ["--config-dir", "conf", "mixture=own", f"objective={kind}", f"model.name={model}", *SETTINGS]
    command += ["train.steps=30", "train.lr=5e-4", "train.eval_every=10", *OWN[kind]]
    mixtune(*command, "backend=single", "hydra.run.dir=one", "cache_dir=elsewhere")
    command += ["backend.processes=2", "hydra.run.dir=two"]
    done = 0
    for backend in ("ddp", "fsdp"):
        with mixtune.start(*command, f"backend={backend}") as process:
            wait_for_step(process, tmp_path / "two", done + 3)
            process.send_signal(signal.SIGTERM)
            output, _ = process.communicate(timeout=120)
        assert process.returncode == 130, output
        done = read_jsonl(tmp_path / "two/metrics.jsonl")[-1]["step"]
    assert "continuing after step" in mixtune(*command, "backend=deepspeed", "backend.stage=3")
    assert_same_curve(tmp_path / "two", tmp_path / "one")
    ours, theirs = (read_jsonl(tmp_path / each / "metrics.jsonl")[-1] for each in ("two", "one"))
    measured = [name for name in theirs if "accuracy" in name or "margin" in name]
    assert [ours[name] for name in measured] == pytest.approx([theirs[name] for name in measured], abs=1e-3)
