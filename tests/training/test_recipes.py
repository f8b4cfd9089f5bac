"""Added tokens, DoRA and rsLoRA."""

import peft
import pytest
import torch
from support import TINY_ARCHITECTURES, make_tiny_model
from training_runs import assert_same_curve, held_out_loss, logits
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.errors import UserError

pytestmark = pytest.mark.slow

LORA = ("adapter=lora", "adapter.rank=4")
ADDED = ["copyright", "<unused>"]


@pytest.mark.parametrize(
    "sizes", [{}, {"vocab_size": 400}, {"tie_word_embeddings": False}], ids=["tied", "spare", "untied"]
)
@pytest.mark.parametrize(
    "adapter", [(), LORA, (*LORA, "adapter.targets=[embed_tokens,q_proj]")], ids=["full", "lora", "ends"]
)
def test_added_tokens_start_from_their_spelling_and_are_trained(train, tmp_path, sizes, adapter):
    make_tiny_model(base := tmp_path / "base", "llama", **TINY_ARCHITECTURES["llama"] | sizes)
    command = [f"model.name={base}", f"model.add_tokens={ADDED}", *adapter, "train.weight_decay=0"]
    still, folder = train(*command, "train.lr=0", name="still"), train(*command)
    old, new = (AutoTokenizer.from_pretrained(each) for each in (base, folder.model))
    assert [new.encode(each) for each in ADDED] == [[384], [385]] and len(old.encode(ADDED[0])) > 1
    first, start, last = (
        AutoModelForCausalLM.from_pretrained(each) for each in (base, still.model, folder.model)
    )
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = first.get_parameter(name)[old.encode(ADDED[0])]
        torch.testing.assert_close(start.get_parameter(name)[384], rows.mean(0))
        assert not torch.allclose(last.get_parameter(name)[384], rows.mean(0), atol=1e-4)
    reported = folder.metrics()[-1]["eval/loss"]
    assert held_out_loss(last, folder) == pytest.approx(reported, abs=1e-4)
    if adapter:
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder.adapter)
        assert held_out_loss(adapted, folder) == pytest.approx(reported, abs=1e-4)


def test_a_token_that_exists_stays_what_it_is(train):
    tokenizer = AutoTokenizer.from_pretrained(train("model.add_tokens=[<|im_start|>]").model)
    assert len(tokenizer) == 384 and tokenizer.added_tokens_decoder[1].special


@pytest.mark.parametrize("variant", ["dora", "rslora"])
def test_a_variant_is_pefts(train, variant):
    folder = train(*LORA, f"adapter.{variant}=true")
    adapted, reported = (
        peft.AutoPeftModelForCausalLM.from_pretrained(folder.adapter),
        folder.metrics()[-1]["eval/loss"],
    )
    assert getattr(adapted.peft_config["default"], f"use_{variant}")
    assert held_out_loss(adapted, folder) == pytest.approx(reported, abs=1e-4)
    torch.testing.assert_close(logits(adapted), logits(folder.model), atol=1e-4, rtol=0)
    plain = train(*LORA, name="plain")
    assert plain.metrics()[-1]["eval/loss"] != pytest.approx(reported, abs=1e-3)
    onward = train(*LORA, f"model.name={folder.adapter}", name="onward")
    assert onward.metrics()[0]["eval/loss"] == pytest.approx(reported, abs=1e-4)
    with pytest.raises(UserError, match=f"not made with adapter.{variant}=true"):
        train(*LORA, f"model.name={plain.adapter}", f"adapter.{variant}=true", name="other")


@pytest.mark.parametrize(
    "backend", [["backend=fsdp"], ["backend=deepspeed", "backend.stage=3"]], ids=["fsdp", "zero3"]
)
def test_all_of_them_on_shards(mixtune, settings, reference, tmp_path, backend):
    shared = (
        *LORA,
        "adapter.dora=true",
        "adapter.rslora=true",
        "model.add_tokens=[copyright,<unused>]",
        "train.lr=5e-4",
    )
    mixtune(*settings, *shared, *backend, "backend.processes=2", "hydra.run.dir=run")
    assert_same_curve(tmp_path / "run", reference(*shared))
