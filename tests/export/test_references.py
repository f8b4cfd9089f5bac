"""A stored run refers to things outside its folder. None of them can change unnoticed, and no loader can get
another model than the one that was trained."""

import json
import shutil

import pytest
import torch
from objective_runs import records
from safetensors.torch import load_file, save_file
from support import Command, write_jsonl
from transformers import AutoModelForSequenceClassification
from written_runs import mlflow_runs

from mixtune import generation
from mixtune.errors import UserError
from mixtune.generation.native import handler
from mixtune.models import selftest
from mixtune.runs.folder import RunFolder

SHORT = ("mixture=file", "train.steps=4", "train.checkpoint_every=2", "train.lr=0.01", "train.precision=fp32")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].flip(0)}, folder / "model.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model, shared_store):
    root = tmp_path_factory.mktemp("referring")
    base, data = (
        shutil.copytree(tiny_model, root / "base"),
        write_jsonl(root / "a.jsonl", records("seq2seq", 30)),
    )
    keys = [*SHORT, f"mixture.sources.data.path={data}", "adapter=lora", "tracking.experiment=referring"]
    Command(root, base, shared_store)(*keys, "hydra.run.dir=run")
    return root


@pytest.fixture
def base(trained, tiny_model):
    yield trained / "base"
    shutil.copytree(tiny_model, trained / "base", dirs_exist_ok=True)


def test_other_base_weights_are_refused_on_every_route(trained, base, export, mixtune, tmp_path):
    run = RunFolder(trained / "run")
    moved = shutil.copytree(run.adapter, tmp_path / "moved")
    change_weights(base)
    for model in (run.adapter, run.checkpoints / "step-000002"):
        with pytest.raises(UserError, match=r"has changed since .*model\.safetensors"):
            export(model=model)
    with pytest.raises(UserError, match="not the model that was exported"):
        export(model=moved)
    data = trained / "a.jsonl"
    for adapter, cause in ((run.adapter, "has changed since"), (moved, "not the model that was exported")):
        keys = [f"model.name={adapter}", "tracking=none"]
        assert cause in mixtune(*keys, "task=infer", f"inference.data.path={data}", ok=False)
        assert cause in mixtune(*keys, *SHORT, f"mixture.sources.data.path={data}", "adapter=lora", ok=False)
    assert (export(model=run.model) / "model-bf16").is_dir()


def test_a_checkpoint_is_not_joined_to_another_template(trained, base, export):
    (base / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    with pytest.raises(UserError, match=r"chat template .* has changed"):
        export(model=trained / "run/checkpoints/step-000002")


def test_a_later_inference_leaves_the_command_of_the_training(trained, tiny_model, shared_store):
    run = RunFolder(trained / "run")
    command = run.summary()["command"]
    keys = ["task=infer", "inference.data.path=a.jsonl", "inference.max_new_tokens=2", "hydra.run.dir=run"]
    Command(trained, tiny_model, shared_store)(*keys, "tracking.experiment=referring")
    assert run.summary()["command"] == command and "predictions" in run.summary()["inference"]
    (tracked,) = mlflow_runs(shared_store, "referring")
    assert "adapter=lora" in tracked.data.tags["mixtune.command"]


def test_a_classifiers_checkpoint_keeps_its_classes_whatever_becomes_of_the_data(
    mixtune, tiny_models, export, tmp_path
):
    data = write_jsonl(tmp_path / "a.jsonl", records("classify", 30))
    keys = [f"model.name={tiny_models('bert')}", "objective=classify", f"mixture.sources.data.path={data}"]
    mixtune(*SHORT, *keys, "tracking=none", "hydra.run.dir=run")
    run, ids = RunFolder(tmp_path / "run"), torch.arange(5, 20)[None]
    final = AutoModelForSequenceClassification.from_pretrained(run.model)
    for change in (lambda: data.write_text(data.read_text().replace('": "bad"', '": "poor"')), data.unlink):
        change()
        path = export(run.path, model=run.checkpoints / "step-000004", dtype="fp32") / "step-000004-fp32"
        exported = AutoModelForSequenceClassification.from_pretrained(path)
        assert exported.config.id2label == {0: "bad", 1: "good"} and torch.equal(
            exported(ids).logits, final(ids).logits
        )
    change_head = load_file(path / "model.safetensors")
    save_file(
        change_head | {"classifier.weight": change_head["classifier.weight"].flip(0)},
        path / "model.safetensors",
    )
    with pytest.raises(selftest.Mismatch):
        generation.find("classifier").load_model(str(path), "fp32", "cpu", None)


def test_what_a_killed_export_left_is_removed_by_the_next(trained, export, tmp_path):
    left = [trained / "run/export/.model-fp16.1a2b.partial", tmp_path / ".out.1a2b.partial"]
    for folder in [*left, other := tmp_path / ".other.1a2b.partial"]:
        folder.mkdir(parents=True)
    export(trained / "run", path=tmp_path / "out")
    assert not any(folder.exists() for folder in left) and other.exists()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("damage", [None, "rope", "weights", "missing"])
def test_the_engine_and_the_handler_load_only_the_model_that_was_exported(
    trained, tmp_path, monkeypatch, damage, precision
):
    model = shutil.copytree(trained / "run/model", tmp_path / "model")
    if damage == "rope":  # As a loader would have it that does not know this key.
        edit_json(
            model / "config.json",
            rope_parameters={"rope_type": "default", "rope_theta": 10.0},
            rope_theta=10.0,
        )
    elif damage == "weights":
        change_weights(model)
    elif damage == "missing":
        (model / selftest.FILE).unlink()
        edit_json(model / "config.json", num_hidden_layers=3)
    monkeypatch.setenv("MIXTUNE_PRECISION", precision)
    for load in (
        handler.model_fn,
        lambda name: generation.find("native").load_model(name, precision, "cpu", None),
    ):
        if damage is None:
            assert load(str(model))
        else:
            with pytest.raises(selftest.Mismatch):
                load(str(model))


def test_the_self_test_holds_what_stock_transformers_computes(trained, export):
    from transformers import AutoModelForCausalLM

    for folder in (trained / "run/model", trained / "run/adapter", export(trained / "run") / "model-bf16"):
        stored = json.loads((folder / selftest.FILE).read_text())
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logprobs = model(torch.tensor([stored["input_ids"]])).logits[0].log_softmax(-1)
        assert torch.allclose(
            logprobs.gather(1, torch.tensor(stored["tokens"])), torch.tensor(stored["logprobs"]), atol=1e-4
        )
