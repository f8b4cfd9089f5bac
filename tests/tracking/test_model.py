import shutil

import mlflow.transformers
import torch
from transformers import AutoModelForCausalLM
from written_runs import finished_run, make_config

from mixtune.tracking import store
from mixtune.tracking.tracker import Tracker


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
