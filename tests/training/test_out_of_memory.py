"""A rank that runs out of memory costs a second try, and changes no result."""

import json
import os
import subprocess
import sys

import forked
import pytest
import torch
from support import TINY_ARCHITECTURES, make_tiny_model, read_jsonl
from training_runs import assert_same_curve, logits

pytestmark = pytest.mark.slow

STEPS = ("train.steps=9", "train.batch_size=12")
LORA = ("adapter=lora", "adapter.rank=4", "train.activation_checkpointing=true")
TOKENS = 220  # Two micro-batches a rank, of several examples each.
# Step, rank, micro-batch and place. Steps 8 and 9 are left alone.
FAULTS = [
    [0, 1, 0, "evaluation"],
    [1, 1, 1, "backward"],
    [2, 0, 0, "forward"],
    [3, 1, 1, "forward"],
    [4, 1, 0, "backward"],
    [5, 0, 1, "backward, last"],
    [6, 1, 1, "backward, first"],
    [7, 0, 1, "backward"],
    [7, 1, 0, "forward"],
]


@pytest.fixture
def model(tiny_models):
    """Its head is not tied."""
    return f"model.name={tiny_models('gpt_neox')}"


@pytest.fixture
def disturbed(mixtune, settings, model, tmp_path):
    def run(faults, *overrides, tokens=TOKENS, spare=0, ok=True):
        arguments = mixtune.argv(*settings, model, *STEPS, *overrides, "hydra.run.dir=run")[3:]
        process = forked.popen(
            [sys.executable, "-c", "import memory_faults; memory_faults.command()", *arguments],
            cwd=tmp_path,
            env={**os.environ, "FAULTS": json.dumps({"faults": faults, "tokens": tokens, "spare": spare})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        try:
            output = process.communicate(timeout=300)[0]
        finally:
            process.kill()
        assert (process.returncode == 0) == ok and "Traceback" not in output, output
        return output, [json.loads(path.read_text()) for path in sorted(tmp_path.glob("run/rank-*.json"))]

    return run


def assert_undisturbed(folder, reference):
    assert_same_curve(folder, reference)
    torch.testing.assert_close(logits(folder / "model"), logits(reference / "model"), atol=1e-3, rtol=0)


CASES = {
    "single": ((), ["backend=single"], [fault for fault in FAULTS if fault[1] == 0]),
    "ddp": ((), ["backend=ddp", "backend.processes=2"], FAULTS),
    "lora-ddp": (LORA, ["backend=ddp", "backend.processes=2"], FAULTS),
    "fsdp": (
        (),
        ["backend=fsdp", "backend.processes=2"],
        [*FAULTS[:3], [3, 1, 1, "gather buffer"], [4, 0, 1, "reduce buffer"], *FAULTS[5:]],
    ),
    "zero2": ((), ["backend=deepspeed", "backend.processes=2"], FAULTS),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_is_retried_with_the_same_result(disturbed, reference, model, tmp_path, case):
    shared, own, faults = CASES[case]
    output, reports = disturbed(faults, *shared, *own)
    assert sum(report["struck"] for report in reports) == len(faults)
    assert output.count("which is run again") == len({fault[0] for fault in faults})
    assert_undisturbed(tmp_path / "run", reference(model, *STEPS, *shared))
    parameters = json.loads((tmp_path / "run/summary.json").read_text())["parameters"]
    for report in reports:
        assert max(report["sizes"]["8"] + report["sizes"]["9"]) <= TOKENS // 2
        # Under torchrun, inference starts while rank 0 is still alive.
        assert report["kept_bytes"] < parameters / 10


def test_fsdp_communicates_once_a_step_until_memory_runs_out(disturbed, reference, model, tmp_path):
    overrides = ("backend=fsdp", "backend.processes=2", "train.micro_batch_size=2")
    output, (report, _) = disturbed([[5, 1, 1, "backward"]], *overrides, spare=2**30)
    assert "keeps whole weights and gradients" in output and "no longer kept" in output
    assert_undisturbed(tmp_path / "run", reference(model, *STEPS))
    # The root, the embedding, two layers and the head.
    assert len(report["units"]) == 5 and len(report["sizes"]["3"]) > 2
    assert sorted(report["collectives"]["3"]) == ["gather"] * 5 + ["reduce"] * 5
    assert report["collectives"]["6"].count("reduce") == 5 * len(report["sizes"]["6"])


_TEXT = TINY_ARCHITECTURES["llama"] | {"head_dim": 8}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("architecture", "shape"),
    [
        ("gemma3", {"text_config": _TEXT | {"vocab_size": 400}, "vision_config": _TOWER}),
        ("glm4_moe", _TEXT | _EXPERTS),
    ],
    ids=["an unused tower", "a stored buffer"],
)
def test_fsdp_with_memory_to_spare_takes_models_with_unusual_parts(
    disturbed, reference, tmp_path, architecture, shape
):
    make_tiny_model(tmp_path / "base", architecture, **shape)
    short = (f"model.name={tmp_path / 'base'}", "train.precision=bf16", "train.steps=3", "train.lr=1e-4")
    disturbed([], *short, "backend=fsdp", "backend.processes=2", "train.micro_batch_size=2", spare=2**30)
    ours, theirs = (
        read_jsonl(each / "metrics.jsonl") for each in (tmp_path / "run", reference(*STEPS, *short))
    )
    assert [each["loss"] for each in ours[1:]] == pytest.approx(
        [each["loss"] for each in theirs[1:]], abs=0.03
    )


def test_one_example_that_does_not_fit_ends_the_run(disturbed):
    output, _ = disturbed([[2, 1, 0, "backward"]], "backend=fsdp", "backend.processes=2", tokens=1, ok=False)
    assert "rank 1 ran out of device memory in step 2, on a single example" in output


def test_zero_3_says_that_it_cannot_retry(disturbed):
    overrides = ("backend=deepspeed", "backend.stage=3", "backend.processes=2")
    output, _ = disturbed([[1, 1, 0, "backward"]], *overrides, ok=False)
    assert "rank 1 ran out of device memory in step 1, which cannot be retried: ZeRO-3" in output
