import os
import shutil
from types import SimpleNamespace

import mlflow.transformers
import pytest
import torch
from transformers import AutoModelForCausalLM
from written_runs import finished_run, make_config

from mixtune.config.compose import compose
from mixtune.errors import UserError
from mixtune.tracking import artifacts, store
from mixtune.tracking.tracker import Tracker

pytestmark = pytest.mark.slow


def test_the_model_is_registered_once_and_loads_through_mlflow(
    tiny_model, shared_store, tmp_path, monkeypatch
):
    config = make_config(tracking={"uri": shared_store, "register_model": "tiny"})
    folder = finished_run(tmp_path / "run", config)
    shutil.copytree(tiny_model, folder.model)
    assert Tracker(config.tracking, folder).catch_up(0)
    assert Tracker(config.tracking, folder).catch_up(0)

    (version,) = store.connect(shared_store).search_model_versions("name = 'tiny'")
    assert version.run_id == folder.summary()["mlflow_run_id"]
    assert store.connect(shared_store).get_run(version.run_id).info.status == "FINISHED"
    shutil.rmtree(folder.model)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_store)
    pipeline = mlflow.transformers.load_model("models:/tiny/1")
    ids = pipeline.tokenizer("the License", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(tiny_model)(ids).logits
    assert torch.equal(pipeline.model(ids).logits, expected)
    assert pipeline.tokenizer.chat_template


def test_an_encoder_is_logged_as_a_pipeline_of_its_kind(tiny_models, shared_store, tmp_path, monkeypatch):
    config = make_config(tracking={"uri": shared_store, "register_model": "encoder"})
    folder = finished_run(tmp_path / "run", config)
    shutil.copytree(tiny_models("bert"), folder.model)
    assert Tracker(config.tracking, folder).catch_up(0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_store)
    assert mlflow.transformers.load_model("models:/encoder/1").task == "fill-mask"


def test_an_encoder_decoder_is_refused_at_the_start():
    with pytest.raises(UserError, match="transformers has none"):
        compose(["objective=seq2seq", "mixture=none", "tracking.log_model=true"])


def test_the_upload_of_a_model_may_take_as_long_as_its_largest_file_needs(
    shared_store, tmp_path, monkeypatch
):
    def log_model(*_, **__):
        return SimpleNamespace(model_uri=os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"])

    monkeypatch.setattr(mlflow.transformers, "log_model", log_model)
    for name in ("MLFLOW_HTTP_REQUEST_TIMEOUT", "MLFLOW_HTTP_REQUEST_MAX_RETRIES"):
        monkeypatch.setenv(name, "0")  # So that they are restored.
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID"):
        monkeypatch.setenv(name, "")
    (tmp_path / "config.json").write_text("{}")
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(5 * 10**9)
    tracking, run = (
        make_config(tracking={"uri": shared_store}).tracking,
        store.connect(shared_store).create_run("0"),
    )
    try:
        assert artifacts.send_model(tracking, run, tmp_path) == "5120"
    finally:
        mlflow.set_tracking_uri(None)
