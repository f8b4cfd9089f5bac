"""`task=export` in Hugging Face's format, and pushing to a hub on loopback."""

import base64
import hashlib
import http.server
import json
import shutil
import threading

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from support import Command, write_jsonl
from training_runs import logits

from mixtune.errors import JobFailed, UserError
from mixtune.export import hf
from mixtune.runs.folder import RunFolder

NAME = "<b>a|b`c"


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, shared_store):
    folder = tmp_path_factory.mktemp("trained")
    write_jsonl(folder / "qa.jsonl", [{"q": f"the work {n}", "a": ["you", "may"][n % 2]} for n in range(30)])
    source = {"path": "qa.jsonl", "prompt": "{q}"}
    mixture = {
        "sources": {NAME: source | {"response": "{a}", "holdout": 4}},
        "score": source | {"label": "a"},
    }
    (folder / "mixture").mkdir()
    (folder / "mixture/own.yaml").write_text(json.dumps(mixture))
    Command(folder, tiny_model, shared_store)(
        *[
            "--config-dir",
            ".",
            "mixture=own",
            "adapter=lora",
            "train.steps=4",
            "train.seq_len=64",
            "train.lr=0.01",
        ],
        *["train.batch_size=2", "train.checkpoint_every=2", "train.eval_every=2", "train.precision=fp32"],
        *["inference.choices=[you,may]", "inference.baseline=true", "tracking=none", "hydra.run.dir=run"],
    )
    return RunFolder(folder / "run")


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32)]
)
def test_it_is_the_model_rounded(run, export, name, dtype):
    path = export(run.path, dtype=name) / f"model-{name}"
    exact, found = (load_file(each / "model.safetensors") for each in (run.model, path))
    torch.testing.assert_close(found, {key: value.to(dtype) for key, value in exact.items()}, atol=0, rtol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(path).dtype == dtype
    assert json.loads((path / "config.json").read_text())["torch_dtype"] == str(dtype).removeprefix("torch.")
    for file in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (path / file).read_bytes() == (run.model / file).read_bytes()


def test_an_adapter_and_the_last_checkpoint_give_the_same_model(run, export, tmp_path):
    for at, source in enumerate(
        [run.adapter, run.checkpoints / "step-000004", run.checkpoints / "step-000002"]
    ):
        export(model=source, dtype="fp32", path=(path := tmp_path / str(at)))
        assert torch.allclose(logits(path), logits(run.model), atol=1e-5) == (at < 2)
        assert not list(path.glob("adapter*"))
    card = (path / "README.md").read_text()
    assert "step 2." in card and f"{run.metrics()[2]['eval/loss']:.4g} |" in card and "accuracy" not in card


def test_the_card_states_the_mixture_the_scores_and_the_settings(run, export):
    card = ModelCard.load(export(run.path) / "model-bf16/README.md")
    assert card.data.tags == ["mixtune"] and card.data.base_model is None
    page, metrics = MarkdownIt().enable("table").render(card.text).replace("\n", ""), run.summary()["metrics"]
    assert "<td><code>&lt;b&gt;a|b`c</code></td><td>not on the hub</td><td>100.0%</td><td>26</td>" in page
    before, after = (f"<td>{metrics[f'predictions{when}/accuracy']:.4g}</td>" for when in ("_before", ""))
    assert f"<code>predictions/accuracy</code></td>{before}{after}" in page
    assert "<code>train.lr</code></td><td>0.01</td>" in page and "<b>" not in page
    assert "A local model trained with LoRA" in page and "qa.jsonl" not in page
    assert (card.data.license, card.data.pipeline_tag) == ("unknown", "text-generation")


@pytest.mark.parametrize(
    ("model", "kind"), [("bert", "MaskedLM"), ("bart", "Seq2SeqLM"), ("flan", "Seq2SeqLM")]
)
def test_other_kinds_of_model(export, tiny_models, model, kind):
    path, ids = export(model=tiny_models(model), dtype="fp32") / "model-fp32", torch.arange(5, 20)[None]
    ours, theirs = (
        getattr(transformers, f"AutoModelFor{kind}").from_pretrained(each)
        for each in (path, tiny_models(model))
    )
    torch.testing.assert_close(ours(ids, labels=ids).logits, theirs(ids, labels=ids).logits)


def test_an_export_that_is_not_the_model_is_not_kept(run, export, monkeypatch, tmp_path):
    path = tmp_path / "out"
    export(run.path, path=path)
    before, save = (path / "model.safetensors").read_bytes(), hf.save_model

    def swapping(model, *arguments):
        weight = model.model.layers[1].mlp.up_proj.weight.data
        weight[[0, 1]] = weight[[1, 0]]
        save(model, *arguments)

    monkeypatch.setattr(hf, "save_model", swapping)
    with pytest.raises(JobFailed, match=r"changes model.layers.1.mlp.up_proj.weight, so nothing was written"):
        export(run.path, path=path)
    assert (path / "model.safetensors").read_bytes() == before and not list(tmp_path.glob(".*"))


def test_weights_beyond_fp16_are_refused(tiny_model, export, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(tiny_model, tmp_path / "base"))
    model.model.norm.weight.data[0] = 1e5
    model.save_pretrained(tmp_path / "base")
    with pytest.raises(JobFailed, match=r"Set export.dtype=fp32"):
        export(model=tmp_path / "base", dtype="fp16")


def test_what_is_not_an_export_is_never_replaced(run, export, tmp_path):
    (tmp_path / "mine").mkdir()
    export(run.path, path=tmp_path / "added")
    for file in ("mine/notes.txt", "added/LICENSE", "mine.gguf", "other.Modelfile"):
        (tmp_path / file).write_text("mine")
    for path in (
        tmp_path / "mine",
        tmp_path / "added",
        run.model,
        run.path,
        tmp_path / "mine.gguf",
        tmp_path / "other.gguf",
    ):
        with pytest.raises(UserError, match="Choose another"):
            export(run.path, path=path, format="gguf" if path.suffix else "hf")


def test_a_moved_run_keeps_its_scores_and_its_data_to_itself(run, export, tmp_path):
    copy = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    (copy.model / "train.csv").write_text("private")
    path = export(copy.path) / "model-bf16"
    assert "predictions/accuracy" in (path / "README.md").read_text() and not (path / "train.csv").exists()


def test_what_cannot_be_exported_is_named(run, export, tmp_path):
    with pytest.raises(UserError, match="holds no trained model"):
        export()
    with pytest.raises(UserError, match=r"That run has: step-000002, step-000004"):
        export(model=run.checkpoints / "step-000003")
    copy = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    shutil.rmtree(copy.model)
    with pytest.raises(UserError, match="has not finished"):
        export(copy.path)
    (file,) = copy.checkpoints.glob("step-000002/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(JobFailed, match="is damaged"):
        export(model=file.parent)


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of the hub's HTTP interface as a push takes, with weights going through Git LFS."""

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.answer({})
        if self.headers["Authorization"] != "Bearer the-right-token":
            return self.answer({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            if hub.private is None:
                hub.private = asked.get("private") or asked.get("visibility") == "private"
            return self.answer({"url": f"{hub.url}/you/model"})
        if "/preupload/" in path:
            modes = {
                each["path"]: "lfs" if each["path"].endswith(".safetensors") else "regular"
                for each in json.loads(body)["files"]
            }
            return self.answer(
                {
                    "files": [
                        {"path": name, "uploadMode": mode, "shouldIgnore": False}
                        for name, mode in modes.items()
                    ]
                }
            )
        if path.endswith("/objects/batch"):
            objects = [
                each | {"actions": {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}}
                for each in json.loads(body)["objects"]
            ]
            return self.answer({"objects": objects})
        if "/commit/" in path:
            for kind, value in (json.loads(line).values() for line in body.splitlines()):
                if kind == "deletedFile":
                    del hub.files[value["path"]]
                elif kind != "header" and value["path"] != hub.loses:
                    hub.files[value["path"]] = (
                        base64.b64decode(value["content"]) if kind == "file" else hub.blobs[value["oid"]]
                    )
            return self.answer({"commitUrl": f"{hub.url}/you/model/commit/{'1' * 40}", "commitOid": "1" * 40})
        if not path.startswith("/api/models/"):
            return self.answer({"name": "you"})
        if hub.private is None:
            return self.answer({"error": "Repository not found"}, 404)
        siblings = [
            {
                "rfilename": name,
                "size": len(data),
                "lfs": {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 1},
            }
            for name, data in hub.files.items()
        ]
        return self.answer({"id": "you/model", "private": hub.private, "siblings": siblings})

    do_POST = do_PUT = do_GET

    def answer(self, value, status=200):
        self.send_response(status)
        self.send_header("X-Error-Code", "RepoNotFound" * (status == 404))
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url, server.private, server.loses = f"http://127.0.0.1:{server.server_port}", None, None
    server.files, server.blobs = {}, {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", "the-right-token")
    yield server
    server.shutdown()
    server.server_close()


def test_a_push_is_private_whole_and_replaces_older_weights(run, export, hub, capsys):
    hub.files = {"model-00001-of-00002.safetensors": b"old", "LICENSE": b"stays"}
    path = export(run.path, hub="you/model") / "model-bf16"
    assert hub.private is True
    assert hub.files == {file.name: file.read_bytes() for file in path.iterdir()} | {"LICENSE": b"stays"}
    assert f"Pushed to {hub.url}/you/model" in capsys.readouterr().out


def test_a_push_that_would_publish_or_lose_something_fails(run, export, hub, monkeypatch, tmp_path):
    hub.private = False
    with pytest.raises(UserError, match="is public"):
        export(run.path, hub="you/model", path=tmp_path / "out")
    assert not hub.files and not (tmp_path / "out").exists()
    hub.loses = "tokenizer.json"
    with pytest.raises(JobFailed, match=r"does not hold the tokenizer.json"):
        export(run.path, hub="you/model", private=False)
    monkeypatch.setenv("HF_TOKEN", "a-wrong-token")
    with pytest.raises(UserError, match="Check HF_TOKEN"):
        export(run.path, hub="you/model")
