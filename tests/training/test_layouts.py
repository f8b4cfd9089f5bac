"""Published layouts come out as what they were, by stock transformers and peft."""

import json
import shutil

import pytest
import torch
from checkpoint_layouts import LAYOUTS, NARROW, stock_class, stock_model
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from training_runs import held_out_loss
from transformers import AutoModelForCausalLM

from mixtune.errors import UserError
from mixtune.generation.native import core
from mixtune.generation.native.prompts import Prompt, Settings

pytestmark = pytest.mark.slow

IDS = torch.tensor([[5 + 7 * at % 300 for at in range(30)]])
SHORT = ("train.steps=2", "train.lr=5e-3")


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS, use_cache=False).logits


def same(one, other):
    return torch.allclose(logits(one), logits(other), atol=2e-4)


def names(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.offset_keys())


def loaded(base, adapter=None):
    return core.load_model(str(base), "fp32", "cpu", adapter and str(adapter))


def check_decoding(model, stock):
    engine = core.Engine(model, notice=lambda text: None)
    prompts = [Prompt(at, IDS[0, : 9 + 8 * at].tolist()) for at in range(2)]
    for prompt, reply in (
        each for batch in engine.run(prompts, Settings(max_new_tokens=2)) for each in batch
    ):
        with torch.no_grad():
            whole = stock(input_ids=torch.tensor([prompt.tokens + reply["tokens"]]), use_cache=False).logits
        assert whole[0, -3:-1].argmax(-1).tolist() == reply["tokens"]


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_goes_in_comes_out(train, published, layout, adapter):
    base = published(layout)
    run = train(f"model.name={base}", f"adapter={adapter}", *SHORT)
    before, after = stock_model(base), stock_model(run.model)
    assert stock_class(run.model) is stock_class(base)
    assert "quantization_config" not in (run.model / "config.json").read_text()
    assert names(run.model) == names(base) or "quantization_config" in (base / "config.json").read_text()
    assert {path.name for path in base.glob("*processor*")} == {
        path.name for path in run.model.glob("*processor*")
    }
    losses = [each["eval/loss"] for each in run.metrics() if "eval/loss" in each]
    assert [losses[0], losses[-1]] == pytest.approx(
        [held_out_loss(each, run) for each in (before, after)], abs=2e-4
    )
    assert losses[-1] < losses[0]
    of_text = {*after.get_decoder().parameters(), *after.get_output_embeddings().parameters()}
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        assert new in of_text or torch.equal(old, new), name
    if adapter == "none":
        return check_decoding(loaded(run.model), after)
    tensors = load_file(run.adapter / "adapter_model.safetensors")
    assert not [name for name, value in tensors.items() if "lora_B" in name and not value.any()], (
        "never trained"
    )
    assert same(PeftModel.from_pretrained(before, run.adapter), after)
    assert same(loaded(base, run.adapter), after)


@pytest.mark.parametrize("layout", ["ernie4_5_moe", "gemma4"])
@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_two_ranks_train_what_one_does(mixtune, settings, reference, published, layout, backend):
    """ERNIE's routers have a bias that no gradient reaches, and Gemma 4 has two towers."""
    keys = (f"model.name={published(layout)}", "train.steps=3", "tracking=none")
    mixtune(*settings, *keys, f"backend={backend}", "backend.processes=2", "hydra.run.dir=run")
    assert torch.allclose(
        *(logits(stock_model(each / "model")) for each in (mixtune.folder / "run", reference(*keys))),
        atol=2e-3,
    )


def test_targets_by_name_leave_the_towers_alone(train, published):
    base = published("gemma4")
    run = train(f"model.name={base}", "adapter=lora", "adapter.targets=[q_proj,v_proj]", *SHORT)
    assert all("language_model" in name for name in load_file(run.adapter / "adapter_model.safetensors"))
    assert same(PeftModel.from_pretrained(stock_model(base), run.adapter), stock_model(run.model))


def test_a_mamba_adapter_is_trained_where_the_fused_kernel_is_installed(train, published, monkeypatch):
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid as stock

    fused = [name for name in vars(stock) if name.endswith("split_conv1d_scan_combined")]
    for name in fused:  # It takes out_proj's bare matrix.
        monkeypatch.setattr(stock, name, lambda *_, **__: pytest.fail("the fused kernel was called"))
    assert fused
    train(f"model.name={published('granitemoehybrid')}", "adapter=lora", *SHORT)


def test_a_model_that_cannot_be_widened_or_lacks_a_layer_is_refused(train, published, tmp_path):
    base = shutil.copytree(published("llama"), tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks 1 of the weights .* model.layers.1.mlp.up_proj"):
        train(f"model.name={base}")
    with pytest.raises(ValueError, match=r"lacks 1 of the weights .* model.layers.1.mlp.up_proj"):
        loaded(base)
    config = json.loads((base / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "gptq"}
    }
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="is quantised with gptq"):
        train(f"model.name={base}", "task=plan")


@pytest.mark.parametrize("layout", NARROW)
def test_the_engine_widens_a_narrow_checkpoint_on_any_device(published, layout, monkeypatch):
    """Without being asked to, the quantiser would keep them narrow on a GPU that has kernels for that."""
    from transformers import modeling_utils

    asked, stock = [], modeling_utils.get_hf_quantizer

    def spy(config, *more, **options):
        asked.append(dict(config.quantization_config))
        return stock(config, *more, **options)

    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", spy)
    assert same(loaded(published(layout)), stock_model(published(layout))) and asked[0]["dequantize"]


def foreign_adapter(model, folder, **settings):
    """As peft saves it, with no tokenizer."""
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, **settings))
    with torch.no_grad():
        for name, value in adapted.named_parameters():
            if "lora_" in name:
                value += torch.randn_like(value) / 20
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("layout", "own"),
    [
        ("llama", {"target_modules": "all-linear", "init_lora_weights": "pissa"}),
        ("llama", {"target_modules": "all-linear", "init_lora_weights": "olora"}),
        # On the class that has only the language model, as AutoModelForCausalLM and the second release chose.
        ("qwen3_5", {"target_modules": "all-linear"}),
        ("llama4", {"target_modules": ["q_proj", "v_proj"]}),
    ],
)
def test_an_adapter_from_peft_is_scored_continued_and_merged(train, published, tmp_path, layout, own):
    base, folder = published(layout), tmp_path / "adapter"
    theirs = foreign_adapter(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), folder, **own)
    assert same(loaded(base, folder), theirs)
    for kind in ("lora", "none"):
        run = train(f"model.name={folder}", f"adapter={kind}", *SHORT, name=kind)
        assert run.metrics()[0]["eval/loss"] == pytest.approx(held_out_loss(theirs, run), abs=2e-4)
        assert stock_class(run.model) is stock_class(base)
    assert same(
        PeftModel.from_pretrained(stock_model(base), tmp_path / "lora/adapter"),
        stock_model(tmp_path / "lora/model"),
    )


def test_an_adapter_that_lacks_a_tensor_or_has_a_strange_one_is_refused(published, tmp_path):
    base, file = published("llama"), tmp_path / "adapter_model.safetensors"
    foreign_adapter(stock_model(base), tmp_path, target_modules=["q_proj"])
    first, *rest = (tensors := load_file(file)).items()
    save_file(dict(rest), file)
    with pytest.raises(ValueError, match="does not fit a LlamaForCausalLM: it lacks"):
        loaded(base, tmp_path)
    save_file(tensors | {first[0].replace("q_proj", "k_proj"): first[1].clone()}, file)
    with pytest.raises(ValueError, match=r"has no place for .*k_proj"):
        loaded(base, tmp_path)
