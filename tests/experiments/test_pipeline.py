"""Pipelines, beside the same stages run by hand."""

import csv
import json
import re
import shutil
import time

import pytest
import torch
import yaml
from objective_runs import records
from reward_runs import prompts
from safetensors.torch import load_file
from support import Command, read_jsonl, read_pipeline, write_jsonl
from training_runs import assert_gone, ranks_of, wait_for_step
from written_runs import mlflow_runs

from mixtune import load
from mixtune.config import compose
from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder

STAGES = """
stages:
  sft: {mixture.sources.chats.path: chats.jsonl, adapter: lora, model.add_tokens: ["<new>"]}
  dpo:
    objective: dpo
    objective.beta: 0.2
    mixture: {sources: {pairs: {path: pairs.jsonl}}}
  rl:
    objective: grpo
    objective.group_size: 2
    objective.max_new_tokens: 4
    mixture.sources.asks: {path: asks.jsonl, reward: {_target_: reward_functions.by_ids}}
  ship: {task: export}
"""
EVERY = [
    "train.steps=6",
    "train.batch_size=2",
    "train.lr=1e-3",
    "train.checkpoint_every=2",
    "train.select=last",
]
EVERY += ["inference.data.path=test.jsonl", "inference.data.label=completion", "inference.max_new_tokens=3"]
EVERY += ["inference.baseline=false"]
ALIGN = ["--config-dir", "conf", "pipeline=align", *EVERY]
TRAININGS = ("sft", "dpo", "rl")


def write(folder, text=STAGES):
    (folder / "conf/pipeline").mkdir(parents=True, exist_ok=True)
    (folder / "conf/pipeline/align.yaml").write_text(text)
    chats = records("seq2seq", 30)
    write_jsonl(folder / "chats.jsonl", chats)
    write_jsonl(folder / "test.jsonl", [{"prompt": "What is the sum of 2 and 3?", "completion": "five"}] * 2)
    write_jsonl(folder / "pairs.jsonl", records("dpo", 30, seed=1))
    prompts(folder)


@pytest.fixture(scope="module")
def done(tmp_path_factory, tiny_model, shared_store):
    command = Command(tmp_path_factory.mktemp("pipeline"), tiny_model, shared_store)
    write(command.folder)
    command(*ALIGN, "hydra.run.dir=out", "tracking.experiment=stages", "export.dtype=fp32")
    return command


def weights(folder):
    return load_file(folder / "model.safetensors")


def is_same(first, second):
    return all(torch.equal(value, weights(second)[name]) for name, value in weights(first).items())


def training_id(folder):
    return json.loads((folder / "training.json").read_text())["id"]


@pytest.mark.slow
def test_the_weights_are_those_of_the_stages_run_by_hand(done):
    def by_hand(name, *own):
        done("mixture=none", "tracking=none", *EVERY, "inference=none", *own, f"hydra.run.dir=hand/{name}")

    by_hand("sft", "mixture.sources.chats.path=chats.jsonl", "adapter=lora", "model.add_tokens=[<new>]")
    by_hand(
        "dpo",
        "model.name=hand/sft",
        "mixture.sources.pairs.path=pairs.jsonl",
        "objective=dpo",
        "objective.beta=0.2",
    )
    asks = "mixture.sources.asks={path:asks.jsonl,reward:{_target_:reward_functions.by_ids}}"
    by_hand(
        "rl",
        "model.name=hand/dpo",
        asks,
        "objective=grpo",
        "objective.group_size=2",
        "objective.max_new_tokens=4",
    )
    out, hand = done.folder / "out", done.folder / "hand"
    assert all(is_same(out / name / "model", hand / name / "model") for name in TRAININGS)
    assert is_same(out / "ship/export/model-fp32", hand / "rl/model")
    assert not is_same(out / "dpo/model", out / "rl/model") and load(out).model == out / "rl/model"
    done("task=report", "report.runs=[hand/rl]", "report.metric=loss", "hydra.run.dir=hand/report")
    assert "<th>sft</th><th>dpo</th><th>rl</th>" in (hand / "report/report.html").read_text()


