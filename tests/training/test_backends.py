"""Backends and the number of ranks change speed and memory, not the mathematics."""

import json

import peft
import pytest
import torch
from training_runs import assert_same_curve, logits
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow

# Two rows a step leave the third rank with nothing to do.
LORA = ("adapter=lora", "adapter.rank=4", "sampler.batching=homogeneous", "train.batch_size=2")
RECOMPUTE = "train.activation_checkpointing=true"
CASES = {
    "ddp": ((), "ddp", 2, ["train.micro_batch_size=1", RECOMPUTE]),
    "fsdp": ((), "fsdp", 3, ["train.micro_batch_size=1", RECOMPUTE]),
    "fsdp-hybrid": ((), "fsdp", 4, ["backend.shard_size=2", "train.micro_batch_size=1"]),
    "zero1": ((), "deepspeed", 2, ["backend.stage=1", "train.micro_batch_size=2"]),
    "zero2-offload": ((), "deepspeed", 3, ["backend.offload=true", "train.micro_batch_size=1"]),
    "zero3": ((), "deepspeed", 2, ["backend.stage=3", "train.micro_batch_size=1", RECOMPUTE]),
    "lora-ddp": (LORA, "ddp", 3, []),
    "lora-fsdp-offload": (LORA, "fsdp", 2, ["backend.offload=true", RECOMPUTE]),
    "lora-zero2": (LORA, "deepspeed", 1, ["backend.deepspeed.zero_optimization.contiguous_gradients=false"]),
    "lora-zero3": (LORA, "deepspeed", 3, ["backend.stage=3", RECOMPUTE]),
}


@pytest.mark.parametrize("case", CASES)
def test_same_curve_and_model_as_one_process(mixtune, settings, reference, tmp_path, tiny_model, case):
    shared, backend, processes, own = CASES[case]
    run = tmp_path / "run"
    mixtune(
        *settings, *shared, f"backend={backend}", f"backend.processes={processes}", *own, "hydra.run.dir=run"
    )
    assert_same_curve(run, reference(*shared))
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["status"], summary["backend"], summary["world_size"]) == ("finished", backend, processes)
    shards = 2 if "hybrid" in case else processes if backend == "fsdp" or "zero3" in case else 1
    assert summary["parameters_per_rank"] == pytest.approx(summary["parameters"] / shards, rel=0.05)
    model = AutoModelForCausalLM.from_pretrained(run / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(logits(model), logits(reference(*shared) / "model"), atol=1e-3, rtol=0)
    assert not torch.allclose(logits(model), logits(tiny_model), atol=0.1)
    if shared:
        adapted = peft.PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(tiny_model), run / "adapter"
        )
        torch.testing.assert_close(logits(adapted), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        ["backend=fsdp", "train.precision=fp16"],
        ["backend=deepspeed", "backend.stage=3", "train.precision=bf16"],
    ],
    ids=["fsdp-fp16", "zero3-bf16"],
)
def test_mixed_precision_stays_within_its_noise(mixtune, settings, reference, tmp_path, overrides):
    mixtune(*settings, *overrides, "backend.processes=2", "hydra.run.dir=run")
    assert_same_curve(tmp_path / "run", reference(), tolerance=0.06)


def test_lora_with_narrow_frozen_weights_on_shards(mixtune, settings, reference, tmp_path):
    mixtune(
        *settings, *LORA, "backend=fsdp", "backend.processes=2", "train.precision=bf16", "hydra.run.dir=run"
    )
    assert_same_curve(tmp_path / "run", reference(*LORA), tolerance=0.06)


def test_deepspeed_starts_from_the_unrounded_weights(mixtune, settings, tmp_path, tiny_model):
    unmoved = ["train.lr=0", "train.steps=1", "train.precision=bf16"]
    mixtune(*settings, *unmoved, "backend=deepspeed", "hydra.run.dir=run")
    assert torch.equal(logits(tmp_path / "run/model"), logits(tiny_model))
