"""`backend.context_parallel`. The reference is one process, which other tests hold to stock transformers."""

import json

import pytest
import reward_runs
from objective_runs import write_sources
from reward_runs import prompts, reward
from support import TINY_ARCHITECTURES, make_tiny_model
from training_runs import assert_same_curve

from mixtune.config.compose import compose
from mixtune.errors import UserError

pytestmark = pytest.mark.slow

# Nine heads in three groups divide among neither two ranks nor four.
UNEVEN = TINY_ARCHITECTURES["mistral"] | {
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "hidden_size": 36,
}
# Experts, sinks and a window in every other layer.
OSS = TINY_ARCHITECTURES["mistral"] | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
OSS |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
SHORT = [
    "task=train",
    "tracking=none",
    "train.precision=fp32",
    "train.steps=3",
    "train.lr=2e-3",
    "train.seq_len=61",
]


def assert_as_one_process(mixtune, command, ranks, sharers):
    mixtune(*command, "backend=single", "hydra.run.dir=one")
    shared = [f"backend.processes={ranks}", f"backend.context_parallel={sharers}"]
    assert f"{sharers} ranks to a row" in mixtune(*command, *shared, "hydra.run.dir=shared")
    assert_same_curve(mixtune.folder / "shared", mixtune.folder / "one")


@pytest.mark.parametrize(
    ("architecture", "sizes", "ranks", "sharers", "own"),
    [
        ("mistral", UNEVEN, 2, 2, ["train.activation_checkpointing=true"]),
        ("mistral", UNEVEN, 4, 4, ["train.micro_batch_size=2"]),
        ("llama", TINY_ARCHITECTURES["llama"], 4, 2, ["adapter=lora", "train.batch_size=1"]),
        ("gpt_oss", OSS, 2, 2, ["objective.router_loss=0.1"]),
        (
            "llama",
            TINY_ARCHITECTURES["llama"] | {"hidden_size": 64},
            2,
            2,
            ["adapter=lora", "model.quantize=nf4"],
        ),
    ],
    ids=["two", "four", "two-pairs-one-idle", "experts-and-sinks", "qlora"],
)
def test_ranks_that_share_rows_give_one_processs_losses(
    mixtune, settings, tmp_path, architecture, sizes, ranks, sharers, own
):
    make_tiny_model(tmp_path / "model", architecture, **sizes)
    assert_as_one_process(mixtune, [*settings, *SHORT, "model.name=model", *own], ranks, sharers)


@pytest.mark.parametrize("kind", ["dpo", "kto", "orpo", "grpo"])
def test_every_causal_objective_does(mixtune, tmp_path, kind):
    if kind == "grpo":
        sources = {
            "asks": prompts(tmp_path, reward=reward("by_ids")),
            "taught": prompts(tmp_path, "taught", teacher="base"),
        }
        command = [*reward_runs.command(tmp_path, **sources), "objective.kl=0.1", "objective.temperature=0.8"]
    else:
        sources = write_sources("kto" if kind == "kto" else "dpo", tmp_path)
        sources["second"]["teacher"] = "base"
        command = [*reward_runs.command(tmp_path, **sources)[:3], f"objective={kind}", "train.batch_size=4"]
    assert_as_one_process(mixtune, [*command, *SHORT], 2, 2)


@pytest.mark.parametrize(
    ("model", "sharers", "said"),
    [
        ("lfm2", 2, "recurrent or convolutional layers"),
        ("bloom", 2, "cannot be trained packed"),
        ("llama", 8, "only 4 attention heads"),
        ("llama", 2, "does not divide the 1 process"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(train, tiny_models, tmp_path, model, sharers, said):
    with pytest.raises(UserError, match=said):
        train(f"model.name={tiny_models(model)}", f"backend.context_parallel={sharers}")
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("own", "said"),
    [
        (["objective=masked"], "for causal models"),
        (["backend.processes=3"], "does not divide"),
        (["backend=ddp"], "needs backend=fsdp"),
        (["backend=deepspeed"], "needs backend=fsdp"),
    ],
)
def test_a_config_that_cannot_share_rows_is_refused(own, said):
    with pytest.raises(UserError, match=said):
        compose(["mixture=file", "mixture.sources.data.path=a.txt", "backend.context_parallel=2", *own])


def test_the_plan_names_it_for_a_row_that_does_not_fit(mixtune, settings, tmp_path):
    make_tiny_model(
        tmp_path / "model", "llama", **TINY_ARCHITECTURES["llama"] | {"max_position_embeddings": 2**20}
    )
    config = json.loads((file := tmp_path / "model/config.json").read_text())
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "head_dim": 128}
    file.write_text(json.dumps(config | sizes))
    command = [*settings, "task=plan", "model.name=model", "train.seq_len=262144", "train.precision=bf16"]
    command += ["backend.device=24", "backend.processes=4", "train.batch_size=4"]

    def plan(name, *own):
        mixtune(*command, *own, f"hydra.run.dir={name}")
        return json.loads((tmp_path / name / "plan.json").read_text())

    whole = plan("whole")
    (advice,) = (way["overrides"] for way in whole["advice"] if "context_parallel" in way["overrides"][0])
    assert not whole["memory"]["fits"] and plan("advised", *advice)["memory"]["fits"]
    halved = plan("halved", "backend.context_parallel=2")["memory"]["activations_gb"]
    assert 0.5 < halved / whole["memory"]["activations_gb"] < 0.6
