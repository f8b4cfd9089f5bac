"""model/, adapter/ and the last step are one model, whichever loader reads them."""

import json
import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import TINY_ARCHITECTURES, make_tiny_model, make_tiny_tokenizer
from training_runs import assert_same_curve, held_out_loss, logits
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from mixtune.config.training import Model
from mixtune.data.tokenizer import load_tokenizer
from mixtune.errors import UserError
from mixtune.export import weights
from mixtune.generation.native.core import load_model
from mixtune.models import locate
from mixtune.runs.folder import RunFolder

pytestmark = pytest.mark.slow

LLAMA = TINY_ARCHITECTURES["llama"]
LORA = ("adapter=lora", "adapter.rank=4")
MLP = "adapter.targets=[gate_proj,up_proj,down_proj]"
EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
BASES = {
    "tied": ("llama", LLAMA),
    "untied": ("llama", LLAMA | {"tie_word_embeddings": False}),
    "spare rows": ("llama", LLAMA | {"vocab_size": 400}),
    "head bias": ("phi", LLAMA | {"tie_word_embeddings": False}),
    "scaled embeddings": ("gemma", LLAMA | {"head_dim": 8}),
    "qwen2": ("qwen2", LLAMA),
    "qwen3_moe": ("qwen3_moe", LLAMA | EXPERTS),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 4}),
    "gpt_oss": ("gpt_oss", LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}),
}


@pytest.fixture
def base(tmp_path):
    def make(name):
        architecture, sizes = BASES[name]
        make_tiny_model(tmp_path / "base", architecture, **sizes)
        return tmp_path / "base"

    return make


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    """The override for a tokenizer with two more tokens, 384 and 385, which the mixture uses."""
    tokenizer, folder = make_tiny_tokenizer(), tmp_path_factory.mktemp("larger")
    assert tokenizer.add_tokens(["copyright notice", "shall"]) == 2 and len(tokenizer) == 386
    tokenizer.save_pretrained(folder)
    return f"model.tokenizer.name={folder}"


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def assert_agree(folder):
    """Returns model/."""
    first, *_, last = folder.metrics()
    assert abs(last["eval/loss"] - first["eval/loss"]) > 0.01
    merged = AutoModelForCausalLM.from_pretrained(folder.model)
    assert held_out_loss(merged, folder) == pytest.approx(last["eval/loss"], abs=1e-4)
    if folder.adapter.exists():
        found = locate.find(str(folder.adapter), None, "inference.model")
        own = load_model(found.weights, "fp32", "cpu", found.adapter)
        for model in (own, peft.AutoPeftModelForCausalLM.from_pretrained(folder.adapter)):
            torch.testing.assert_close(logits(model), logits(merged), atol=1e-4, rtol=0)
    return merged


@pytest.mark.parametrize(
    ("name", "targets"),
    [("tied", "lm_head"), ("tied", "embed_tokens,q_proj"), ("scaled embeddings", "all-linear,embed_tokens")],
)
def test_lora_on_one_end_of_a_tied_model(train, base, name, targets):
    folder = train(*LORA, f"model.name={base(name)}", f"adapter.targets=[{targets}]")
    assert not assert_agree(folder).config.tie_word_embeddings
    adapted = "".join(load_file(folder.adapter / "adapter_model.safetensors"))
    assert ("down_proj" in adapted) == ("all-linear" in targets)


@pytest.mark.parametrize(
    ("name", "targets"),
    [(name, "q_proj") for name in ("tied", "untied", "spare rows", "head bias", "scaled embeddings")]
    + [("tied", "lm_head")],
)
def test_lora_trains_and_saves_added_tokens(train, base, larger, name, targets):
    command = (*LORA, f"model.name={base(name)}", larger, f"adapter.targets=[{targets}]")
    trained = assert_agree(train(*command))
    start = AutoModelForCausalLM.from_pretrained(train(*command, "train.lr=0", name="unmoved").model)
    for end in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(trained, end)().weight != getattr(start, end)().weight).any(1)
        assert moved[384:386].all() and (targets == "lm_head" or moved.sum() == 2)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_lora_adapts_experts(train, base, name):
    start = dict(AutoModelForCausalLM.from_pretrained(folder := base(name)).named_parameters())
    merged = assert_agree(train(*LORA, f"model.name={folder}", MLP))
    moved = {name for name, value in merged.named_parameters() if not torch.equal(value, start[name])}
    stacks = ("gate_up_proj", "down_proj")
    assert moved == {f"model.layers.{layer}.mlp.experts.{stack}" for layer in (0, 1) for stack in stacks}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["adapter.targets=[up_proj]"], "gate_proj and up_proj in one matrix"),
        ([MLP, "adapter.dropout=0.1"], "adapter.dropout cannot be applied to experts"),
        (["adapter.targets=[fc1]"], "no module 'fc1'. It has: .*q_proj.*gate_up_proj"),
    ],
)
def test_targets_that_cannot_work_are_refused(train, base, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*LORA, f"model.name={base('qwen3_moe')}", *overrides)


