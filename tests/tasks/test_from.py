"""`--from DIR`."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import Command, read_jsonl, write_jsonl
from training_runs import write_mixture

from mixtune.config import compose, overrides
from mixtune.errors import UserError
from mixtune.runs import repeating
from mixtune.runs.folder import RunFolder


def again(folder, config, *typed):
    RunFolder(folder).write_config(config)
    words = repeating.arguments(str(folder), typed, False)
    return compose.compose([word for word in words if not word.startswith("hydra.")])


@pytest.mark.parametrize("name", overrides.options("experiment", [compose.CONF]))
def test_every_shipped_recipe_comes_back_as_it_was(tmp_path, name):
    config = compose.compose([f"experiment={name}", "mixture.keep_copies=true"])
    assert again(tmp_path, config) == config


TEXT = st.text("a 0,:=[]'\"\\$\né", min_size=1) | st.sampled_from(["null", "007", "yes", "${oc.env:HOME}"])


@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(name=TEXT | st.just("v1.2"), text=TEXT)
def test_text_stays_text(tmp_path_factory, name, text):
    config = compose.compose(["mixture=file", "mixture.sources.data.path=a.csv"])
    source = config.mixture.sources.pop("data")
    source.prompt, source.values, source.filter = f"{text}{{q}}", {name: {text: text}}, {name: [text]}
    config.mixture.sources[name], config.inference.stop = source, [text]
    source.response = text + "{a}"
    assert again(tmp_path_factory.mktemp("run"), config) == config


def test_what_is_typed_takes_the_place_of_what_it_contradicts(tmp_path):
    config = compose.compose(["model.name=a/b", "model.revision=v1", "train.warmup=5"])
    changed = again(tmp_path, config, "model=pythia_70m", "mixture=shakespeare", "inference.data.hub=c/d")
    assert (changed.model.name, changed.model.revision) == ("EleutherAI/pythia-70m", None)
    assert "tickets" not in changed.mixture.sources and changed.train.warmup == 5
    assert (changed.inference.data.path, changed.inference.data.label) == (None, "team")


def test_a_secret_that_was_left_out_is_asked_for_only_where_it_is_needed(tmp_path):
    key = "mixture.sources.data.path"
    config = compose.compose(["mixture=file", f"{key}='https://127.0.0.1/a.csv?sig=Zx81kQ0p7aa'"])
    with pytest.raises(UserError, match="Give the real value"):
        again(tmp_path, config)
    assert again(tmp_path, config, f"{key}=b.csv").task == "run"
    assert again(tmp_path, config, "task=export").task == "export"


def test_a_folder_without_a_run(tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        repeating.arguments(str(tmp_path), [], False)


@pytest.mark.slow
def test_a_run_is_repeated_scored_and_exported_without_its_yaml_or_its_folder(mixtune, tmp_path):
    mixture = write_mixture(tmp_path)
    write_jsonl(tmp_path / "test.jsonl", [{"q": "the work", "a": "shall mean"}])
    scored = ["inference.data.path=test.jsonl", "inference.data.prompt={q}", "inference.data.label=a"]
    mixtune(
        *mixture, *scored, "train.steps=3", "inference.max_new_tokens=4", "tracking=none", "hydra.run.dir=out"
    )
    (tmp_path / "conf").rename(tmp_path / "away")
    (there := tmp_path / "there").mkdir()
    elsewhere, out = Command(there, None, None), tmp_path / "out"
    elsewhere.defaults = ["--from", str(out)]

    assert "training is already finished" in elsewhere()
    elsewhere("hydra.run.dir=repeated")
    for file in ("model/model.safetensors", "predictions.jsonl"):
        assert (there / "repeated" / file).read_bytes() == (out / file).read_bytes()
    elsewhere("task=infer", "hydra.run.dir=scored")
    assert json.loads((there / "scored/summary.json").read_text())["inference"]["predictions"][
        "model"
    ] == str(out / "model")
    assert read_jsonl(there / "scored/predictions.jsonl") == read_jsonl(out / "predictions.jsonl")
    assert "set export.model" in elsewhere("task=export", "model.name=repeated", ok=False)
    elsewhere("task=infer", "inference.name=other", "inference.data.label=q")
    assert compose.compose(repeating.arguments(str(out), [], True)).inference.data.label == "a"
    elsewhere("task=export")
    assert (out / "export/model-bf16/model.safetensors").exists()
