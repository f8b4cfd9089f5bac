"""QLoRA and 8-bit AdamW, beside bitsandbytes' own layers and optimizer."""

import copy
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from support import TINY_ARCHITECTURES, make_tiny_model
from training_runs import assert_same_curve, held_out_loss, logits, pieces_of, stock_loss
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from mixtune.config.compose import compose
from mixtune.config.optimizer import Optimizer
from mixtune.config.training import Train
from mixtune.data.prepare import prepare
from mixtune.errors import UserError
from mixtune.training import optim

pytestmark = pytest.mark.slow

bnb = pytest.importorskip("bitsandbytes")
QLORA = ("adapter=lora", "adapter.rank=4", "model.quantize=nf4")
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def quantised(folder, kind):
    settings = BitsAndBytesConfig(**FORMATS[kind])
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings
    ).train()


def widened(model, folder):
    """The plain model with the values that bitsandbytes' layers hold."""
    plain = AutoModelForCausalLM.from_pretrained(folder)
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            plain.get_submodule(name).weight.data = bnb.functional.dequantize_4bit(
                module.weight, module.quant_state
            )
        elif isinstance(module, bnb.nn.Linear8bitLt):
            plain.get_submodule(name).weight.data = module.weight.data * module.weight.SCB[:, None] / 127
    return plain


@pytest.mark.parametrize(("kind", "dora"), [("nf4", False), ("nf4", True), ("int8", False)])
def test_the_first_step_is_pefts_and_the_export_is_what_was_trained(train, tiny_model, kind, dora):
    one = ["train.batch_size=1", "train.max_grad_norm=0", "train.checkpoint_every=1", "train.keep_last=3"]
    folder = train(*QLORA, f"model.quantize={kind}", f"adapter.dora={dora}", *one)
    base = quantised(tiny_model, kind)
    base = widened(base, tiny_model) if kind == "int8" else base  # Its 8-bit layers also round their inputs.
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=32, use_dora=dora, target_modules="all-linear")
    )
    first, sources = folder.metrics()[1], prepare(folder.read_config())
    rows = sources[next(iter(first["rows"]))].train
    losses = [stock_loss(model, pieces_of(rows.gather(np.array([at])))) for at in range(len(rows))]
    loss = min(losses, key=lambda each: abs(each.item() - first["loss"]))
    assert first["loss"] == pytest.approx(loss.item(), abs=1e-5)
    loss.backward()
    stored = load_file(next(folder.checkpoints.glob("step-000001/tensors-*")))
    for name, value in model.get_base_model().named_parameters():
        if value.requires_grad:  # The first moment is a tenth of the first gradient.
            torch.testing.assert_close(10 * stored[f"exp_avg/{name}"], value.grad, atol=1e-4, rtol=1e-4)
    exported = AutoModelForCausalLM.from_pretrained(folder.model)
    assert held_out_loss(exported, folder) == pytest.approx(folder.metrics()[-1]["eval/loss"], abs=1e-4)
    adapted = peft.PeftModel.from_pretrained(widened(quantised(tiny_model, kind), tiny_model), folder.adapter)
    torch.testing.assert_close(logits(adapted), logits(exported), atol=1e-4, rtol=0)


def test_gpt2s_turned_matrices_are_quantised_as_transformers_does(train, tiny_models):
    folder = train(*QLORA, f"model.name={tiny_models('gpt2')}", "train.lr=0", "train.steps=1")
    torch.testing.assert_close(
        logits(folder.model), logits(quantised(tiny_models("gpt2"), "nf4")), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("stored", ["nested", "int8"])
def test_a_checkpoint_that_is_quantised_keeps_its_codes(train, tiny_model, tmp_path, capsys, stored):
    model, (kind, other) = quantised(tiny_model, stored), ("int8", "nf4")[:: 1 if stored == "int8" else -1]
    model.save_pretrained(tmp_path / "base", max_shard_size="10KB")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path / "base")
    unmoved = [f"model.name={tmp_path / 'base'}", "train.lr=0", "train.steps=1"]
    for folder in (train(*QLORA, *unmoved, f"model.quantize={kind}"), train(*unmoved, name="full")):
        plain = widened(model, tiny_model)
        torch.testing.assert_close(logits(folder.model), logits(plain), atol=1e-5, rtol=0)
        assert folder.metrics()[0]["eval/loss"] == pytest.approx(held_out_loss(plain, folder), abs=1e-5)
    assert f"stored as {kind}, and is widened" in capsys.readouterr().err
    with pytest.raises(UserError, match="rounded twice"):
        train(*QLORA, *unmoved, f"model.quantize={other}", name="other")


