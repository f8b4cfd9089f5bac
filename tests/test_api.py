"""`mixtune.run` and `mixtune.load`, from a script and from a notebook."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import threading

import datasets
import nbclient
import nbformat
import numpy as np
import pandas
import psutil
import pyarrow
import pytest
from support import ROOT
from training_runs import assert_gone, wait_for_step

import mixtune as api
from mixtune.api import command, functions, given
from mixtune.config.compose import compose
from mixtune.config.sources import Source
from mixtune.data.examples.records import read_records
from mixtune.imports import load_target

pytestmark = pytest.mark.slow

RECORDS = [{"q": f"the work {n}", "a": ["you", "may"][n % 2]} for n in range(20)]

SCRIPT = """
import json, logging, os, signal, sys
import hydra, omegaconf, mixtune
from hydra.core.global_hydra import GlobalHydra

def state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    config = [GlobalHydra.instance().hydra, omegaconf._utils.get_yaml_loader]
    logs = [list(logging.root.handlers), logging.root.level]
    return handlers, config, logs, dict(os.environ), os.getcwd(), list(sys.argv), "torch" in sys.modules

logging.basicConfig(level=logging.WARNING)
hydra.initialize(version_base=None)
before, (recipe, records) = state(), json.loads(sys.argv[1])
for attempt in range(3):
    try:
        run = mixtune.run(recipe, sources={"qa": records}, folder="run")
    except KeyboardInterrupt as error:
        print("caught:", error)
assert state() == before
print("steps:", len(run.history))
"""


@pytest.fixture
def recipe(tmp_path, tiny_model):
    return {
        "model.name": str(tiny_model),
        "cache_dir": str(tmp_path / "cache"),
        "tracking": "none",
        "mixture.sources.qa": {"prompt": "{q}, for ${a}", "response": "{a}", "holdout": 4},
        "train": {"seq_len": 64, "batch_size": 2, "steps": 300},
    }


def start(tmp_path, recipe):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(
        [sys.executable, "-c", SCRIPT, json.dumps([recipe, RECORDS])], cwd=tmp_path, **pipes
    )
    wait_for_step(process, tmp_path / "run", 3)
    return process


def test_it_is_interrupted_continued_and_leaves_the_caller_as_it_was(tmp_path, recipe):
    with start(tmp_path, recipe) as process:
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=300)
    assert process.returncode == 0 and "steps: 301" in output, output
    assert output.count("caught:") == 1 and "continuing after step" in output and "already finished" in output
    run = api.load(tmp_path / "run")
    assert run.metrics["eval/loss"] == run.history[-1]["eval/loss"] and (run.model / "config.json").exists()
    # The command that it records is the same run.
    recorded = json.loads((run.folder / "summary.json").read_text())["command"][1:]
    assert compose(recorded).mixture.sources["qa"].prompt == "{q}, for ${a}"
    assert len(list(read_records(compose(recorded).mixture.sources["qa"], "qa"))) == 20


def test_a_job_whose_caller_is_killed_saves_and_ends(tmp_path, recipe):
    with start(tmp_path, recipe | {"train.steps": 10**5}) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert_gone(family)
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "interrupted"
    assert os.listdir(tmp_path / "run/checkpoints")


def test_failures_are_ordinary_exceptions(tmp_path, recipe):
    with pytest.raises(ValueError, match=r"Did you mean 'train.lr'"):
        api.run({"train.learning_rate": 1e-4})
    with pytest.raises(TypeError, match="arguments are plain values"):
        api.run({"mixture.sources.qa.transform_args.count": len})
    with pytest.raises(TypeError, match="Give one split"):
        api.run(sources={"qa": datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS))})
    with pytest.raises(ValueError, match="record 1 cannot be stored, as a set is"):
        api.run(sources={"qa": [{"text": "a"}, {"text": {1}}]})
    with pytest.raises(ValueError, match="holds no run"):
        api.load(tmp_path)
    with pytest.raises(RuntimeError, match=r"not finite(.|\n)*To continue this run"):
        api.run(
            recipe | {"train.lr": 1e30, "train.warmup": 0}, sources={"qa": RECORDS}, folder=tmp_path / "run"
        )
    with pytest.raises(FileNotFoundError, match="no training has finished"):
        _ = api.load(tmp_path / "run").model


@pytest.mark.parametrize(
    "make",
    [
        iter,
        pandas.DataFrame,
        lambda records: pandas.DataFrame(records).to_dict("records"),
        lambda records: datasets.Dataset.from_list(records[::-1]).select([2, 1, 0]).with_format("numpy"),
        lambda records: datasets.Dataset.from_list(records).to_iterable_dataset(),
        lambda records: datasets.Dataset.from_dict({"at": [0, 1, 2]}).with_transform(
            lambda batch: {name: [records[at][name] for at in batch["at"]] for name in records[0]}
        ),
        lambda records: datasets.Dataset.from_list(records).data.table,
        lambda records: [each | {"ids": np.array(each["ids"])} for each in records],
    ],
)
def test_records_in_memory_are_read_as_they_were_given(tmp_path, make):
    records = [{"text": text, "ids": [at, 7]} for at, text in enumerate(['naïve "😀"\n\u2028', None, "007"])]
    file = given.write(make(records), "sources", tmp_path / "0")
    read = read_records(Source(path=str(file)), "sources")
    assert [{name: each.fields[name] for name in records[0]} for each in read] == records


@pytest.mark.parametrize(
    "make",
    [
        pandas.Series,
        pyarrow.array,
        lambda texts: pyarrow.chunked_array([texts]),
        lambda texts: datasets.Dataset.from_dict({"text": texts})["text"],
        lambda texts: pyarrow.record_batch({"text": texts}),
        lambda texts: pyarrow.table({"text": texts}).to_reader(),
        lambda texts: pandas.DataFrame({"text": texts, "unused": [1, "two", [3.0]]}),
    ],
)
def test_a_column_or_an_untidy_table_is_read_too(tmp_path, make):
    file = given.write(make(["007", None, "é"]), "sources", tmp_path / "0")
    assert [each.fields["text"] or "" for each in read_records(Source(path=str(file)), "sources")] == [
        "007",
        "",
        "é",
    ]


def test_text_in_a_dict_of_overrides_stays_text():
    draw, parts = random.Random(0), [*"a0 ,.'\"\\}[]:=*é\n", "${"]
    texts = ["null", "true", "1e3", *("".join(draw.choices(parts, k=draw.randint(1, 6))) for _ in range(200))]
    named = {text: text for text in texts}
    values = {"inference": {"stop": texts}, "tracking.tags": named, "inference.data.values": {"x": named}}
    request = {"overrides": values | {"optimizer": "muon"}, "config_dir": None, "files": {}, "folder": None}
    config = compose(command.arguments(request))
    assert (config.inference.stop, config.tracking.tags, config.optimizer.kind) == (texts, named, "muon")
    assert config.inference.data.values == {"x": named}


@pytest.mark.parametrize(
    ("recipe", "others"), [("seed: 1", []), ("defaults: [override /mixture: shakespeare]", ["plays"])]
)
def test_the_demos_sources_never_join_those_that_are_given(tmp_path, recipe, others):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{recipe}")
    request = {
        "overrides": {"experiment": "mine", "cache_dir": str(tmp_path)},
        "config_dir": str(tmp_path),
        "folder": None,
    }
    request["files"] = {"mixture.sources.qa": given.write(RECORDS, "qa", tmp_path / "0")}
    assert list(compose(command.arguments(request)[2:], tmp_path).mixture.sources) == [*others, "qa"]


def test_the_example_notebook_in_a_real_kernel(tmp_path, tiny_model, monkeypatch):
    notebook = nbformat.read(ROOT / "examples/train_compare_export.ipynb", 4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source = f"model = {str(tiny_model)!r}"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    *_, training, report, export = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert "".join(each.get("text", "") for each in training).count("16/16") >= 2
    page = report[-1]["data"]["text/html"]
    assert all(word in page for word in ("before training", "majority class", "0.0002"))
    assert "model-q8_0.gguf" in export[-1]["data"]["text/plain"]


CELL = """
import mixtune
SUFFIX = {suffix!r}
class Shout:
    def __call__(self, record):
        return {{"prompt": record["prompt"].upper() + SUFFIX}}
