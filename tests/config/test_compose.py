"""Keys, values and text, from the command line and from users' YAML."""

import json
import runpy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from mixtune.config import keys, overrides, yaml_text
from mixtune.config.compose import CONF, compose
from mixtune.config.schema import Config
from mixtune.errors import UserError

FILE = ["mixture=file", "mixture.sources.data.path=a.csv"]


def write(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "Did you mean 'train.lr'"),
        ("train.learning_rate=1", "Did you mean 'train.lr'"),
        ("num_train_epochs=1", "Did you mean 'train.epochs'"),
        ("trian.lr=1", "Did you mean 'train'"),
        ("seq_len=8", "Did you mean 'train.seq_len'"),
        ("samplr=weights", "Did you mean 'sampler'"),
        ("sampler=temprature", "Did you mean 'temperature'"),
        ("model=gpt2", "model.name=gpt2"),
        ("train.precision=bf61", "Did you mean 'bf16'"),
        ("mixture.sources.sum.weight=2", "Did you mean 'sums'"),
        ("mixture.sources.sums.wieght=2", "Did you mean 'mixture.sources.sums.weight'"),
        ("mixture.sources.sums.weight=nan", "mixture.sources.sums.weight must be a finite number"),
        ("train.steps=2.5", "train.steps must be a whole number"),
        ("train.batch_size=0", "train.batch_size must be at least 1"),
        ("train.min_lr=null", "train.min_lr must be a finite number, not null"),
        ("train.packing=maybe", "train.packing must be true or false"),
        ("train.lr.peak=1", "train.lr has no keys"),
        ("train.eval_sources=[sum]", "Did you mean 'sums'"),
        ("model.name=./absent", "there is no folder"),
        ("plan", "task=plan"),
        ("tracking.uri=postgresql://me:hunter2@db/mlflow", "holds a credential"),
        ("mixture.sources.sums.args.api_key=abc", "holds a credential"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(override, message):
    with pytest.raises(UserError, match=message) as caught:
        compose([override])
    assert "hunter2" not in str(caught.value)


def test_deepspeed_settings_that_contradict_a_key_are_refused():
    with pytest.raises(UserError, match=r"Set backend\.stage"):
        compose(["backend=deepspeed", "backend.deepspeed.zero_optimization.stage=3"])


def test_a_secret_cannot_enter_by_interpolation(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-long-secret-value")
    with pytest.raises(UserError, match=r"tracking\.experiment holds a credential"):
        compose(["tracking.experiment=${oc.env:HF_TOKEN}"])


def test_no_key_needs_a_plus_and_paths_follow_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "mixture/mine.yaml", "sources:\n  plays: {path: data/plays.txt}")
    added = ["mixture.sources.more.path=my notes (é).txt", "mixture.sources.more.values.label.0=No"]
    config = compose(["mixture=mine", "mixture.sources.plays.weight=2", "+train.steps=1e3", *added], tmp_path)
    plays, more = config.mixture.sources.values()
    assert (plays.path, plays.weight, config.train.steps) == (str(tmp_path / "data/plays.txt"), 2, 1000)
    assert (more.path, more.values) == (str(tmp_path / "my notes (é).txt"), {"label": {"0": "No"}})
    assert Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_yaml_keeps_text(tmp_path):
    text = """
    sources:
      no:
        path: a.csv
        prompt: "Costs ${price} or ${{5}}"
        response: Yes
        system: ${mixture.sources.no.prompt}
        columns: [on, 007, 1.10]
        values: {label: {0: No, 1: Yes, true: True, 010: 12:30}}
        shuffle: yes
        max_examples: 5
    """
    source = compose(["mixture=mine"], write(tmp_path, "mixture/mine.yaml", text)).mixture.sources["no"]
    assert source.prompt == source.system == "Costs ${price} or ${{5}}"
    assert (source.response, source.columns, source.shuffle) == ("Yes", ["on", "007", "1.10"], True)
    assert source.values == {"label": {"0": "No", "1": "Yes", "true": "True", "010": "12:30"}}


@pytest.mark.parametrize("name", ["c++", "français", "中文", "my notes", "2024", "007", "3d", "a-b", "x/y"])
def test_any_sources_keys_can_be_overridden(tmp_path, name):
    write(
        tmp_path,
        "mixture/mine.yaml",
        f'sources: {{"{name}": {{path: a.csv, holdout: 3}}, b: {{path: b.csv}}}}',
    )
    given = [f"mixture.sources.{name}.weight=2", f"mixture.sources.{name}.values.label.très bon=Good"]
    sources = compose(["mixture=mine", *given], tmp_path).mixture.sources
    assert list(sources) == [name, "b"]
    source = sources[name]
    assert (source.weight, source.holdout, source.values) == (2, 3, {"label": {"très bon": "Good"}})


def test_omegaconf_still_needs_the_text_loader():
    assert yaml.load("no", yaml_text.stock_loader()) is False


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["{q}", "${q}", ", ", "'", '"', ": ", "[a]", "é😀", "\n", "=", "007", "\\n"]))
)
def test_a_template_on_the_command_line_stays_text(parts):
    template = "".join(["A", *parts])
    assert compose([*FILE, f"mixture.sources.data.text={template}"]).mixture.sources["data"].text == template


