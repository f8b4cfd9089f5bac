import dataclasses
import functools
import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from reward_runs import prompts
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune.config import chosen, ranks
from mixtune.config.compose import compose
from mixtune.errors import UserError
from mixtune.experiments.children import identity
from mixtune.models import load
from mixtune.objectives import micro_batches
from mixtune.planning.resources import budget_for
from mixtune.training.sizing import advice, tracing
from mixtune.training.sizing.activations import Blueprint
from mixtune.training.sizing.shape import GB, Shape

pytestmark = pytest.mark.slow

_found = importlib.util.spec_from_file_location("memory", Path(__file__).parents[2] / "benchmarks/memory.py")
simulation = importlib.util.module_from_spec(_found)
_found.loader.exec_module(simulation)

# Wide and shallow: 1.1 billion parameters that are quick to build on the meta device.
WIDE = simulation.architecture("llama", 4, 4096, 14336, 32, 8, 32000, False)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """A function from overrides to the budget of WIDE. Budgets share their traces where they can."""
    folder = tmp_path_factory.mktemp("wide")
    AutoConfig.for_model(**WIDE).save_pretrained(folder)
    models = {}

    @functools.cache
    def budget(*overrides):
        config = chosen.with_fixed_defaults(compose(["mixture=none", f"model.name={folder}", *overrides]))
        if (key := (config.adapter.kind, config.train.seq_len)) not in models:
            models[key] = Blueprint.of(load.Spec.of(config))
        return budget_for(models[key], config.train, config.backend, 0)

    return budget


@pytest.mark.parametrize(
    ("sizes", "overrides"),
    [
        # Soft-capped, so its scores are written out.
        (
            simulation.architecture("gemma2", 5, 256, 512, 8, 4, 500, True, head_dim=32),
            ["adapter=lora", "train.batch_size=2", "train.micro_batch_size=1"],
        ),
        (
            simulation.architecture("olmoe", 4, 1024, 512, 8, 8, 2000, False, num_experts=32),
            ["train.batch_size=2"],
        ),
    ],
    ids=["gemma2", "experts"],
)
def test_the_estimate_is_near_a_simulated_step(sizes, overrides, tmp_path):
    choice, peak = simulation.compare(sizes, ["backend.device=h100", *overrides], tmp_path)
    assert choice.memory.total == pytest.approx(peak, rel=0.1)


def test_auto_shards_only_what_does_not_fit(planned):
    budgets = [
        planned(f"backend.device={name}", f"backend.processes={count}")
        for name, count in [("h100", 1), ("h100", 8), ("l4", 8)]
    ]
    single, whole, sharded = (budget.choose() for budget in budgets)
    assert [single.backend, whole.backend, sharded.backend] == ["single", "ddp", "fsdp"]
    parameters = budgets[0].model.shape.parameters
    assert whole.memory[:3] == (4 * parameters, 4 * parameters, 8 * parameters)
    assert sharded.memory[:3] == (parameters / 2, parameters / 2, parameters)
    assert sharded.fits and "would take" in sharded.reason


def test_a_micro_batch_is_as_large_as_fits(planned):
    three, four = (
        planned("backend.device=h100", f"train.micro_batch_size={rows}").choose() for rows in (3, 4)
    )
    usable = (three.memory.total + four.memory.total) / 2 / GB
    choice = planned(f"backend.device={(usable + 1) / 0.9:.3f}").choose()
    assert choice.fits and choice.micro_batch_tokens == 3 * 2048
    # For the backward pass, each token of each layer keeps at least q, k, v and two vectors of the MLP.
    assert choice.memory.activations > 3 * 2048 * 4 * 2 * (4096 + 2 * 1024 + 2 * 14336)
    assert planned("backend.device=h100").choose().micro_batch_tokens == 16384


def test_full_logits_are_counted(planned):
    chunked = planned("backend.device=h100")
    paths = dataclasses.replace(chunked.model.paths, chunked_head=False)
    full = dataclasses.replace(chunked, model=dataclasses.replace(chunked.model.having(), paths=paths))
    # The log-probabilities and their gradient in fp32, less the 2 GB that a chunk may take.
    added = full.choose().memory.total - chunked.choose().memory.total
    assert added > 16384 * 32000 * 8 - 2 * GB


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("backend.device=t4 backend=ddp backend.processes=8", ["backend=fsdp"]),
        ("backend.device=27 train.micro_batch_size=8", ["train.micro_batch_size=1"]),
        (
            "backend.device=t4 backend=single",
            ["backend.offload=true", "backend.processes=2", "backend.device=", "adapter=lora"],
        ),
    ],
)
def test_the_advice_fits_when_it_is_typed(planned, overrides, expected):
    budget = planned(*overrides.split())
    assert not budget.choose().fits
    ways = advice.advise(budget, other_devices=True)
    assert len(ways) == len(expected)
    for way, override in zip(ways, expected, strict=True):
        followed = planned(*overrides.split(), *way.overrides).choose()
        assert override in " ".join(way.overrides) and not set(way.overrides) & set(overrides.split())
        assert followed.fits and followed.memory.total == pytest.approx(way.memory)


def test_the_advice_does_not_name_lora_when_it_is_on(planned):
    budget = planned("backend.device=4", "backend=single", "adapter=lora")
    ways = advice.advise(budget, other_devices=True)
    assert not budget.choose().fits and ways
    assert not any("adapter=" in override for way in ways for override in way.overrides)


