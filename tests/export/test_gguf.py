"""GGUF files under the real llama-server, beside stock transformers on the model that they were made of."""

import json

import pytest
import real_templates
import torch
from support import CHATML, ROOT, TINY_ARCHITECTURES, make_tiny_model
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import (
    AddedToken,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)
from transformers.convert_slow_tokenizer import TikTokenConverter

from mixtune.config.inference import Inference
from mixtune.config.training import Model
from mixtune.data.tokenizer import load_tokenizer
from mixtune.errors import UserError
from mixtune.export.gguf import ollama

TEXT = "It's the Licensor's work of 20245 words:\n\n\t(naïve)  日本語 😀 YOU'LL copyright"
CHAT = [{"role": "user", "content": "Name a work under this license, in 2024."}]
SIZES = TINY_ARCHITECTURES["llama"] | {"vocab_size": 720, "hidden_size": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
CASES = {
    "smollm": ("llama", {}),
    "llama-bpe": (
        "llama",
        {"tie_word_embeddings": False, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    ),
    "gpt-2": ("qwen2", {"rope_parameters": YARN}),
    "qwen2": ("qwen3", {"head_dim": 32}),
    "sentencepiece": (
        "mistral",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0}},
    ),
}


def make_tokenizer(kind):
    """Small, with the rules by which that family splits text. Qwen's and Llama 3's are transformers' own."""
    inner = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece", ignore_merges=kind == "llama-bpe"))
    specials, alphabet = ["<s>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    by_words, as_bytes = (pre_tokenizers.ByteLevel(False, use_regex=each) for each in (True, False))
    inner.decoder = decoders.ByteLevel()
    inner.pre_tokenizer = {
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), by_words]),
        "llama-bpe": pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated"), as_bytes]
        ),
        "qwen2": Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
        "sentencepiece": pre_tokenizers.Metaspace(),
    }.get(kind, by_words)
    trainer = trainers.BpeTrainer(
        vocab_size=450,
        special_tokens=specials,
        initial_alphabet=alphabet * (kind != "sentencepiece"),
        show_progress=False,
    )
    inner.train_from_iterator([(ROOT / "LICENSE").read_text(), "20245 " * 99], trainer)
    if kind == "sentencepiece":
        stored = json.loads(inner.to_str())
        stored["model"]["vocab"] |= {f"<0x{byte:02X}>": 450 + byte for byte in range(256)}
        inner = Tokenizer.from_str(json.dumps(stored | {"pre_tokenizer": None}))
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        inner.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
    starts = kind in ("llama-bpe", "sentencepiece")
    if starts:
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = "{{ bos_token }}" * starts + CHATML
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner,
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=template,
        mixtune_verbatim=True,
    )
    tokenizer.add_tokens([AddedToken("copyright", normalized=False)])
    return tokenizer


@pytest.fixture
def serve(llama_server):
    return lambda file: llama_server(file, "--threads", "1", "--ctx-size", "256", "--parallel", "1")


def make_model(folder, kind):
    architecture, own = CASES[kind]
    make_tiny_model(folder, architecture, **SIZES | own)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), make_tokenizer(kind)
    for value in model.parameters():  # Norms of 1 and biases of 0 would hide that they are left out.
        value.data += 0.2 * torch.randn_like(value) * (value.ndim == 1)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model, tokenizer


def distance(ask, model, ids):
    """Between the server's log-probabilities of the likeliest next tokens and stock transformers'."""
    answer = ask(
        "/completion",
        prompt=ids,
        n_predict=1,
        n_probs=20,
        temperature=0,
        logit_bias=[[ids[-1], 999]],
        cache_prompt=False,
    )
    exact = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)
    return max(
        abs(each["logprob"] - exact[each["id"]].item())
        for each in answer["completion_probabilities"][0]["top_logprobs"]
    )