@pytest.mark.parametrize("targets", ["q_proj,v_proj", "lm_head"])
def test_training_goes_on_from_an_adapter(train, larger, targets):
    first = train(*LORA, larger, f"adapter.targets=[{targets}]", name="first")
    for kind in ("lora", "none"):
        second = train(f"adapter={kind}", f"model.name={first.adapter}", name=kind)
        assert second.metrics()[0]["eval/loss"] == pytest.approx(first.metrics()[-1]["eval/loss"], abs=1e-4)
        assert second.adapter.exists() == (kind == "lora")
        assert_agree(second)
    with pytest.raises(UserError, match=r"its rank is 4, not adapter\.rank=8; it does not adapt o_proj"):
        train("adapter=lora", "adapter.rank=8", "adapter.targets=[o_proj]", f"model.name={first.adapter}")


def test_a_tokenizer_that_the_model_type_would_override_is_kept(train, base, tiny_model, capsys):
    folder = train(f"model.name={base('qwen2')}", f"model.tokenizer.name={tiny_model}")
    text = "cafe\u0301"  # Qwen2's rules join the accent to its letter.
    trained = AutoTokenizer.from_pretrained(tiny_model).encode(text)
    assert load_tokenizer(Model(name=str(folder.model))).hf.encode(text) == trained
    assert AutoTokenizer.from_pretrained(folder.model).encode(text) != trained, "the work-around can go"
    assert "PreTrainedTokenizerFast.from_pretrained" in capsys.readouterr().err


def test_added_tokens_and_experts_on_shards(train, mixtune, settings, base, larger, tmp_path):
    command = (*LORA, f"model.name={base('qwen3_moe')}", larger, MLP, "train.steps=3", "train.warmup=0")
    mixtune(
        *settings, *command, "train.lr=2e-2", "backend=fsdp", "backend.processes=2", "hydra.run.dir=shards"
    )
    assert_same_curve(tmp_path / "shards", train(*command).path, tolerance=1e-3)
    assert_agree(RunFolder(tmp_path / "shards"))


def test_an_adapter_on_random_weights_gets_its_base(train):
    assert_agree(train(*LORA, "model.init=random"))


@pytest.mark.parametrize("kind", ["none", "lora"])
def test_a_head_of_its_own_survives_a_config_that_says_tied(train, base, kind):
    edit((folder := base("untied")) / "config.json", tie_word_embeddings=True)
    assert not assert_agree(train(f"adapter={kind}", f"model.name={folder}")).config.tie_word_embeddings


def test_a_head_that_the_base_lacks_reaches_the_adapter(train, base):
    weights = load_file(file := base("untied") / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, file, {"format": "pt"})
    assert_agree(train(*LORA, f"model.name={file.parent}"))


def test_shards_permissions_end_tokens_and_side_files(train, tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model, tmp_path / "base")
    # transformers loads a temperature without sampling, and refuses to save one.
    edit(folder / "generation_config.json", eos_token_id=[1, 0], temperature=0.6, _from_model_config=False)
    side_files = {"tokenizer.model": b"\x0a\x00pieces", "preprocessor_config.json": b'{"size": 8}'}
    for name, content in side_files.items():
        (folder / name).write_bytes(content)
    assert weights._SHARD_SIZE == "4GB"
    monkeypatch.setattr(weights, "_SHARD_SIZE", "60KB")
    usual = os.umask(0o027)
    try:
        run = train(*LORA, f"model.name={folder}")
    finally:
        os.umask(usual)
    assert_agree(run)
    assert len(list(run.model.glob("model-*.safetensors"))) > 1
    written = [*run.model.iterdir(), *run.adapter.iterdir(), *run.checkpoints.glob("*/*")]
    assert {path.stat().st_mode & 0o777 for path in written} == {0o640}
    generation = GenerationConfig.from_pretrained(run.model)
    assert (generation.eos_token_id, generation.temperature) == ([1, 0, 2], 0.6)
    assert {name: (run.model / name).read_bytes() for name in side_files} == side_files