def test_a_model_that_cannot_be_traced_gets_a_rough_estimate_and_says_so(planned, monkeypatch):
    traced = planned("backend.device=h100")
    exact = traced.choose().memory.total
    monkeypatch.setattr(tracing, "trace", lambda *_: torch.empty(1, device="meta").tolist())
    rough = dataclasses.replace(traced, model=traced.model.having())
    assert exact * 0.8 < rough.choose().memory.total < exact * 1.5
    assert "rough" in rough.usage("single").caveat and not traced.usage("single").caveat


def test_a_toy_model_is_not_traced(tiny_model, monkeypatch):
    config = compose(["mixture=none", f"model.name={tiny_model}", "train.seq_len=64"])
    config = chosen.with_fixed_defaults(config)
    traces = []
    monkeypatch.setattr(tracing, "trace", lambda *arguments: traces.append(arguments))
    assert budget_for(Blueprint.of(load.Spec.of(config)), config.train, config.backend, 0).choose().fits
    assert not traces


@pytest.mark.parametrize("kind", ["qwen3", "qwen2_moe", "mixtral"])
def test_flops_are_those_that_torch_counts(kind):
    """Of experts, only the chosen ones count, and a shared one always does."""
    experts = {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
    experts |= {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 64}
    sizes = simulation.architecture(kind, 2, 64, 128, 4, 2, 50, True, head_dim=32, **experts)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes), **eager)
    ids, start = np.arange(9), np.zeros(1, int)
    batch = micro_batches.from_pieces(ids, ids >= 0, start, start + 9, start, packed=False)
    with FlopCounterMode(display=False) as counter:
        model(batch.input_ids).logits.sum().backward()
    shape = Shape.of(model)
    assert shape.flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.03)
    assert shape.parameters == model.num_parameters()


def test_a_gpu_is_named_or_sized_as_people_type_it():
    assert (
        ranks.find_gpu("H100") == ranks.GPUS["h100"] and ranks.find_gpu("A100_80GB") == ranks.GPUS["a100-80"]
    )
    assert [ranks.find_gpu(text).gigabytes for text in ("24", "24GB", "7.5 GiB")] == [24, 24, 7.5]
    for text, hint in [("a100", "of a100-40, a100-80, or"), ("cuda", "h100"), ("0", "above 0"), ("-8", "GB")]:
        with pytest.raises(UserError, match=f"backend.device cannot be.*{hint}"):
            compose([f"backend.device={text}"])


def test_the_device_is_no_part_of_a_job():
    assert identity(compose(["backend.device=h100"])) == identity(compose([]))


def test_planning_for_other_devices_needs_no_weights(mixtune, tiny_model, tmp_path):
    (tmp_path / "wide").mkdir()
    AutoConfig.for_model(**WIDE).save_pretrained(tmp_path / "wide")
    arguments = ["model.name=wide", f"model.tokenizer.name={tiny_model}", "hydra.run.dir=run", "task=plan"]
    arguments += ["backend.device=t4", "backend=ddp", "backend.processes=8", "train.batch_size=8"]
    output = mixtune(*arguments, "train.steps=30", "train.checkpoint_every=10")

    plan = json.loads((tmp_path / "run" / "plan.json").read_text())
    model = 4 * (2 * 32000 * 4096 + 4 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336 + 2 * 4096) + 4096) / GB
    assert plan["setup"].items() >= {"device": "t4", "precision": "fp16", "world_size": 8}.items()
    assert (plan["memory"]["weights_gb"], plan["memory"]["optimizer_gb"]) == (model, 2 * model)
    assert not plan["memory"]["fits"] and plan["advice"][0]["overrides"] == ["backend=fsdp"]
    host, embedding = plan["host_memory"], 4 * 32000 * 4096 / GB
    assert host["rank_0_gb"] - host["other_rank_gb"] == pytest.approx(2 * embedding)
    disk = plan["disk"]
    assert (disk["export_gb"], disk["checkpoints_gb"]) == (model, 2 * 3 * model)
    assert disk["total_gb"] == pytest.approx(3 * 3 * model + disk["token_cache_gb"])
    assert disk["token_cache_gb"] * GB > sum(source["tokens"] for source in plan["sources"].values())
    assert "will not fit" in output and "\n  backend=fsdp (" in output and "optimizer" in output


def test_a_training_says_that_it_ignores_the_device_and_records_its_estimate(mixtune, tmp_path):
    arguments = ["task=train", "tracking=none", "train.steps=1", "hydra.run.dir=run"]
    assert "backend.device=t4 is only for task=plan" in mixtune(*arguments, "backend.device=t4")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["precision"] != "fp16" and summary["micro_batch_tokens"] > 0
    assert 0.3 < summary["estimated_memory_gb"] / summary["metrics"]["peak_memory_gb"] < 3
    assert "already finished" in mixtune(*arguments, "backend.device=h100")


@pytest.mark.parametrize(
    ("recipe", "device"),
    [("qlora_t4", "t4"), ("lora_h100", "h100"), ("full_8xh100", "h100"), ("grpo_8xh100", "h100")],
)
def test_the_recipes_for_an_8b_model_fit(mixtune, tiny_model, tmp_path, recipe, device):
    AutoConfig.for_model(**simulation.MODELS["Qwen3-8B"]).save_pretrained(tmp_path / "8b")
    arguments = [f"experiment=8b_{recipe}", "model.name=8b", f"model.tokenizer.name={tiny_model}"]
    if "grpo" in recipe:
        arguments += ["mixture=file", f"mixture.sources.data.path={prompts(tmp_path)['path']}"]
        arguments += ["mixture.sources.data.label=n"]
    mixtune(*arguments, "task=plan", f"backend.device={device}", "hydra.run.dir=run")
    plan = json.loads((tmp_path / "run" / "plan.json").read_text())
    assert plan["memory"]["fits"] and plan["host_memory"]["rank_0_gb"] < 12 and not plan["memory"]["notes"]
