"""Whole runs of each objective: what they export, and what stock loaders and inference make of that."""

import json
import shutil

import pytest
import torch
import transformers
from objective_runs import MODELS, overrides, records
from peft import AutoPeftModelForSeq2SeqLM, AutoPeftModelForSequenceClassification
from support import read_jsonl, write_jsonl

from mixtune.errors import UserError
from mixtune.objectives.reference import Reference

pytestmark = pytest.mark.slow

LORA = ["adapter=lora", "adapter.rank=4"]


@pytest.fixture
def run(train, tmp_path, tiny_models):
    def run(kind, *own, model=None, name="run"):
        usual = overrides(kind, tmp_path, tiny_models(model or MODELS[kind]))
        return train(*usual, f"cache_dir={tmp_path / 'cache'}", *own, name=name)

    return run


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """Overrides that score these records after training, in this process."""
    from mixtune.inference.targets.local import target as local

    monkeypatch.setattr(local, "run_ranks", lambda _, payload, __, **___: local.worker(payload))

    def scored(data, label=None):
        file = write_jsonl(tmp_path / "test.jsonl", data)
        return ["task=run", f"inference.data.path={file}", f"inference.data.label={label or 'null'}"]

    return scored


@pytest.mark.parametrize("adapter", [[], LORA])
@pytest.mark.parametrize(
    ("kind", "model"),
    [*MODELS.items(), ("masked", "bert"), ("masked", "distilbert"), ("seq2seq", "flan"), ("seq2seq", "bart")],
)
def test_the_export_is_the_model_of_the_last_step(run, kind, model, adapter):
    """A run from the export starts where this one ended; for preferences, on the source without any."""
    folder = run(kind, *adapter, "train.activation_checkpointing=true", model=model)
    first, *_, last = folder.metrics()
    again = run(kind, f"model.name={folder.model}", model=model, name="again").metrics()[0]
    name = "eval/loss/first" if kind == "classify" else "eval/loss/second"
    assert first[name] != pytest.approx(last[name], abs=1e-3)
    assert again[name] == pytest.approx(last[name], abs=1e-4)
    assert (folder.model / "chat_template.jinja").exists() == (kind in ("dpo", "kto"))


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_preferences_start_even_and_are_learnt(run, kind):
    first, *steps, last = run(kind, "train.steps=12", "train.lr=3e-3", "train.batch_size=8").metrics()
    even = {"loss": 0.6931 if kind == "dpo" else 0.5, "reward_accuracy": 0.5, "reward_margin": 0}
    assert {name: first[f"eval/{name}/first"] for name in even} == pytest.approx(even, abs=1e-4)
    assert steps[0]["reward_accuracy/first"] == 0.5 and steps[-1]["reward_margin/first"] > 0.05
    assert last["eval/reward_accuracy"] == last["eval/reward_accuracy/first"]
    assert not [name for name in last if "reward" in name and name.endswith("second")]


def test_references_are_scored_once_for_each_model(run, monkeypatch, tmp_path):
    counts, score = [], Reference._score
    monkeypatch.setattr(Reference, "_score", lambda *given: counts.append(len(given[2])) or score(*given))

    def scores(name, *own):
        counts.clear()
        return run("dpo", "train.steps=8", *own, name=name), sum(counts)

    (first, count), (second, none) = scores("first"), scores("second", "objective.beta=0.5", "train.lr=0.1")
    assert (count, none) == (30, 0) and second.metrics()[0]["eval/loss/first"] == pytest.approx(
        0.6931, abs=1e-4
    )
    assert scores("onward", f"model.name={first.model}")[1] == 30
    for file in (tmp_path / "cache/references").glob("*/*.json"):
        file.write_text(file.read_text().replace("1", "2"))
    damaged, count = scores("damaged")
    assert count == 30 and damaged.metrics()[-1]["eval/loss"] == first.metrics()[-1]["eval/loss"]


