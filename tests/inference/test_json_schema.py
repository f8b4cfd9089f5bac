import json
from pathlib import Path

import pytest

from mixtune.errors import UserError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workers")]


@pytest.mark.parametrize("model", ["llama", "lfm2"])  # The packed path, and the plain one.
def test_a_random_model_writes_only_what_fits(scoring, tiny_models, model):
    settings = {"json_schema": scoring.schema(), "max_new_tokens": 150, "model": str(tiny_models(model))}
    scoring(**settings)
    assert scoring.fitting() == 12
    scoring(**settings, samples=3, temperature=2.0, top_p=0.9, name="sampled")
    assert scoring.fitting("sampled") == 36 and len(set(scoring.outputs("sampled"))) > 6


def test_an_output_that_is_cut_off_is_marked(scoring):
    scoring(json_schema=scoring.schema(), max_new_tokens=39, temperature=1.0, samples=3)
    assert 0 < scoring.fitting() < 36


def test_the_model_still_chooses_among_what_is_allowed(scoring):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (kind.from_pretrained(scoring.model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    digits, expected = tokenizer.convert_tokens_to_ids(list("0123456789")), []
    for chat in scoring.chats():
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected.append(str(torch.argmax(model(**inputs).logits[0, -1, digits]).item()))
    scoring(json_schema=scoring.schema({"enum": list(range(10))}))
    assert scoring.outputs() == expected and len(set(expected)) > 1


def test_a_rerun_compares_the_schema_and_not_its_file(scoring, workers):
    file = Path(scoring.schema({"enum": [1, 2]}))
    scoring(json_schema=str(file))
    (moved := file.with_name("moved.json")).write_text(json.dumps({"enum": [1, 2]}, indent=2), "utf-8-sig")
    scoring(json_schema=str(moved))
    with pytest.raises(UserError, match="the schema changed"):
        scoring(json_schema=scoring.schema({"enum": [1, 3]}))
    assert len(workers) == 1


@pytest.mark.parametrize(
    ("schema", "settings", "message"),
    [
        ([1], {}, "must hold an object"),
        ({"type": "text"}, {}, r"no JSON Schema, at \$\.type"),
        ({"type": "array", "uniqueItems": True}, {}, "cannot enforce"),
        ({"$ref": "other.json"}, {}, "cannot enforce"),
        ({}, {"json_schema": "absent.json"}, "there is no file"),
        ({}, {"stop": ["}"]}, "could cut"),
        ({}, {"choices": ["Positive", "Negative"]}, "generates nothing"),
        ({}, {"model": "t5"}, "no causal language model"),
    ],
)
def test_refusals(scoring, workers, tiny_models, schema, settings, message):
    if "model" in settings:
        settings = {"model": str(tiny_models(settings["model"]))}
    with pytest.raises(UserError, match=message):
        scoring(**{"json_schema": scoring.schema(schema)} | settings)
    assert not workers


def test_a_container_that_cannot_enforce_it_is_refused(scoring):
    with pytest.raises(UserError, match="container=vllm or tgi"):
        scoring.config(kind="sagemaker", s3_uri="s3://a/b", role="r", json_schema=scoring.schema())


def test_llama_server_keeps_to_the_schema(scoring, mixtune, llama_server):
    mixtune(
        "task=export",
        f"export.model={scoring.model}",
        "export.format=gguf",
        "export.dtype=fp32",
        "hydra.run.dir=out",
    )
    file = mixtune.folder / "out/export/model-fp32.gguf"
    with llama_server(file, "--threads", "1", "--ctx-size", "512", "--parallel", "1") as (url, _):
        for send in ("messages", "tokens"):
            where = {"kind": "server", "url": url, "send": send, "name": send}
            scoring(
                **where, json_schema=scoring.closed_schema(), max_new_tokens=300, samples=2, temperature=1.0
            )
            assert scoring.fitting(send) == 24