def test_labels_on_the_command_line_stay_text():
    assert compose(["inference.choices=[True,no,1.50]"]).inference.choices == ["True", "no", "1.50"]


def test_a_users_option_wins_over_a_shipped_name_but_their_config_yaml_does_not(tmp_path):
    write(tmp_path, "mixture/sample.yaml", "sources: {own: {path: a.txt}}")
    assert list(compose([], write(tmp_path, "config.yaml", "unrelated: 1")).mixture.sources) == ["own"]


def test_an_experiments_sources_are_not_merged_into_the_sample(tmp_path):
    sources = "mixture: {sources: {own: {path: a.txt}}}"
    write(tmp_path, "experiment/merged.yaml", f"# @package _global_\n{sources}")
    write(
        tmp_path,
        "experiment/own.yaml",
        f"# @package _global_\ndefaults: [override /mixture: none]\n{sources}",
    )
    with pytest.raises(UserError, match="override /mixture: none"):
        compose(["experiment=merged"], tmp_path)
    assert list(compose(["experiment=own"], tmp_path).mixture.sources) == ["own"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sources: {a: {pth: a.txt}}", "Did you mean 'mixture.sources.a.path'"),
        ("sources:\n  a:\n    path: a.txt\n    text: {title}", "Put it in quotes"),
        ("sources:\n  a:\n    text: {title}: {body}", "line 3"),
    ],
)
def test_a_mistake_in_yaml(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        compose(["mixture=mine"], write(tmp_path, "mixture/mine.yaml", text))


def test_inference_data_inherits_nothing_from_the_sample():
    assert compose([]).inference.data.label == "team"
    own = compose(["inference.data.path=mine.jsonl"]).inference.data
    assert (own.label, own.system, own.prompt) == (None, None, None)
    assert compose(FILE).inference.data.location is None


def test_keys_of_inference_data_that_name_no_records_change_the_mixtures_own():
    config = compose(["inference.data.max_examples=5", "inference.data.prompt=Team of {ticket}?"])
    data = config.inference.data
    assert (data.max_examples, data.prompt, data.label) == (5, "Team of {ticket}?", "team")
    assert data.path == config.mixture.score.path
    assert data.path.endswith("tickets_test.csv")


def test_keys_of_inference_data_with_no_records_at_all_get_a_notice(capsys):
    compose(FILE)
    assert "nothing is scored" not in capsys.readouterr().err
    compose([*FILE, "inference.data.label=team"])
    assert "nothing is scored" in capsys.readouterr().err


def test_an_option_ignores_keys_with_a_notice(capsys):
    assert compose(["backend=single", "backend.processes=2"]).backend.processes is None
    assert "backend=single ignores backend.processes" in capsys.readouterr().err


NEEDS = {
    "launcher=sagemaker": ["launcher.s3_uri=s3://bucket/a", "launcher.role=arn:aws:iam::123456789012:role/r"],
    "mixture=file": FILE,
    "sampler=staged": ["sampler.stages=[{until: 1, weights: {sums: 1, logbook: 1, tickets: 1}}]"],
    "inference=server": ["inference.url=http://127.0.0.1:1/v1"],
    "inference=sagemaker": [
        "inference.s3_uri=s3://bucket/prefix",
        "inference.role=arn:aws:iam::123456789012:role/r",
    ],
}


def assert_holds(composed, written):
    """Each value of a YAML file is in the composed config. Blanks and interpolations are passed over."""
    if isinstance(written, dict):
        for name, value in written.items():
            assert_holds(composed[name], value)
    elif written is not None and "${" not in str(written):
        assert composed == written


@pytest.mark.slow
@pytest.mark.parametrize(
    "group",
    [
        each.name
        for each in sorted(CONF.iterdir())
        if each.is_dir() and each.name not in ("hydra", "pipeline")
    ],
)
def test_every_shipped_option_composes(group):
    for option in overrides.options(group, [CONF]):
        needs = ["mixture=none"] if group == "objective" else NEEDS.get(f"{group}={option}", [])
        config = compose([f"{group}={option}", *needs])
        text = (CONF / group / f"{option}.yaml").read_text()
        written = yaml.safe_load(text) or {}
        assert bool(written) == (option != "none" or group not in ("mixture", "experiment"))
        written.pop("defaults", None)
        assert_holds(config.to_dict() if "@package _global_" in text else config.to_dict()[group], written)
        if group not in ("experiment", "mixture", "model"):
            assert option == (config.task if group == "task" else getattr(config, group).kind)


def test_the_reference_page_is_current():
    markdown = runpy.run_path(str(ROOT / "docs/write_config.py"))["markdown"]
    assert (ROOT / "docs/config.md").read_text() == markdown() + "\n", "run: make docs"
    assert all(keys.rules(field).help for _, field in keys.declared(Config))