def test_a_preference_run_refuses_to_continue_on_another_base(run, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    folder = run("dpo", f"model.name={base}")
    shutil.move(folder.model / "model.safetensors", base / "model.safetensors")
    shutil.rmtree(folder.model)
    with pytest.raises(UserError, match=r"the base model .* has changed"):
        run("dpo", f"model.name={base}")


@pytest.mark.parametrize("kind", MODELS)
def test_the_adaptive_sampler_steers_every_objective(run, kind):
    aim = ["sampler.kind=adaptive", "train.eval_sources=[first]", "train.steps=30", "train.lr=1e-3"]
    steered = run(kind, *aim, "train.packing=false")
    assert steered.plan()["pilot"]["targets"]["first"]["sources"].keys() == {"second"}
    # The pilot has left no trace in the weights.
    assert steered.metrics()[0] == pytest.approx(
        run(kind, "train.packing=false", aim[1], name="plain").metrics()[0], abs=1e-5
    )


@pytest.mark.parametrize("kind", MODELS)
def test_half_precision_stays_close(run, kind):
    exact, narrow = (
        run(kind, f"train.precision={each}", "train.lr=1e-3", name=each) for each in ("fp32", "bf16")
    )
    for name in ("loss", "grad_norm"):
        assert narrow.metrics()[1][name] == pytest.approx(exact.metrics()[1][name], rel=0.1)


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        ("dpo", "(rejected)"),
        ("kto", "desirable)"),
        ("masked", "</s>"),
        ("seq2seq", "</s>[["),
        ("classify", "(class '"),
    ],
)
def test_the_plan_shows_an_example_and_traces_the_memory(run, monkeypatch, capsys, kind, shown):
    monkeypatch.setattr("mixtune.training.sizing.activations._WORTH_TRACING", 0)
    memory = run(kind, "task=plan").plan()["memory"]
    assert shown in capsys.readouterr().out and memory["notes"] == [] and memory["activations_gb"] > 0


@pytest.mark.parametrize("adapter", [[], LORA])
@pytest.mark.parametrize("model", ["bert", "xlm-roberta", "distilbert", "gpt2"])
def test_each_head_is_a_stock_classifier(run, scored, model, adapter):
    data = records("classify", 10, seed=5)
    folder = run("classify", *adapter, *scored(data, "label"), "inference.baseline=true", model=model)
    texts, lines = [each["text"] for each in data], read_jsonl(folder.path / "predictions.jsonl")
    for place in (folder.model, folder.model / "heads/first"):
        theirs = transformers.pipeline("text-classification", str(place))(texts, top_k=None, batch_size=4)
        for line, scores in zip(lines, theirs, strict=True):
            assert line["probabilities"] == pytest.approx(
                {each["label"]: each["score"] for each in scores}, abs=1e-5
            )
            assert line["output"] == scores[0]["label"]
    second = transformers.pipeline("text-classification", str(folder.model / "heads/second"))
    assert second.model.config.id2label == {0: "blue", 1: "green", 2: "red"}
    assert (folder.model / "heads/second/trunk.safetensors").samefile(folder.model / "trunk.safetensors")
    if adapter:
        logits = AutoPeftModelForSequenceClassification.from_pretrained(folder.adapter)(
            **(inputs := second.tokenizer(texts[0], return_tensors="pt"))
        ).logits
        torch.testing.assert_close(logits[:, 2:], second.model(**inputs).logits, atol=1e-4, rtol=0)


def test_a_class_that_the_model_knows_keeps_its_weights(run, tmp_path):
    only = {"first": json.loads(overrides("classify", tmp_path, "")[1].partition("=")[2])["first"]}
    folder = run("classify", f"mixture.sources={json.dumps(only)}")
    assert (folder.model / "model.safetensors").exists() and not (folder.model / "heads").exists()
    onward = run("classify", f"model.name={folder.model}", name="onward")
    assert onward.metrics()[0]["eval/loss/first"] == pytest.approx(
        folder.metrics()[-1]["eval/loss/first"], abs=1e-5
    )