@pytest.mark.slow
def test_lineage(done, shared_store, tiny_model):
    out = done.folder / "out"
    runs = {run.info.run_name: run for run in mlflow_runs(shared_store, "stages")}
    assert runs.keys() == {"out", *TRAININGS, "ship"}
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    for name, base in zip((*TRAININGS, "ship"), (None, *TRAININGS), strict=True):
        tags = runs[name].data.tags
        assert tags["mlflow.parentRunId"] == runs["out"].info.run_id
        assert tags.get("mixtune.base_run") == (base and runs[base].info.run_id)
    inputs = {name: {x.dataset.name for x in run.inputs.dataset_inputs} for name, run in runs.items()}
    assert inputs["dpo"] == {"pairs", "predictions"} and inputs["out"] == inputs["dpo"] | {"chats", "asks"}

    with (out / "report.csv").open() as file:
        lines = [line for line in csv.DictReader(file) if line["metric"] == "eval/reward/asks"]
    measured = [(name, load(out / name).metrics["eval/reward/asks"]) for name in ["rl"]]
    assert [(line["stage"], float(line["after"])) for line in lines] == measured
    assert (out / "report.csv").read_text().count('"predictions/accuracy"') == 3
    card = (out / "ship/export/model-fp32/README.md").read_text()
    assert (
        "| 1. `sft` | causal | with LoRA | `chats` |\n| 2. `dpo` | dpo | in full | `pairs` |\n| 3. `rl`"
        in card
    )
    assert str(done.folder) not in card and str(tiny_model) not in card and "`reward/" not in card


@pytest.mark.slow
def test_a_change_runs_only_what_follows_it_and_keeps_what_was_there(done):
    out, copy = done.folder / "out", done.folder / "copy"
    shutil.copytree(out, copy)
    again = ["--from", "copy", "tracking=none"]
    assert done(*again).count("finished already") == 4
    assert "It would be run again (objective.beta: was 0.2, now 0.5)" in done(
        *again, "task=plan", "dpo.objective.beta=0.5"
    )
    assert not (copy / "replaced").exists()
    done(*again, "dpo.objective.beta=0.5")
    assert [training_id(copy / name) == training_id(out / name) for name in TRAININGS] == [True, False, False]
    assert all(is_same(copy / "replaced/1" / name / "model", out / name / "model") for name in ("dpo", "rl"))
    assert is_same(copy / "ship/export/model-fp32", copy / "rl/model")
    assert not is_same(copy / "rl/model", out / "rl/model")
    # Other scores are no reason to train again.
    assert "set a new inference.name" in done(*again, "inference.max_new_tokens=2", ok=False)
    assert not (copy / "replaced/2").exists()


@pytest.mark.slow
def test_a_kill_in_each_stage_loses_nothing(done):
    out, arguments = (
        done.folder / "killed",
        [*ALIGN, "tracking=none", "export.dtype=fp32", "hydra.run.dir=killed"],
    )
    ids = []
    for name in (*TRAININGS, "ship"):
        with done.start(*arguments) as process:
            if name == "ship":
                while not (out / "ship/summary.json").exists():
                    assert process.poll() is None
                    time.sleep(0.002)
            else:
                wait_for_step(process, out / name, 3)
                ids.append(training_id(out / name))
            ranks = ranks_of(process)
            process.kill()
        assert_gone(ranks)
        assert RunFolder(out / name).summary()["status"] == "running"
    done(*arguments)
    assert [training_id(out / name) for name in TRAININGS] == ids and not (out / "replaced").exists()
    assert is_same(out / "ship/export/model-fp32", done.folder / "out/rl/model")