@pytest.mark.parametrize("kind", CASES)
def test_the_server_reads_and_predicts_as_transformers(export, serve, tmp_path, kind):
    model, tokenizer = make_model(tmp_path / "base", kind)
    with serve(export(model=tmp_path / "base", format="gguf", dtype="fp32") / "model-fp32.gguf") as (_, ask):
        ids = tokenizer.encode(TEXT)
        assert ask("/tokenize", content=TEXT, add_special=True)["tokens"] == ids
        prompt = ask("/apply-template", messages=CHAT)["prompt"]
        chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == chat
        assert distance(ask, model, ids) < 2e-3


@pytest.mark.parametrize(("dtype", "limit"), [("fp16", 0.03), ("bf16", 0.2), ("q8_0", 0.4)])
def test_narrower_weights(export, serve, tmp_path, dtype, limit):
    model, tokenizer = make_model(tmp_path / "base", "smollm")
    file = export(model=tmp_path / "base", format="gguf", dtype=dtype) / f"model-{dtype}.gguf"
    assert (
        file.stat().st_size
        < (0.35 if dtype == "q8_0" else 0.6) * (tmp_path / "base/model.safetensors").stat().st_size
    )
    with serve(file) as (_, ask):
        assert distance(ask, model, tokenizer.encode(TEXT)) < limit
    export(model=tmp_path / "base", format="gguf", dtype=dtype)  # An earlier export may be replaced.


@pytest.mark.parametrize(("model", "message"), [("gpt2", "this model is gpt2"), ("bert", "is for causal")])
def test_other_models_are_refused(export, tiny_models, model, message):
    with pytest.raises(UserError, match=message):
        export(model=tiny_models(model), format="gguf")


def test_a_tokenizer_with_other_rules_is_refused(export, tmp_path):
    make_model(tmp_path / "base", "smollm")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(tmp_path / "base")
    with pytest.raises(UserError, match="splits text in a way that is not written"):
        export(model=tmp_path / "base", format="gguf")


def modelfile(folder, template, **inference):
    real_templates.make_tokenizer(template).save_pretrained(folder)
    tokenizer = load_tokenizer(Model(str(folder)))
    return ollama.modelfile(tokenizer, tokenizer.stop_ids, "my model.gguf", Inference.of(**inference))


def test_the_modelfile(tmp_path):
    assert modelfile(tmp_path, """{{ '{"a"' }}""" + CHATML) == (
        'FROM "./my model.gguf"\nTEMPLATE """{{ if .System }}'
        '{{ "\\x7b" }}{{ "\\x22" }}a{{ "\\x22" }}<|im_start|>system\n{{ .System }}<|im_end|>\n'
        "<|im_start|>user\n"
        '{{ else }}{{ "\\x7b" }}{{ "\\x22" }}a{{ "\\x22" }}<|im_start|>user\n{{ end }}'
        '{{ range $at, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        "{{ if eq (len (slice $.Messages $at)) 1 }}<|im_end|>\n<|im_start|>assistant\n"
        "{{ else }}<|im_end|>\n<|im_start|>assistant\n{{ end }}"
        '{{ else }}{{ if eq .Role "assistant" }}{{ .Content }}<|im_end|>\n<|im_start|>user\n{{ end }}'
        '{{ end }}{{ end }}"""\n'
        "PARAMETER temperature 0\nPARAMETER top_p 1\nPARAMETER top_k 0\nPARAMETER repeat_penalty 1\n"
        'PARAMETER stop "</s>"\nPARAMETER stop "<|im_end|>"\n'
    )
    sampled = modelfile(tmp_path, CHATML, temperature=0.7, top_p=0.9, stop=["END"])
    assert "temperature 0.7\nPARAMETER top_p 0.9\n" in sampled and sampled.endswith('stop "END"\n')


def test_a_template_that_counts_its_turns_is_left_to_ollama(tmp_path, capsys):
    assert "TEMPLATE" not in modelfile(
        tmp_path, CHATML.replace("<|im_start|>{{", "{{ loop.index }}<|im_start|>{{")
    )
    assert "has no TEMPLATE" in capsys.readouterr().err
