"""`task=benchmark`, beside the `lm_eval` command."""

import csv
import json
import sys

import forked
import pytest
import yaml
from support import read_jsonl
from written_runs import mlflow_runs

from mixtune.runs.folder import RunFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def tasks(tmp_path, shared_data):
    """A random model gets no sum right. So one task asks for a digit or none, and one for a likelihood."""
    (folder := tmp_path / "tasks").mkdir()
    files = {
        "data_files": {"test": str(shared_data / "gsm8k_test.jsonl")},
        "cache_dir": str(tmp_path / "sets"),
    }
    common = {
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "doc_to_text": "{{question[:90]}}\nA:",
    }
    digit = [{"function": "regex", "regex_pattern": r"\d()", "fallback": "none"}, {"function": "take_first"}]
    own = {
        "sums": {
            "output_type": "generate_until",
            "doc_to_target": "none",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 16, "do_sample": False},
            "filter_list": [{"name": "digit", "filter": digit}],
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        },
        "likely": {
            "output_type": "loglikelihood",
            "doc_to_target": "{{answer.split('####')[-1]}}",
            "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
        },
    }
    for name, task in own.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | task))
    return folder


def test_a_run_is_scored_as_by_the_lm_eval_command(mixtune, tasks, shared_store):
    asked = [f"benchmark.include_path={tasks}", "benchmark.tasks=[sums,likely]", "benchmark.limit=24"]
    asked += [
        "benchmark.num_fewshot=1",
        "hydra.run.dir=out",
        "tracking.experiment=harness",
    ]
    mixtune("task=train", "train.steps=2", "train.lr=1e-2", *asked[-2:])
    folder = RunFolder(mixtune.folder / "out")
    before = folder.summary()["metrics"]
    assert "the questions are in the chat template" in mixtune("task=benchmark", *asked)

    command = [sys.executable, "-m", "lm_eval", "run", "--model_args", "pretrained=out/model,dtype=float32"]
    command += ["--device", "cpu", "--include_path", str(tasks), "--tasks", "sums,likely", "--limit", "24"]
    command += ["--num_fewshot", "1", "--apply_chat_template", "--log_samples", "--output_path", "theirs"]
    with forked.popen(command, cwd=mixtune.folder) as process:
        assert process.wait() == 0
    theirs = json.loads(next(mixtune.folder.glob("theirs/*/results*.json")).read_text())["results"]
    expected = {
        "benchmark/sums/exact_match_digit": theirs["sums"]["exact_match,digit"],
        "benchmark/sums/exact_match_digit_stderr": theirs["sums"]["exact_match_stderr,digit"],
        "benchmark/likely/perplexity": theirs["likely"]["perplexity,none"],
    }
    assert 0 < expected["benchmark/sums/exact_match_digit"] < 1
    (tracked,) = mlflow_runs(shared_store, "harness")
    for metrics in (folder.summary()["metrics"], tracked.data.metrics):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert before.items() <= folder.summary()["metrics"].items()
    samples = read_jsonl(next(mixtune.folder.glob("theirs/*/samples_sums*.jsonl")))
    assert [line["output"] for line in read_jsonl(folder.path / "benchmark/sums.jsonl")] == [
        each["resps"][0][0] for each in samples
    ]

    # A card gives only the scores of the model that it describes.
    mixtune(
        "task=benchmark", *asked, "benchmark.tasks=[likely]", "inference.model=out/checkpoints/step-000002"
    )
    mixtune("task=export", "hydra.run.dir=out")
    card = next(folder.path.glob("export/**/README.md")).read_text()
    assert "benchmark/sums/exact_match_digit" in card and "benchmark/likely" not in card


def test_a_sweep_ranks_by_a_benchmark(mixtune, tasks):
    metric = "benchmark/sums/exact_match_digit"
    output = mixtune(
        *(
            "-m",
            "train.lr=1e-6,3e-2",
            "train.steps=3",
            "inference=none",
            "tracking=none",
            "hydra.sweep.dir=sweep",
        ),
        *(
            f"benchmark.include_path={tasks}",
            "benchmark.tasks=[sums]",
            "benchmark.limit=24",
            f"report.metric={metric}",
        ),
    )
    with (mixtune.folder / "sweep/report.csv").open(newline="") as file:
        first, second = (float(row[metric]) for row in csv.DictReader(file))
    assert first > second and "On the same 24 records" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task=benchmark"], "needs benchmark.tasks"),
        (["benchmark.tasks=[gsm8]"], "gsm8k"),
        (["task=benchmark", "benchmark.tasks=[a]", "benchmark.include_path=absent"], "there is no folder"),
    ],
)
def test_a_mistake_shows_before_any_training(mixtune, arguments, message):
    assert message in mixtune(*arguments, "tracking=none", "hydra.run.dir=out", ok=False)
    assert not (mixtune.folder / "out/metrics.jsonl").exists()
