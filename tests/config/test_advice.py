"""A message about a wrong key, flag, secret or experiment file says what to write instead."""

import re
import shlex

import pytest
from hydra.plugins.config_source import ConfigSource
from support import ROOT

from mixtune import cli
from mixtune.config import advice, keys, yaml_text
from mixtune.config.compose import compose, readable_errors
from mixtune.config.schema import Config
from mixtune.errors import UserError


def refusal(*words, folder=None):
    with pytest.raises(UserError) as caught:
        compose(cli._parse(words).overrides, folder)
    return str(caught.value)


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("--lr 1e-4", "train.lr=1e-4"),
        ("seed=1 --learning-rate=1e-4 task=plan", "train.lr=1e-4"),
        ("--train.batch_size 8", "train.batch_size=8"),
        ("--batch-size 8", "train.batch_size=8"),
        ("-seed 3", "seed=3"),
        ("--task plan", "task=plan"),
        ("--model_name_or_path Qwen/Qwen3-8B", "model.name=Qwen/Qwen3-8B"),
        ("--lora_r 8", "adapter.rank=8"),
        ("--max_new_tokens 8", "inference.max_new_tokens=8"),
        ("--output_dir 'my run'", "'hydra.run.dir=my run'"),
    ],
)
def test_a_key_given_as_a_flag_is_answered_with_the_override(words, fix):
    assert refusal(*shlex.split(words)).endswith(f"write {fix}")
    compose(shlex.split(fix))


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("--packing seed=1", "write train.packing=VALUE"),
        ("--bf16", "train.precision=bf16"),
        ("--train.lrr 1", "Did you mean 'train.lr'"),
        ("--config sft.yaml", "experiment=NAME"),
        ("--config_dir conf", "Did you mean '--config-dir'"),
        ("--hlep", "Did you mean '--help'"),
        ("--zzz", "no dashes"),
        ("train.gradient_accumulation_steps=4", "Set train.batch_size"),
        ("gradient_accumulation_step=4", "Set train.batch_size"),
        ("train.lora_r=8", "'adapter.rank'"),
        ("adapter.r=8", "'adapter.rank'"),
        ("model.max_length=8", "'train.seq_len'"),
        ("model.lr=1", "'train.lr'"),
        ("train.seed=1", "'seed'"),
        ("base_model=a/b", "'model.name'"),
        ("model_name=a/b", "'model.name'"),
        ("batch_size=8", "'train.batch_size'"),
        ("train.warmup_ratio=0.1", "'train.warmup'"),
        ("model.load_in_4bit=true", "model.quantize=nf4"),
        ("inference.max_new_token=5", "'inference.max_new_tokens'"),
        ("train.zzz=1", "mixtune --help train lists"),
    ],
)
def test_the_hint_is_short_and_to_the_point(words, hint):
    message = refusal(*words.split())
    assert hint in message and len(message) < 230


def test_every_key_in_the_advice_exists_and_every_foreign_one_is_answered():
    ours = {dotted for dotted, _ in keys.declared(Config)} | {"hydra.run.dir", "mixture.sources.data.path"}
    assert set(advice.SAME_AS) <= ours
    assert set(re.findall(r"[a-z]+(?:\.[a-z_<>]+)+", " ".join(advice.INSTEAD.values()))) <= ours
    expected = {name: f"'{key}'" for key, names in advice.SAME_AS.items() for name in names.split()}
    expected |= {name: text for names, text in advice.INSTEAD.items() for name in names.split()}
    for name, hint in expected.items():
        for values in ({name: 1}, {"train": {name: 1}}):
            with pytest.raises(UserError, match=re.escape(hint)), readable_errors():
                keys.build(Config, values)


