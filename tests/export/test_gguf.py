"""GGUF files under the real llama-server, beside stock transformers on the model that they were made of."""

import json
import re
import subprocess

import pytest
import real_templates
import torch
from support import CHATML, ROOT, TINY_ARCHITECTURES, absent, make_tiny_model, read_jsonl, write_jsonl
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
from mixtune.errors import JobFailed, UserError
from mixtune.export import place
from mixtune.export.gguf import ollama
from mixtune.models import llama_cpp
from mixtune.models.selftest import SelfTest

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


def test_four_bits_are_measured_as_the_server_runs_them(export, serve, tmp_path, capsys):
    model, _ = make_model(tmp_path / "base", "smollm")
    for _ in range(2):  # An earlier export may be replaced.
        file = export(model=tmp_path / "base", format="gguf", dtype="q4_0") / "model-q4_0.gguf"
    assert file.stat().st_size < 0.25 * (tmp_path / "base/model.safetensors").stat().st_size
    ids = torch.tensor(
        SelfTest.read(str(export(model=tmp_path / "base", dtype="fp32") / "model-fp32")).input_ids
    )
    read = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=str(file), config=model.config)
    theirs, exact = (each(ids[None]).logits[0].log_softmax(-1) for each in (read, model))
    kl = torch.nn.functional.kl_div(theirs, exact, log_target=True, reduction="batchmean").item()
    assert float(re.search(r"within (\S+) nats", capsys.readouterr().out)[1]) == pytest.approx(kl, rel=0.5)


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
CONVERTED = {
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 16,
        "num_hidden_layers": 6,
    },
    "qwen3_moe": _EXPERTS | {"head_dim": 16},
}


@pytest.fixture
def other_family(llama_server, tmp_path):
    """With a published tokenizer, as the converter knows no other."""
    if not llama_cpp.find(llama_cpp.CONVERTER):
        absent(llama_cpp.CONVERTER)

    def make(kind, **own):
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        make_tiny_model(tmp_path / "base", kind, **SIZES | {"vocab_size": len(tokenizer)} | own)
        tokenizer.save_pretrained(tmp_path / "base")
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tokenizer

    return make


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONVERTED)
def test_other_families_go_through_the_converter(export, serve, other_family, tmp_path, kind):
    model, tokenizer = other_family(kind, **CONVERTED[kind])
    file = export(model=tmp_path / "base", format="gguf", dtype="fp32") / "model-fp32.gguf"
    with serve(file) as (_, ask):
        assert distance(ask, model, tokenizer.encode(TEXT)) < 0.02
    place.check_free(file, tmp_path / "base")


@pytest.mark.slow
def test_what_the_converter_gets_wrong_is_not_written(export, other_family, tmp_path):
    other_family("llama", hidden_act="sigmoid")  # It takes every Llama for one with SiLU.
    with pytest.raises(JobFailed, match=r"adds about .* to the loss"):
        export(model=tmp_path / "base", format="gguf", dtype="fp32")
    assert not list(tmp_path.glob("elsewhere/export/*"))


@pytest.mark.slow
def test_a_file_is_scored_and_talks_as_its_model_does(mixtune, llama_server, tmp_path):
    make_model(tmp_path / "base", "smollm")
    words = ["the work", "any form", "this license"]
    write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": f"Name {n}.", "completion": x} for n, x in enumerate(words)]
    )
    source = ["mixture=file", "mixture.sources.data.path=a.jsonl", "mixture.sources.data.holdout=0"]
    scored = ["inference.data.path=a.jsonl", "inference.data.label=completion", "inference.baseline=false"]
    mixtune(
        "model.name=base",
        *source,
        *scored,
        "train.steps=80",
        "train.lr=5e-3",
        "hydra.run.dir=out",
        "tracking=none",
    )
    mixtune.defaults = ["--from", "out"]
    mixtune("task=export", "export.format=gguf", "export.dtype=fp32")
    file = "inference.model=out/export/model-fp32.gguf"
    assert "training saw all 3 records" in mixtune("task=infer", file, "inference.name=shipped")
    assert [line["output"] for line in read_jsonl(tmp_path / "out/shipped.jsonl")] == words
    with mixtune.start("task=chat", file, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.communicate("Name 1.\n", timeout=300)[0] == "any form\n"
    assert "takes no inference.choices" in mixtune("task=infer", file, "inference.choices=[a,b]", ok=False)
    mixtune(
        "task=export", "export.format=gguf", "export.dtype=fp16", "export.path=out/export/model-fp32.gguf"
    )
    assert "changed" in mixtune("task=infer", file, "inference.name=shipped", ok=False)


@pytest.mark.parametrize(("model", "message"), [("gpt2", "for a gpt2 needs"), ("bert", "is for causal")])
def test_other_models_are_refused(export, tiny_models, monkeypatch, model, message):
    monkeypatch.setattr(llama_cpp, "find", lambda program: None)
    with pytest.raises(UserError, match=message):
        export(model=tiny_models(model), format="gguf")


def test_a_tokenizer_with_other_rules_needs_the_converter(export, tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "find", lambda program: None)
    make_model(tmp_path / "base", "smollm")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(tmp_path / "base")
    with pytest.raises(UserError, match="for this tokenizer needs"):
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
