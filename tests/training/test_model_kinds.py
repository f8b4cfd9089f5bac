"""Models that are not causal, and models whose positions depend on the length of the input."""

import numpy as np
import pytest
import torch
from support import TINY_ARCHITECTURES, make_tiny_model
from training_runs import held_out_loss, pieces_of, stock_loss
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune.errors import UserError
from mixtune.generation.native.core import Engine
from mixtune.generation.native.prompts import Prompt, Settings
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.models import locate
from mixtune.models.trials import FastPaths, probe
from mixtune.objectives.causal.loss import CausalObjective as Objective
from mixtune.objectives.micro_batches import Splitter

LLAMA = TINY_ARCHITECTURES["llama"]
SWITCH = 16
FACTORS = {"short_factor": [1.0, 1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 6.0, 8.0]}
PHI3 = LLAMA | {"original_max_position_embeddings": SWITCH, "rope_scaling": {"type": "longrope", **FACTORS}}
DYNAMIC = LLAMA | {"max_position_embeddings": SWITCH, "rope_scaling": {"type": "dynamic", "factor": 4.0}}


def tiny(kind, **sizes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, vocab_size=300, pad_token_id=0, eos_token_id=1, bos_token_id=1, **sizes
    )
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "saved_as", "cause"),
    [
        ("xlm-roberta", "XLMRobertaForMaskedLM", "an encoder,"),
        ("xlm-roberta", "XLMRobertaForCausalLM", "an encoder,"),
        ("distilbert", "DistilBertForSequenceClassification", "an encoder,"),
        ("t5", "T5ForConditionalGeneration", "an encoder-decoder"),
        ("bart", "BartModel", "an encoder-decoder"),
        ("vit", "ViTModel", "another kind"),
    ],
)
def test_a_model_that_is_not_causal_is_refused_by_its_config(train, tmp_path, kind, saved_as, cause):
    """The folder has no tokenizer, so a later refusal would blame that."""
    AutoConfig.for_model(kind, architectures=[saved_as]).save_pretrained(tmp_path / "base")
    for task in ("train", "plan"):
        with pytest.raises(UserError, match=f"model.name: .* is {cause}.*needs a causal language model"):
            train(f"task={task}", f"model.name={tmp_path / 'base'}")


@pytest.mark.parametrize(("kind", "settings"), [("bert", {"is_decoder": True}), ("gemma3", {}), ("gpt2", {})])
def test_a_causal_model_is_taken_whatever_class_saved_it(tmp_path, kind, settings):
    AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    assert locate.locate(str(tmp_path), None, "model.name").weights == str(tmp_path)


def test_the_trial_finds_a_model_that_sees_ahead():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    for model in (
        tiny("xlm-roberta", **sizes),
        tiny("gemma3_text", **LLAMA, use_bidirectional_attention=True),
    ):
        with pytest.raises(UserError, match="is not causal"):
            probe(model)
    probe(tiny("xlm-roberta", **sizes, is_decoder=True))


@pytest.mark.parametrize("packed", [True, False])
def test_longrope_gives_each_example_the_loss_that_it_has_alone(packed):
    model, stock = (tiny("phi3", **PHI3, initializer_range=0.2) for _ in range(2))
    draw = np.random.default_rng(0)
    for lengths in ([40, 9, SWITCH, SWITCH + 2, SWITCH + 1], [9, SWITCH + 1], [SWITCH + 1, SWITCH]):
        supervised = np.concatenate([np.arange(length) > 0 for length in lengths])
        ids = draw.integers(3, 300, sum(lengths))
        batch = Batch(ids, supervised, np.array(lengths), np.array([len(lengths)]), np.array([0]))
        objective = Objective(model, FastPaths(packed, chunked_head=False), torch.float32)
        losses = [objective(each)[1] for each in Splitter(World(), packed, 256, None, SWITCH).split(batch)]
        assert torch.cat(losses).mean().item() == pytest.approx(
            stock_loss(stock, pieces_of(batch)).item(), abs=1e-5
        )


def test_a_longrope_run_reports_the_loss_of_its_model(train, tmp_path):
    make_tiny_model(tmp_path / "base", "phi3", **PHI3)
    folder = train(f"model.name={tmp_path / 'base'}")
    model = AutoModelForCausalLM.from_pretrained(folder.model)
    assert folder.metrics()[-1]["eval/loss"] == pytest.approx(held_out_loss(model, folder), abs=1e-4)


@pytest.mark.parametrize(("kind", "sizes"), [("phi3", PHI3), ("llama", DYNAMIC)])
@pytest.mark.parametrize("choices", [[], [[5, 6, 7], [8]]])
def test_neighbours_change_no_reply(kind, sizes, choices):
    draw = np.random.default_rng(0)
    lengths = [60, 3, 8, 13, 13, 15, 16, 17, 30]
    prompts = [Prompt(id, draw.integers(3, 300, size).tolist(), choices) for id, size in enumerate(lengths)]

    def replies(prompts):
        engine = Engine(tiny(kind, **sizes, initializer_range=0.2), notice=lambda text: None)
        finished = engine.run(prompts, Settings(max_new_tokens=5, stop_ids=[1]))
        return {
            prompt.id: reply.get("tokens") or reply["log_likelihoods"]
            for batch in finished
            for prompt, reply in batch
        }

    together = replies(prompts)
    for prompt in prompts:
        assert together[prompt.id] == pytest.approx(replies([prompt])[prompt.id], abs=1e-4)