@pytest.mark.parametrize(("model", "adapter"), [("t5", []), ("flan", []), ("bart", LORA)])
def test_an_encoder_decoder_answers_as_stock_generate(run, scored, model, adapter):
    data = records("seq2seq", 12, seed=5)
    folder = run(
        "seq2seq", *adapter, *scored(data), "inference.max_new_tokens=6", "train.steps=8", model=model
    )
    loader, place = (
        (AutoPeftModelForSeq2SeqLM, folder.adapter)
        if adapter
        else (transformers.AutoModelForSeq2SeqLM, folder.model)
    )
    stock, tokenizer = loader.from_pretrained(place), transformers.AutoTokenizer.from_pretrained(place)
    inputs = [tokenizer(each["prompt"], return_tensors="pt")["input_ids"] for each in data]
    theirs = [stock.generate(input_ids=ids, max_new_tokens=6, forced_eos_token_id=None)[0] for ids in inputs]
    outputs = [line["output"] for line in read_jsonl(folder.path / "predictions.jsonl")]
    assert any(outputs) and outputs == tokenizer.batch_decode(theirs, skip_special_tokens=True)

    choices = ["the work", "any form of this"]
    run(
        "seq2seq",
        *scored(data),
        "task=infer",
        "inference.name=picked",
        f"inference.choices={choices}",
        model=model,
    )
    labels = [tokenizer(each, return_tensors="pt")["input_ids"] for each in choices]
    for ids, line in zip(inputs, read_jsonl(folder.path / "picked.jsonl"), strict=True):
        totals = torch.stack([-stock(input_ids=ids, labels=each).loss * each.numel() for each in labels])
        assert list(line["probabilities"].values()) == pytest.approx(totals.softmax(0).tolist(), abs=1e-4)


def test_a_text_too_long_for_a_classifier_is_an_error_or_truncated(run, scored):
    data = [{"text": "the work " * 99}, {"text": "any form"}]
    folder = run("classify", *scored(data), "inference.on_too_long=truncate", model="xlm-roberta")
    assert ["truncated" in line for line in read_jsonl(folder.path / "predictions.jsonl")] == [True, False]
    run("classify", *scored(data), "task=infer", "inference.name=whole", "inference.max_errors=1")
    assert "pass the limit of 64" in read_jsonl(folder.path / "whole.jsonl")[0]["error"]


@pytest.mark.parametrize(
    ("kind", "own", "message"),
    [
        ("masked", [], "gives neither replies nor classes"),
        ("classify", ["inference.choices=[a, b]"], "has its own classes"),
        ("classify", [], "the label 'red', which is no class of the model .bad, good.*heads/"),
        ("seq2seq", ["inference.kind=server", "inference.url=http://127.0.0.1:9/v1"], "Use inference=local"),
    ],
)
def test_an_inference_that_cannot_work_is_refused_before_training(run, scored, tmp_path, kind, own, message):
    with pytest.raises(UserError, match=message):
        run(kind, *scored(records("colours", 3), "label"), *own)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("kind", "model", "message"),
    [
        ("masked", "llama", "needs an encoder.* suits objective=causal or objective=classify"),
        ("seq2seq", "bert", "needs an encoder-decoder.* suits objective=classify or objective=masked"),
        ("dpo", "t5", "needs a causal language model.* suits objective=seq2seq"),
        ("classify", "bart", "suits objective=seq2seq"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_before_tokenizing(run, tmp_path, kind, model, message):
    with pytest.raises(UserError, match=message):
        run(kind, model=model)
    assert not (tmp_path / "cache/sources").exists()


def test_a_decoder_with_no_first_token_is_refused_before_tokenizing(run, tmp_path, tiny_models):
    config = shutil.copytree(tiny_models("t5"), tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"decoder_start_token_id": None}))
    with pytest.raises(UserError, match="has no decoder_start_token_id"):
        run("seq2seq", f"model.name={config.parent}")
    assert not (tmp_path / "cache/sources").exists()


def test_an_encoder_refuses_rows_longer_than_its_positions(run):
    with pytest.raises(UserError, match=r"has 64 positions. Set train.seq_len=64"):
        run("masked", "train.seq_len=65")
