"""Each family's paths beside stock transformers. As a script, it prints the table of docs/models.md."""

import functools
import re

import pytest
import torch
from engine_runs import STOP_IDS, likelihood, make_prompts, one_by_one, replies
from packed_batches import Plain, assert_matches_stock, make_batch
from support import ROOT, TINY_ARCHITECTURES, make_tiny_model
from training_runs import assert_same_curve, pieces_of, stock_loss
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune.errors import UserError
from mixtune.generation.native import attention, prompts
from mixtune.generation.native.core import Engine
from mixtune.launch.world import World
from mixtune.models import load, packing, trials
from mixtune.objectives import base as objectives
from mixtune.objectives.causal import CausalConfig
from mixtune.objectives.causal.loss import CausalObjective as Objective
from mixtune.objectives.transforms import Origin
from mixtune.training.accumulation import Accumulator

pytestmark = pytest.mark.slow

LLAMA = TINY_ARCHITECTURES["llama"]
WINDOW = LLAMA | {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA = LLAMA | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {
    f"linear_{name}": size
    for name, size in {
        "key_head_dim": 8,
        "value_head_dim": 8,
        "num_key_heads": 2,
        "num_value_heads": 4,
    }.items()
}
JAMBA = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_experts": 2,
    "mamba_d_state": 4,
}
FAMILIES = {
    "Llama, SmolLM2": ("llama", LLAMA),
    "Qwen2, Qwen2.5": ("qwen2", LLAMA),
    "Qwen3": ("qwen3", LLAMA | {"head_dim": 8}),
    "Qwen3 MoE": ("qwen3_moe", LLAMA | QWEN_EXPERTS),
    "Qwen3.5": ("qwen3_5_text", DELTA),
    "Qwen3-Next": ("qwen3_next", DELTA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}),
    "Mistral": ("mistral", TINY_ARCHITECTURES["mistral"]),
    "Mixtral": ("mixtral", LLAMA | EXPERTS),
    "Gemma 2": ("gemma2", WINDOW | {"attn_logit_softcapping": 0.5}),
    "Gemma 3": ("gemma3_text", WINDOW),
    "gpt-oss": ("gpt_oss", WINDOW | EXPERTS | {"rope_parameters": {"rope_type": "default"}}),
    "Phi-3": ("phi3", LLAMA),
    "OLMo 2": ("olmo2", LLAMA),
    "LFM2": ("lfm2", TINY_ARCHITECTURES["lfm2"]),
    "Jamba": ("jamba", LLAMA | JAMBA),
    "GPT-2": ("gpt2", TINY_ARCHITECTURES["gpt2"]),
    "Pythia": ("gpt_neox", TINY_ARCHITECTURES["gpt_neox"]),
    "Mamba": ("mamba", TINY_ARCHITECTURES["mamba"]),
    "BLOOM": ("bloom", TINY_ARCHITECTURES["bloom"]),
}