def wordy(completions, **fields):
    return [len(text) for text in completions]
given = {{"objective": "grpo", "objective.max_new_tokens": 3, "train.steps": 1, "train.batch_size": 2}}
given |= {{"model.name": {model!r}, "tracking": "none", "cache_dir": "cache", "inference.max_new_tokens": 2}}
given |= {{"mixture.sources.asks": {{"transform": Shout, "reward": [wordy]}}, "inference.baseline": False}}
given |= {{"inference.scoring": lambda output, label: len(SUFFIX)}}
asks = [{{"prompt": f"ask {{n}}"}} for n in range(8)]
run = mixtune.run(given, sources={{"asks": asks}}, score=[{{"prompt": "a"}}], folder="out")
assert run.metrics["predictions/score"] == 3
"""


@pytest.mark.slow
def test_functions_of_a_notebook_are_the_same_ones_after_a_restart(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")

    def printed(*cells):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        options = {"timeout": 600, "allow_errors": True, "resources": {"metadata": {"path": tmp_path}}}
        nbclient.NotebookClient(notebook, **options).execute()
        return [str(cell.outputs) for cell in notebook.cells]

    cell, changed = (CELL.format(model=str(tiny_model), suffix=suffix) for suffix in ("!!!", "???"))
    assert "Error" not in (first := printed(cell)[0]), first
    replies = (tmp_path / "out/replies.jsonl").read_text()
    assert re.search(r"ASK \d!!!", replies) and "wordy" in (tmp_path / "out/config.yaml").read_text()
    _, same, other = printed("pass", "\n\n" + cell, changed)
    assert "training is already finished" in same and "Error" not in same, same
    assert "mixture.sources.asks.transform: was" in other


def test_a_stored_function_is_loaded_only_as_it_was_written(tmp_path):
    target = functions.named({"transform": lambda record: 7}, str(tmp_path))["transform"]
    assert load_target(target, "key")({}) == 7
    (file,) = tmp_path.glob("given/*/*")
    assert file.stat().st_mode & 0o077 == 0
    (other := tmp_path / file.name).write_bytes(file.read_bytes() + b" ")
    with pytest.raises(ValueError, match="it was changed"):
        load_target(f"{other}:lambda", "key")
    assert functions.named({"reward": json.loads}, "") == {"reward": {"_target_": "json:loads"}}
    with pytest.raises(ValueError, match="transform: this function cannot be sent"):
        functions.named({"transform": lambda record, lock=threading.Lock(): 1}, str(tmp_path))  # noqa: B008