@pytest.mark.parametrize(
    ("words", "variable"),
    [
        ("inference.api_key=hunter22", "MIXTUNE_API_KEY"),
        ("--api-key hunter22", "MIXTUNE_API_KEY"),
        ("OPENAI_API_KEY=hunter22", "MIXTUNE_API_KEY"),
        ("inference.url=https://me:hunter22@host/v1", "MIXTUNE_API_KEY"),
        ("model.token=hunter22", "HF_TOKEN"),
        ("--hub_token=hunter22", "HF_TOKEN"),
        ("mixture.sources.sums.token=hunter22", "HF_TOKEN"),
        ("tracking.uri=mysql://me:hunter22@db/x", "MLFLOW_TRACKING_URI"),
        ("tracking.token=hunter22", "MLFLOW_TRACKING_TOKEN"),
        ("inference.aws_secret_access_key=hunter22", "AWS_SECRET_ACCESS_KEY"),
        ("mixture.sources.sums.path=s3://id:hunter22@bucket/a", "AWS_SECRET_ACCESS_KEY"),
        ("mixture.sources.sums.path=ftp://me:hunter22@host/a", "FSSPEC_"),
        ("mixture.sources.sums.args.api_key=hunter22", "your function"),
    ],
)
def test_a_secret_is_sent_to_the_variable_that_is_read(words, variable):
    message = refusal(*words.split())
    assert variable in message and "hunter22" not in message


def test_the_server_reads_the_variable_that_is_advised():
    sources = "".join(path.read_text() for path in (ROOT / "src/mixtune/inference").rglob("*.py"))
    (advised,) = re.findall(r"[A-Z_]{8,}", refusal("inference.api_key=hunter22"))
    assert f'"{advised}"' in sources


RECIPE = "defaults:\n  - override /mixture: none\ntrain: {lr: 0.5}\n"
HEADER = "# @package _global_\n"


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [
        ("experiment/a.yaml", RECIPE, "a.yaml must start with this line"),
        ("experiment/a.yaml", "train: {lr: 0.5}", "a.yaml must start with this line"),
        ("experiment/a.yaml", "# My recipe\n" + HEADER + RECIPE, "above any other comment"),
        ("experiment/a.yaml", "# @package global\n" + RECIPE, HEADER.strip()),
        ("experiment/a.yaml", HEADER.strip() + " # mine\n" + RECIPE, HEADER.strip()),
        ("experiment/a.yaml", HEADER + RECIPE.replace("/", ""), "as 'override /mixture: none'"),
        ("experiment/a.yaml", HEADER + RECIPE.replace("override ", ""), "as 'override /mixture: none'"),
        ("experiment/a.yaml", HEADER + "defaults: {model: pythia_70m}", "'defaults' is a list"),
        ("experiment/a.yaml", HEADER + "sequence_len: 512", "'train.seq_len'"),
        ("experiment/a.yaml", (HEADER + RECIPE).encode("utf-16"), "not UTF-8"),
        ("experiment/a.yml", HEADER + RECIPE, "end in .yaml"),
        ("mixture/a.yaml", "mixture: {sources: {a: {path: a.txt}}}", "remove that line"),
        ("mixture/a.yaml", HEADER + "sources: {a: {path: a.txt}}", "'mixture.sources'"),
        ("mixture/a.yaml", "sources: {a: {path: café.txt}}".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_yaml_file_of_the_wrong_form(tmp_path, name, text, hint):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    assert hint in refusal(f"{name.partition('/')[0]}=a", folder=tmp_path)


def test_an_experiment_saved_on_windows(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/a.yaml").write_text(HEADER + RECIPE, encoding="utf-8-sig", newline="\r\n")
    assert compose(["experiment=a"], tmp_path).train.lr == 0.5
    # Once Hydra sees past the mark itself, the work-around can go.
    assert yaml_text.stock_header("\ufeff" + HEADER) != ConfigSource._get_header_dict(HEADER)


@pytest.mark.parametrize("flag", ["--local-rank=0", "--local_rank=1", "--local_rank 1"])
def test_the_flag_that_launchers_add_is_taken(flag):
    assert cli._parse([*flag.split(), "seed=1", "task=plan"]).overrides == ["seed=1", "task=plan"]