def tiny(family):
    kind, sizes = FAMILIES[family]
    ids = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
    config = AutoConfig.for_model(kind, vocab_size=384, initializer_range=0.2, **ids, **sizes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@functools.cache
def row(family):
    model, notices = tiny(family), []
    is_fast = Engine(model, notice=notices.append).fast_length == float("inf")
    training = "packed" if trials.probe(model)[0].packed else "unpacked"
    return f"| {family} | {training} | {'fast' if is_fast else 'plain'} |"


def table():
    return "\n".join(["| Family | Training | Decoding |", "|---|---|---|", *map(row, FAMILIES)])


def test_the_manual_has_the_table():
    assert re.search(r"\| Family .*?(?=\n\n)", (ROOT / "docs/models.md").read_text(), re.DOTALL)[0] == table()


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(packing, "_TILE", 50)
    monkeypatch.setattr(attention, "_SCORED_QUERIES", 5)


@pytest.mark.parametrize("family", FAMILIES)
def test_training_is_stock(family):
    model = tiny(family)
    paths = trials.probe(model)[0]
    load.enable_activation_checkpointing(model)
    assert_matches_stock(model, tiny(family), paths)


@pytest.mark.parametrize("shared", [0, 12])
@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_is_stock(family, shared):
    model, settings = tiny(family), prompts.Settings(max_new_tokens=6, stop_ids=STOP_IDS)
    engine, asked = Engine(model, notice=lambda _: None), make_prompts(0, 4, shared, longest=14)
    assert replies(engine, asked, settings) == one_by_one(model, asked, settings)
    for prompt, reply in zip(
        asked := make_prompts(1, 2, shared, choices=3),
        sorted(replies(engine, asked, settings).items()),
        strict=True,
    ):
        expected = [likelihood(model, prompt, choice) for choice in prompt.choices]
        assert reply[1]["log_likelihoods"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("family", ["Qwen3 MoE", "Mixtral", "gpt-oss"])
def test_the_router_loss_is_that_of_one_batch_of_all_examples(family, packed):
    model, stock, batch = tiny(family), tiny(family), make_batch([[10], [100, 2, 17], [30, 30, 30, 9, 1]])
    setup = objectives.Setup(CausalConfig(router_loss=0.5))
    objective = Objective(model, trials.FastPaths(packed, packed), torch.float32, setup=setup)
    accumulator = Accumulator(Plain(objective), objective.splitter(World(), 128, None))
    (count_experts,), batch.step = objective.transforms(Origin("", None)), 1
    count_experts(batch, accumulator)
    accumulator.train(accumulator.split(batch), 1 / batch.supervised.sum(), 0, "it")
    # A piece's last token is no input, and a piece with nothing to predict is not run.
    inputs = [torch.tensor(ids[:-1]) for ids, supervised in pieces_of(batch) if any(supervised)]
    ids = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
    theirs = stock(ids, attention_mask=(ids > 0).long(), output_router_logits=True)
    (stock_loss(stock, pieces_of(batch)) + 0.5 * theirs.aux_loss).backward()
    ours = objective.routing.metrics()
    assert ours["router_loss"] == pytest.approx(theirs.aux_loss.item(), abs=1e-5)
    for (name, one), other in zip(model.named_parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, atol=2e-5, rtol=1e-3, msg=name)
    taken = [each[ids.flatten() > 0].topk(2).indices.flatten().bincount() for each in theirs.router_logits]
    assert ours["expert_load"] == pytest.approx(max(each.max() / each.sum() * 4 for each in taken).item())


def test_a_model_without_a_router_is_refused_its_loss(train):
    with pytest.raises(UserError, match="has no router"):
        train("objective.router_loss=0.1")


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("Qwen3-Next", ["backend=fsdp"]),
        ("gpt-oss", ["backend=deepspeed", "backend.stage=3"]),
        ("Qwen3-Next", ["backend=deepspeed", "backend.stage=3"]),
    ],
    ids=["hybrid-fsdp", "sinks-zero3", "hybrid-zero3"],
)
def test_shards_give_the_same_curve_and_load(mixtune, settings, train, tmp_path, family, backend):
    make_tiny_model(tmp_path / "base", FAMILIES[family][0], **FAMILIES[family][1])
    own = [
        f"model.name={tmp_path / 'base'}",
        "objective.router_loss=0.1",
        "train.steps=3",
        "train.warmup=0",
        "train.lr=1.0e-3",
    ]
    split = ["backend.processes=2", "train.micro_batch_size=1", "train.activation_checkpointing=true"]
    output = mixtune(*settings, *own, *backend, *split, "hydra.run.dir=two")
    assert ("trained unpacked" in output) == (family == "Qwen3-Next" and len(backend) > 1)
    assert_same_curve(tmp_path / "two", train(*own).path)
    assert "router_loss" in (tmp_path / "two/metrics.jsonl").read_text()


@pytest.mark.parametrize("family", ["Qwen3.5", "Gemma 2", "gpt-oss", "BLOOM"])
def test_the_plan_foresees_the_path_and_traces_it(train, tmp_path, monkeypatch, family):
    monkeypatch.setattr("mixtune.training.sizing.activations._WORTH_TRACING", 0)
    make_tiny_model(tmp_path / "base", FAMILIES[family][0], **FAMILIES[family][1])
    notes = train("task=plan", f"model.name={tmp_path / 'base'}").plan()["memory"]["notes"]
    assert ["unpacked" in note for note in notes] == [True] * ("unpacked" in row(family))


if __name__ == "__main__":
    print(table())
