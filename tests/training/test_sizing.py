import dataclasses
import functools
import itertools

import pytest
from transformers import AutoModelForCausalLM

from mixtune.config.compose import compose
from mixtune.training.sizing import GB, Budget, Shape

SMALL = Shape(
    parameters=135 * 10**6,
    trainable=135 * 10**6,
    layers=30,
    per_layer=3_540_000,
    hidden=576,
    vocabulary=49152,
)
SEVEN_B = Shape(6857 * 10**6, 6857 * 10**6, layers=32, per_layer=201_400_000, hidden=4096, vocabulary=50280)


@functools.cache
def composed(*overrides):
    return compose(["mixture=none", "train.precision=bf16", *overrides])


def on_gpus(shape, count, gigabytes, *overrides):
    return Budget(shape, composed(*overrides), count, "cuda", gigabytes * GB)


@pytest.mark.parametrize(
    ("shape", "count", "backend"), [(SMALL, 1, "single"), (SMALL, 8, "ddp"), (SEVEN_B, 8, "fsdp")]
)
def test_auto_shards_only_what_does_not_fit(shape, count, backend):
    budget, reason = on_gpus(shape, count, 80).with_backend()
    assert budget.config.backend.kind == backend and reason


def test_a_pass_is_as_large_as_fits():
    budgets = [on_gpus(SMALL, 1, gigabytes, "backend=single") for gigabytes in (12, 16, 24)]
    sizes = [budget.micro_batch_tokens() for budget in budgets]
    assert 2048 < sizes[0] < sizes[1] < sizes[2]
    # For the backward pass, each token of each layer keeps at least q, k, v and the MLP's three vectors.
    least = SMALL.layers * 2 * (576 + 2 * 192 + 3 * 1536)
    for budget, tokens in zip(budgets, sizes, strict=True):
        assert budget.fits(tokens) and not budget.fits(tokens + 2048)
        assert budget.memory / 4 < 16 * SMALL.parameters + least * tokens < 0.85 * budget.memory
    assert on_gpus(SMALL, 1, 80, "backend=single").micro_batch_tokens() == 16384
    assert (
        on_gpus(SMALL, 1, 16, "backend=single", "train.micro_batch_size=3").micro_batch_tokens() == 3 * 2048
    )


def test_following_the_advice_makes_it_fit():
    budget = on_gpus(SEVEN_B, 8, 40, "backend=ddp")
    assert not budget.fits(2048)
    assert on_gpus(SEVEN_B, 8, 40, *budget.advice().split(": ")[1].split()).fits(2048)
    assert "adapter=lora" in on_gpus(SEVEN_B, 1, 4, "backend=single").advice()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_advice_names_only_what_is_off_and_would_help(device):
    lora = ["adapter=lora", "train.activation_checkpointing=true"]
    backends = [
        ("backend=single", 1),
        ("backend=ddp", 8),
        ("backend=fsdp", 8),
        ("backend=fsdp backend.offload=true", 8),
    ]
    for (backend, count), on in itertools.product(backends, [[], lora]):
        shape = dataclasses.replace(SEVEN_B, trainable=10**7) if on else SEVEN_B
        start = dataclasses.replace(on_gpus(shape, count, 1, *backend.split(), *on), device=device)
        for gigabytes in (1, 8, 12, 24, 40):
            if (budget := dataclasses.replace(start, memory=gigabytes * GB)).fits(2048):
                continue
            advice = budget.advice()
            assert not any(override in advice for override in [*on, *backend.split()[1:], "micro_batch"])
            assert device == "cuda" or not ("offload" in advice or (count == 1 and "fsdp" in advice))
            assert gigabytes > 1 or "seq_len" not in advice
            if "should fit" in advice:
                assert advice.split(": ")[1] != backend
            elif "fsdp" in backend:
                assert "fsdp" not in advice


def test_shape_counts_tied_weights_once(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    shape = Shape.of(model)
    assert (shape.parameters, shape.layers, shape.hidden) == (model.num_parameters(), 2, 32)