@pytest.mark.slow
def test_a_sweep_trains_each_distinct_stage_once(mixtune, tmp_path):
    write(tmp_path, STAGES.partition("  rl:")[0])
    arguments = [
        "-m",
        *ALIGN[:8],
        "tracking=none",
        "hydra.sweep.dir=out",
        "dpo.objective.beta=0.1,0.5",
        "seed=0,1",
    ]
    printed = mixtune(*arguments)
    assert (
        sorted(x.parent.name[:3] for x in tmp_path.glob("out/*/training.json")) == ["dpo"] * 4 + ["sft"] * 2
    )
    assert printed.count("finished already") == 2
    with (tmp_path / "out/report.csv").open() as file:
        ranks = [(line["rank"], line["pipeline.stages.dpo.objective.beta"]) for line in csv.DictReader(file)]
    assert len(ranks) == 4 and len(set(ranks)) == 2  # Two seeds in each row.
    assert "no other task than report" in mixtune("--from", "out", "task=infer", ok=False)
    assert "takes no task=plan" in mixtune(*arguments, "task=plan", ok=False)
    (tmp_path / "out").rename(tmp_path / "moved")
    assert mixtune("--from", "moved").count("finished already") == 8


@pytest.mark.slow
def test_a_stage_trains_on_the_checked_predictions_of_another(mixtune, tmp_path):
    write(
        tmp_path,
        """
stages:
  write:
    task: infer
    inference: {data: {path: picks.jsonl, label: pick}, choices: [yes, no]}
  learn:
    mixture.sources.replies: {path: "${stage:write}/predictions.jsonl", filter.correct: true, holdout: 0}
    train.steps: 1
""",
    )
    write_jsonl(
        tmp_path / "picks.jsonl",
        [{"prompt": f"Is it {n}?", "pick": "yes" if n % 3 else "no"} for n in range(12)],
    )
    arguments = [*ALIGN[:3], "tracking=none", "hydra.run.dir=out"]
    assert "planned when its turn comes" in mixtune(*arguments, "task=plan")
    mixtune(*arguments)
    right = sum(line["correct"] for line in read_jsonl(tmp_path / "out/write/predictions.jsonl"))
    assert 0 < right == RunFolder(tmp_path / "out/learn").plan()["sources"]["replies"]["examples"] < 12


@pytest.mark.slow
def test_an_audit_is_repeated_when_its_data_changes(mixtune, tmp_path):
    training = {"mixture.sources.data.exclude": "${stage:look}/exclude/data.json", "train.steps": 1}
    write(tmp_path, json.dumps({"stages": {"look": {"task": "audit", "audit.sample": 0}, "sft": training}}))
    arguments = [*ALIGN[:3], "mixture.sources.data.path=twice.jsonl", "tracking=none", "hydra.run.dir=out"]
    for copies in (1, 2):
        texts = [{"text": f"Entry {n}: the sum of {n} and {n} is {2 * n}."} for n in range(9)]
        write_jsonl(tmp_path / "twice.jsonl", texts + texts[:copies])
        mixtune(*arguments, "mixture.sources.data.holdout=0")
        planned = RunFolder(tmp_path / "out/sft").plan()["sources"]["data"]
        assert (planned["examples"], sum(planned["dropped"].values())) == (9, copies)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("dpo.mixture.sources.pairs.path=asks.jsonl", "stage 'dpo': source 'pairs'"),
        ("rl.mixture.sources.asks.reward._target_=no.such", "stage 'rl': .*cannot import"),
        ("ship.export.path=conf", "stage 'ship': export.path: mixtune did not write"),
    ],
)
def test_a_late_mistake_is_found_before_the_first_stage(done, mistake, message):
    assert re.search(message, done(*ALIGN, mistake, "hydra.run.dir=refused", ok=False))
    assert [file.name for file in (done.folder / "refused").iterdir()] == [".lock"]


def read(tmp_path, *typed):
    return read_pipeline(tmp_path, typed, compose.search_folders(tmp_path / "conf"))