def continued(mixtune, settings, reference, tmp_path, shared, *layout):
    """The reference, trained again from step 10 with `layout`."""
    shared = (*shared, "train.checkpoint_every=10")
    run = shutil.copytree(reference(*shared), tmp_path / "run")
    for each in ("model", "checkpoints/step-000020"):
        shutil.rmtree(run / each)
    assert "continuing after step 10" in mixtune(*settings, *shared, *layout, "hydra.run.dir=run")
    assert_same_curve(run, reference(*shared))
    return run, reference(*shared)


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_two_ranks_continue_qlora(mixtune, settings, reference, tmp_path, backend):
    layout = [f"backend={backend}", "backend.processes=2", "train.activation_checkpointing=true"]
    run, unbroken = continued(mixtune, settings, reference, tmp_path, QLORA, *layout)
    torch.testing.assert_close(logits(run / "model"), logits(unbroken / "model"), atol=1e-3, rtol=0)


def test_shards_of_codes_pass_through_16_bits_unharmed(mixtune, settings, reference, tmp_path):
    shared = (*QLORA, "train.checkpoint_every=10")
    mixtune(
        *settings, *shared, "backend=fsdp", "backend.processes=2", "train.precision=bf16", "hydra.run.dir=run"
    )
    assert_same_curve(tmp_path / "run", reference(*shared), tolerance=0.06)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.quantize=nf4", "Add adapter=lora"),
        ("model.quantize=int8 adapter=lora backend=deepspeed", "DeepSpeed cannot hold"),
        ("optimizer=adamw_8bit backend=deepspeed", "adamw_8bit needs whole matrices"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(overrides.split())


def test_8_bit_adamw_is_bitsandbytes_own_and_near_torchs():
    torch.manual_seed(0)
    first = torch.nn.Sequential(torch.nn.Linear(512, 300), torch.nn.Linear(300, 20))
    models, inputs = [copy.deepcopy(first) for _ in range(3)], torch.randn(6, 64, 512)
    recipe = optim.create(Optimizer("adamw_8bit"), Train(lr=1e-3, weight_decay=0.1))
    optimizers = [
        recipe.build(dict(models[0].named_parameters()), models[0], torch.float32),
        *(
            kind(recipe.groups(each.parameters()))
            for kind, each in zip((bnb.optim.AdamW8bit, torch.optim.AdamW), models[1:], strict=True)
        ),
    ]
    optim.allocate_state(optimizers[0])
    for batch in inputs:
        gradients = torch.autograd.grad(first(batch).square().sum(), list(first.parameters()))
        for model, optimizer in zip(models, optimizers, strict=True):
            for value, gradient in zip(model.parameters(), gradients, strict=True):
                value.grad = gradient.clone()
            optim.set_lr(optimizer, 1e-3)
            optimizer.step()
    ours, theirs, exact = models
    torch.testing.assert_close(ours[0].weight, theirs[0].weight, atol=1e-7, rtol=0)
    # This one's rows end halfway through a block.
    assert 0 < (ours[1].weight - exact[1].weight).norm() < 0.03 * (first[1].weight - exact[1].weight).norm()
    assert optimizers[0].state[ours[1].weight]["exp_avg_codes"].dtype is torch.uint8


def test_8_bit_state_continues_on_shards(mixtune, settings, reference, tmp_path, train):
    make_tiny_model(tmp_path / "wide", "llama", **TINY_ARCHITECTURES["llama"] | {"intermediate_size": 300})
    shared = ("optimizer=adamw_8bit", f"model.name={tmp_path / 'wide'}")
    continued(mixtune, settings, reference, tmp_path, shared, "backend=fsdp", "backend.processes=3")
    with pytest.raises(UserError, match="would save nothing"):
        train("optimizer.kind=adamw_8bit", name="narrow")
