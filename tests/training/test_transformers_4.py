"""An exported model gives the same ids and loss under a real install of transformers 4.51."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_layouts import name_siglip_as_published
from support import CHATML, TINY_ARCHITECTURES, absent, make_tiny_model, make_tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer
from transformers.utils import cached_file

from mixtune.config.schema import Config
from mixtune.data.tokenizer import load_tokenizer
from mixtune.export.hf import Trained, export
from mixtune.models import load
from mixtune.models import lora as adapter
from mixtune.runs.folder import RunFolder

pytestmark = pytest.mark.slow

INSTALL = Path(sys.prefix, "transformers-4")
SCRIPT = Path(__file__).with_name("loaded.py")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No value is a default, so that a key which version 4 does not read shows in the loss.
SIZES = TINY_ARCHITECTURES["llama"] | {"rope_theta": 50.0, "head_dim": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 32}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 4.0, 6.0, 8.0]}
EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
WINDOW = {"sliding_window": 8}
GEMMA3 = SIZES | WINDOW | LINEAR | {"rope_local_base_freq": 7.0, "sliding_window_pattern": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "llama": SIZES | {"rope_scaling": LLAMA3 | SHORT},
    "qwen2": SIZES | {"rope_scaling": {"type": "yarn", "factor": 16.0} | SHORT},
    "qwen3": SIZES,
    "qwen2_moe": SIZES | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": SIZES | EXPERTS | {"tie_word_embeddings": False},
    "mistral": SIZES | WINDOW,
    "mixtral": SIZES | {"num_local_experts": 4},
    "gemma": SIZES,
    "gemma2": SIZES | WINDOW,
    "gemma3_text": GEMMA3,
    "gemma3": {
        "text_config": GEMMA3 | {"vocab_size": 400, "initializer_range": 0.2},
        "vision_config": VISION,
    },
    "gpt_neox": TINY_ARCHITECTURES["gpt_neox"] | {"rotary_emb_base": 50, "rotary_pct": 0.5},
    "gpt2": TINY_ARCHITECTURES["gpt2"],
    "phi": SIZES | {"partial_rotary_factor": 0.75},
    "phi3": SIZES | SHORT | {"rope_scaling": LONGROPE},
    "olmo2": SIZES | LINEAR,
    "granite": SIZES | {"logits_scaling": 4.0},
}
UNTIED = ("gpt2", "gemma3")  # These are also exported with LoRA on their tied head.


@pytest.fixture(scope="module", autouse=True)
def installed():
    if not INSTALL.is_dir():
        absent(INSTALL)


def sentencepiece_style():
    """With a start token, a space before the first word and bytes for the unknown, like Llama 2's."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"aeloHx", "▁a", "ll"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    return LlamaTokenizer(vocabulary, [("▁", "a"), ("l", "l")], add_bos_token=True, chat_template=CHATML)


def with_named_things():
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = {"default": CHATML, "tool_use": "{{ tools | length }} tools\n" + CHATML}
    return tokenizer


def exported(name, folder, targets=None):
    """Export the model `name` as training would after steps that changed nothing; with `targets`, LoRA."""
    lora = {"kind": "lora", "targets": targets} if targets else {}
    config = Config.from_dict({"model": {"name": str(name)}, "adapter": lora, "train": {"seq_len": 64}})
    tokenizer = load_tokenizer(config.model)
    spec = load.Spec.of(config)
    model = load.build(spec, tokenizer.vocab_size)
    embeddings = load.embeddings_of(model, spec, tokenizer)
    folder.mkdir()
    if targets:
        adapter.add(model, spec)
    (folder / "training.json").write_text("{}")
    parameters = {name: value.data for name, value in model.named_parameters() if value.requires_grad}
    trained = Trained(embeddings, parameters, dict(model.named_buffers()))
    export(spec, RunFolder(folder), tokenizer, trained, config.cache_dir)
    return str(folder / "model")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Per family: its base, its export, and what version 4 makes of that."""
    root, bases = tmp_path_factory.mktemp("families"), {}
    for family, sizes in FAMILIES.items():
        bases[family] = root / family
        make_tiny_model(bases[family], family, **json.loads(json.dumps(sizes)))
    name_siglip_as_published(bases["gemma3"])
    sentencepiece_style().save_pretrained(bases["llama"])
    with_named_things().save_pretrained(bases["mistral"])
    try:
        cached_file(SMOLLM2, "model.safetensors")
        bases["SmolLM2"] = SMOLLM2
    except OSError:
        pass  # Its test is skipped, and says so.
    folders = {family: exported(base, root / f"{family}-run") for family, base in bases.items()}
    for family in UNTIED:
        bases[f"{family} untied"] = bases[family]
        folders[f"{family} untied"] = exported(bases[family], root / f"{family}-lora", ["lm_head"])
    child = subprocess.run(
        [sys.executable, SCRIPT, *folders.values()],
        env=os.environ | {"PYTHONPATH": str(INSTALL), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert child.returncode == 0, child.stderr
    old = json.loads(child.stdout.splitlines()[-1])
    assert old["version"].startswith("4.51.")
    return {family: (bases[family], folder, old[folder]) for family, folder in folders.items()}


@pytest.mark.parametrize("family", [*FAMILIES, *(f"{family} untied" for family in UNTIED), "SmolLM2"])
def test_both_versions_load_the_model_that_was_exported(exports, family):
    if family not in exports:
        absent(SMOLLM2)
    base, folder, old = exports[family]
    describe = runpy.run_path(str(SCRIPT))["describe"]
    new = describe(folder)
    assert old == new | {"loss": pytest.approx(new["loss"], abs=1e-4)} and not new["odd weights"]
    tokenizer, model = (
        AutoTokenizer.from_pretrained(base),
        AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
    )
    assert new["ids"] == [tokenizer(text)["input_ids"] for text in runpy.run_path(str(SCRIPT))["TEXTS"]]
    ids = torch.arange(5, 45)[None]
    assert new["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5)