def test_overrides_go_to_every_stage_or_to_one(tmp_path):
    write(tmp_path)
    typed = [
        "dpo.train.lr=3",
        "train.lr=2",
        "objective.beta=0.7",
        "pipeline.stages.rl.seed=5",
        "export.dtype=fp16",
    ]
    by_name = read(tmp_path, "pipeline=align", "model.name=a/b", "model.revision=v1", *typed)
    sft, dpo, rl, ship = by_name.values()
    assert [x.train.lr for x in (sft, dpo, rl)] == [2, 3, 2] and (dpo.seed, rl.seed) == (0, 5)
    assert (dpo.objective.beta, ship.export.dtype, ship.export.model) == (
        0.7,
        "fp16",
        str(tmp_path / "rl/model"),
    )
    starts = [(x.model.name, x.model.revision) for x in (sft, dpo)]
    assert starts == [("a/b", "v1"), (str(tmp_path / "sft/model"), None)]
    assert [list(x.mixture.sources) for x in (sft, dpo, rl)] == [["chats"], ["pairs"], ["asks"]]


def test_a_stage_may_branch_and_an_inference_scores_the_export_before_it(tmp_path):
    listed = {
        "a": {"inference.data": {"path": "t.csv", "prompt": "It costs ${price}"}},
        "b": {},
        "c": {"model.name": "${stage:a}"},
        "d": {"task": "export", "export.format": "gguf"},
        "e": {"task": "infer"},
    }
    listed |= {"f": {"task": "export", "export.model": "${stage:c}/checkpoints/step-000002"}}
    listed |= {"g": {"task": "infer"}, "h": {"task": "infer", "model.name": "own/model"}}
    write(tmp_path, yaml.safe_dump({"stages": listed}))
    by_name = read(tmp_path, "pipeline=align", "model.name=first/model")
    assert by_name["g"].inference.model == str(tmp_path / "f/export/step-000002-bf16")
    assert (by_name["a"].model.name, by_name["h"].model.name) == ("first/model", "own/model")
    assert by_name["a"].inference.data.prompt == "It costs ${price}"
    assert by_name["c"].model.name == str(tmp_path / "a/model")
    assert by_name["e"].inference.model == str(tmp_path / "d/export/model-bf16.gguf")


@pytest.mark.parametrize("name", ["align_sample", "teach_sample"])
def test_the_shipped_ones_compose(tmp_path, name):
    (tmp_path / "conf").mkdir()
    first, *later = read(tmp_path, f"pipeline={name}").values()
    assert first.inference.data.path and all(
        "logbook" not in x.mixture.sources for x in later if x.task == "run"
    )


@pytest.mark.parametrize(
    ("text", "typed", "message"),
    [
        (STAGES, "dop.train.lr=1", "no stage 'dop'. Did you mean 'dpo'"),
        (STAGES, "dpo.train.lrr=1", "unknown key 'train.lrr'"),
        (STAGES, "task=infer", "have their own tasks"),
        (STAGES, "chat.compare=true", "no stage has task: chat"),
        ("stages: {a: {train.lrr: 1}}", "seed=0", "stage 'a': unknown key 'train.lrr'"),
        ("stages: {a: {model.name: '${stage:b}'}, b: {}}", "seed=0", "no earlier stage is called 'b'"),
        ("stages: {a: {task: export}, b: {model.name: '${stage:a}'}}", "seed=0", "a stage that trains"),
        ("stages: {../a: {}}", "seed=0", "cannot be called '../a'"),
        ("stages: {a: {hydra.run.dir: x}}", "seed=0", "no stage can set it"),
        ("stages: {a: dpo}", "seed=0", "must map names to overrides"),
        ("sft: {}", "seed=0", "has only `stages`"),
    ],
)
def test_refusals(tmp_path, text, typed, message):
    write(tmp_path, text)
    with pytest.raises(UserError, match=message):
        read(tmp_path, "pipeline=align", typed)
