"""Reasoning under real templates, from a model whose every reply is known."""

import json
import shutil

import pytest
import real_templates
import torch
from support import TINY_ARCHITECTURES
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune import files
from mixtune.data.tokenizer import load_tokenizer
from mixtune.generation.native import decoding
from mixtune.generation.native.core import Engine
from mixtune.inference.ledger import Entry, Ledger
from mixtune.inference.targets.sagemaker import containers
from mixtune.inference.work import Work
from mixtune.models import locate

# What each family's model writes after its generation prompt, and the token that it ends with.
REPLIES = {
    "qwen3": ("<think>\nNegative?\nNo.\n</think>\n\nPositive\nmore", "<|im_end|>"),
    "deepseek_r1_distill": ("Negative?\nNo.\n</think>\n\nPositive\nmore", "</s>"),
    "gptoss": (
        "<|channel|>analysis<|message|>Negative?\nNo.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Positive\nmore",
        "<|return|>",
    ),
}
EXPECTED = {"output": "Positive", "reasoning": "Negative?\nNo."}


@pytest.fixture(scope="module", params=REPLIES)
def family(request, tmp_path_factory):
    """A model's folder, its tokenizer, and the ids of its reply."""
    folder = tmp_path_factory.mktemp(request.param)
    tokenizer = real_templates.make_tokenizer(real_templates.source(request.param))
    tokenizer.save_pretrained(folder)
    sizes = TINY_ARCHITECTURES["llama"] | {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    config = AutoConfig.for_model("llama", eos_token_id=tokenizer.eos_token_id, bos_token_id=None, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder), tokenizer, tokenizer.encode("".join(REPLIES[request.param]), add_special_tokens=False)


@pytest.fixture
def scripted(scoring, family, workers, monkeypatch):
    """The local engine, with each token that it picks replaced by the reply's."""
    folder, _, ids = family
    add = decoding.Draft.add
    monkeypatch.setattr(decoding.Draft, "add", lambda self, token, logprob: add(self, ids[len(self.tokens)]))
    scoring.write(scoring.records[:2])
    return lambda **settings: scoring(model=folder, **settings)


@pytest.mark.parametrize("raw", [False, True])
def test_only_the_answer_is_scored_and_ended_by_a_stop_string(scoring, scripted, raw):
    data = {"raw": True, "system": None} if raw else {}
    # Of a raw prompt nothing says that it opened the reasoning, until that is closed.
    metrics = scripted(max_new_tokens=100, stop=["\nm" if raw else "\n"], data=data)
    assert metrics["predictions/accuracy"] == 0.5
    assert all(line.items() >= EXPECTED.items() and "unfinished" not in line for line in scoring.lines())


def test_a_reply_cut_off_in_its_reasoning_has_no_answer(scoring, scripted, family, capsys):
    _, tokenizer, ids = family
    length = next(n for n in range(len(ids)) if tokenizer.decode(ids[:n]).endswith("Negative"))
    assert scripted(max_new_tokens=length)["predictions/accuracy"] == 0
    assert {(line["reasoning"], line["output"], line["unfinished"]) for line in scoring.lines()} == {
        ("Negative", "", True)
    }
    assert "2 of those were still reasoning" in capsys.readouterr().err


@pytest.mark.parametrize("container", ["handler", "vllm", "lmi", "tgi"])
def test_every_container_gives_the_same_fields(scoring, family, container):
    folder, tokenizer, ids = family
    aws = {"kind": "sagemaker", "s3_uri": "s3://bucket", "role": "arn:aws:iam::123456789012:role/a"}
    config = scoring.config(**aws, container=container, max_new_tokens=100, stop=["\n"])
    with Ledger("") as ledger:
        ledger.fill([Entry(0, "here", scoring.chats()[0], None)])
        work = Work(
            config.inference, config.model, config.seed, locate.find(folder, None, "model.name"), ledger
        )
        (request,) = containers.requests(work, work.inputs.encode(next(ledger.pending(1))), 1)
        body = json.loads(request.line)
        settings = body.get("settings") or body.get("parameters") or body
        assert not settings.get("stop")
        text = tokenizer.decode(ids[:-1], skip_special_tokens=settings.get("skip_special_tokens", True))
        details = {"generated_tokens": len(ids), "tokens": [{"id": id} for id in ids]}
        answer = {
            "handler": {"replies": [{"id": 0, "tokens": ids[:-1], "finish": "stop"}]},
            "vllm": {"id": "a", "choices": [{"text": text}], "usage": {"prompt_tokens": request.sent[0][1]}},
        }.get(container, {"generated_text": body.get("inputs", "") + text, "details": details})
        assert containers.read(work, json.dumps(answer).encode(), request.sent) == ({0: EXPECTED}, {})


@pytest.mark.parametrize("family", ["qwen3"], indirect=True)
def test_a_trained_folder_keeps_its_template_variables_unless_others_are_given(
    scoring, family, workers, monkeypatch
):
    folder, tokenizer, _ = family
    trained = scoring.config(
        top={"model": {"name": folder, "chat_template_args": {"enable_thinking": False}}}
    )
    files.write_json(scoring.folder.training_file, {"format_version": 1, "config": trained.to_dict()})
    load_tokenizer(trained.model).save(shutil.copytree(folder, scoring.folder.model))
    scoring.write(scoring.records[:1])
    asked, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, given, how: asked.extend(given) or run(self, given, how))
    scoring(name="as_trained")
    scoring(name="thinking", top={"model": {"name": folder, "chat_template_args": {"enable_thinking": True}}})
    assert [prompt.tokens for prompt in asked] == [
        tokenizer.apply_chat_template(scoring.chats()[0], add_generation_prompt=True, enable_thinking=value)[
            "input_ids"
        ]
        for value in (False, True)
    ]
