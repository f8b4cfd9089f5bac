"""What tests share: tiny models and a way to run the real command."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SIZES, "num_key_value_heads": 2, "max_position_embeddings": 512}
TINY_ARCHITECTURES = {
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {**_SIZES, "max_position_embeddings": 512},
    "mistral": {**_LLAMA, "sliding_window": 8},
    "granite": {**_LLAMA, "logits_scaling": 4.0},
    "cohere": {**_LLAMA, "logit_scale": 0.5},
    "gemma2": {**_LLAMA, "head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "phimoe": {**_LLAMA, "sliding_window": 32, "num_local_experts": 2, "router_jitter_noise": 0.0},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
}


def absent(what):
    """Skip the test, except in CI, where it must run."""
    import pytest

    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is absent")


def needed(module):
    """Of the dev extra. The environment of the lowest versions leaves that out on purpose."""
    import pytest

    if importlib.util.find_spec(module) is None:
        (pytest.skip if Path(sys.prefix).name == ".venv-lowest" else absent)(module)
    return importlib.import_module(module)


def make_tiny_tokenizer():
    """Byte-level BPE whose pad token is its end token, like SmolLM2's."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = "system\nuser\nassistant\nPositive Negative " * 50 + (ROOT / "LICENSE").read_text()
    tokenizer.train_from_iterator([words], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHATML
    )


def make_tiny_model(folder, architecture, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tiny_tokenizer()
    end = tokenizer.eos_token_id
    # Wide initial weights make a leak between examples show in the loss.
    defaults = {"vocab_size": len(tokenizer), "initializer_range": 0.2}
    config = AutoConfig.for_model(
        architecture, bos_token_id=0, eos_token_id=end, pad_token_id=end, **(defaults | settings)
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_pipeline(folder, typed, folders):
    """The config of each stage, by name."""
    import hydra

    from mixtune.config import compose
    from mixtune.experiments import stages
    from mixtune.runs.folder import RunFolder

    cleaned = compose.clean(typed, folders)
    with compose.initialized(folders):
        composed = hydra.compose(compose.PRIMARY, cleaned)
    listed = stages.read(composed, cleaned, folders, lambda name, _: RunFolder(folder / name))
    return {stage.name: stage.config for stage in listed}


class Command:
    """Runs `mixtune` in `folder`. Later overrides win over the ones given here.

    It is forked from a process that has the libraries loaded. `fresh=True` starts a new interpreter.
    """

    def __init__(self, folder, model, store):
        self.folder = folder
        self.defaults = [f"model.name={model}", f"cache_dir={folder / 'cache'}", f"tracking.uri={store}"]

    def argv(self, *arguments):
        given = {str(argument).partition("=")[0] for argument in arguments}
        defaults = [default for default in self.defaults if default.partition("=")[0] not in given]
        return [sys.executable, "-m", "mixtune", *defaults, *map(str, arguments)]

    def start(self, *arguments, fresh=False, **options):
        """Start it in the background; stdout and stderr arrive together."""
        import forked  # Not above, as the first release, which lacks its server, records with this file.

        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        popen = subprocess.Popen if fresh else forked.popen
        return popen(self.argv(*arguments), cwd=self.folder, **(pipes | options))

    def __call__(self, *arguments, ok=True, **options):
        """Run it to its end, check its exit status against `ok`, and return what it printed."""
        with self.start(*arguments, **options) as process:
            try:
                output, _ = process.communicate(timeout=600)
            finally:
                process.kill()
        assert (process.returncode == 0) == ok, output
        return output
