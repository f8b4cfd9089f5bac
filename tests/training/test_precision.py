"""A model that half precision would ruin is found before it is trained."""

import pytest
import torch
from support import read_jsonl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from mixtune.generation import classifier
from mixtune.generation.native.core import Engine, load_model
from mixtune.models import precision

CPU, IDS = torch.device("cpu"), torch.arange(5, 45)


@pytest.fixture(scope="module")
def offset_model(tiny_models, tmp_path_factory):
    """As in pythia-70m, all logits share an offset that softmax ignores and that bf16 cannot carry."""
    model, folder = (
        AutoModelForCausalLM.from_pretrained(tiny_models("gpt_neox")),
        tmp_path_factory.mktemp("m"),
    )
    norm = model.gpt_neox.final_layer_norm
    with torch.no_grad():
        norm.weight[0], norm.bias[0] = 0, 25
        model.get_output_embeddings().weight[:, 0] = 40
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_models("gpt_neox")).save_pretrained(folder)
    return folder


def test_the_estimate_is_what_autocast_really_does(offset_model):
    model = AutoModelForCausalLM.from_pretrained(offset_model)
    exact = model(IDS[None]).logits[0].log_softmax(-1)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(IDS[None]).logits[0].float().log_softmax(-1)
    real = torch.nn.functional.kl_div(rounded, exact, log_target=True, reduction="batchmean").item()
    assert real > 0.2 and precision.rounding_error(model, IDS, "bf16") == pytest.approx(real, rel=0.2)
    assert torch.equal(model(IDS[None]).logits[0].log_softmax(-1), exact)


def test_auto_takes_the_fastest_that_is_harmless(monkeypatch, offset_model, tiny_model):
    monkeypatch.setattr(precision, "fastest_first", lambda asked, device: ["bf16", "fp16", "fp32"])
    monkeypatch.setattr(precision, "is_emulated", lambda device, name: False)
    sound, offset = map(AutoModelForCausalLM.from_pretrained, (tiny_model, offset_model))
    assert precision.choose("auto", CPU, sound, IDS) == ("bf16", [])
    chosen, (note,) = precision.choose("auto", CPU, offset, IDS)
    assert chosen == "fp16" and "rounding to bf16" in note
    offset.get_output_embeddings().weight.data[:, 0] = 4000  # Past the largest number in fp16.
    assert precision.choose("auto", CPU, offset, IDS)[0] == "fp32"


def test_a_new_head_does_not_hide_what_rounding_does_to_the_trunk(monkeypatch, tiny_models, tmp_path):
    sound, lossy = (AutoModelForSequenceClassification.from_pretrained(tiny_models("gpt_neox")) for _ in "ab")
    # The norms take this offset away again, but not the digits that it cost.
    lossy.base_model.layers[0].mlp.dense_4h_to_h.bias.data += 1000
    lossy.score.weight.data *= 1e-3
    assert precision.rounding_error(sound, IDS, "bf16") < precision.HARMLESS
    assert precision.rounding_error(lossy, IDS, "bf16") > precision.HARMLESS
    lossy.save_pretrained(tmp_path)
    monkeypatch.setattr("mixtune.generation.native.core.fastest", lambda _: torch.bfloat16)
    assert classifier.load_model(tmp_path, "auto", "cpu", None).dtype is torch.float32


def test_an_overflow_after_a_norm_is_found(tiny_models):
    model = AutoModelForCausalLM.from_pretrained(tiny_models("gemma2"))
    model.model.layers[0].post_feedforward_layernorm.weight.data[:] = 1e5
    assert precision.rounding_error(model, IDS, "bf16") < 0.01
    assert "overflows" in precision.choose("fp16", CPU, model, IDS)[1][0]
    notices = []
    model.model.layers[0].post_feedforward_layernorm.weight.data[:] = 6e4
    Engine(model.half(), notice=notices.append)
    assert "inference.precision=fp32" in notices[-1]


def test_a_precision_that_was_asked_for_is_kept_with_a_notice(offset_model):
    chosen, notes = precision.choose("bf16", CPU, AutoModelForCausalLM.from_pretrained(offset_model), IDS)
    assert chosen == "bf16" and "train.precision=auto would not use it" in notes[0]


def test_ranks_agree_on_the_wider_precision(mixtune, settings, offset_model, tmp_path):
    output = mixtune(
        *[*settings, f"model.name={offset_model}", "train.precision=auto", "train.steps=1"],
        *["adapter=lora", "backend=ddp", "backend.processes=2", "hydra.run.dir=run"],
    )
    assert "\n  fp32," in output and len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 2
    assert ("rounding to bf16" in output) == ("bf16" in precision.fastest_first("auto", CPU))


def test_inference_says_so_too(offset_model, tiny_model):
    for folder, name, count in (
        (offset_model, "bf16", 1),
        (offset_model, "fp32", 0),
        (tiny_model, "bf16", 0),
    ):
        notices = []
        Engine(load_model(folder, name, "cpu"), notice=notices.append)
        assert sum("inference.precision=fp32" in each for each in notices) == count


def test_inference_s_auto_precision_falls_back_as_training_s_does(
    offset_model, tiny_model, monkeypatch, capsys
):
    monkeypatch.setattr("mixtune.generation.native.core.fastest", lambda _: torch.bfloat16)
    assert load_model(tiny_model, "auto", "cpu").dtype is torch.bfloat16
    assert "fp32 instead" not in capsys.readouterr().err
    assert load_model(offset_model, "auto", "cpu").dtype is torch.float32
    assert "fp32 instead" in capsys.readouterr().err
