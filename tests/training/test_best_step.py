"""Choosing a step, stopping early, scoring on the way, and going on from a finished run."""

import json
import os
import shutil
import signal
import statistics

import pytest
import torch
from objective_runs import overrides, records
from support import read_jsonl, write_jsonl
from training_runs import assert_same_curve, held_out_loss, logits, wait_for_step
from transformers import AutoModelForCausalLM
from written_runs import add_steps, make_config, start_run

from mixtune import files
from mixtune.config.compose import compose
from mixtune.errors import Interrupted, JobFailed, UserError
from mixtune.runs import continuing
from mixtune.runs.folder import RunFolder
from mixtune.tasks import interim, snapshots

pytestmark = pytest.mark.slow

# A few rows, many times over.
OVERFIT = (
    "train.subset=0.15",
    "train.steps=60",
    "train.lr=5.0e-3",
    "train.schedule=constant",
    "train.eval_every=3",
)
BEST = (*OVERFIT, "train.select=best", "train.keep_last=1")


def losses(folder):
    return {each["step"]: each["eval/loss"] for each in folder.metrics()[1:] if "eval/loss" in each}


def assert_has_its_best_step(folder):
    found, summary = losses(folder), folder.summary()
    best = min(found, key=found.get)
    assert min(found) < best < max(found) and found[max(found)] > found[best] + 0.01
    assert (summary["selected_step"], summary["metrics"]["eval/loss"]) == (best, found[best])
    exported = AutoModelForCausalLM.from_pretrained(folder.model)
    assert held_out_loss(exported, folder) == pytest.approx(found[best], abs=1e-4)
    return best


@pytest.mark.parametrize("own", [[], ["adapter=lora", "train.lr=2.0e-2"]])
def test_a_run_that_overfits_exports_its_best_step(train, own):
    folder = train(*BEST, *own)
    best = assert_has_its_best_step(folder)
    assert sorted(os.listdir(folder.checkpoints)) == [f"step-{best:06d}", "step-000060"]


@pytest.mark.parametrize(
    "backend", [["backend=single"], ["backend=fsdp", "backend.processes=2"]], ids=["single", "fsdp"]
)
def test_so_it_does_across_a_stop(mixtune, settings, reference, tmp_path, backend):
    command = [*BEST, "train.steps=200", "train.patience=20"]
    unbroken, run = RunFolder(reference(*command)), RunFolder(tmp_path / "run")
    best = assert_has_its_best_step(unbroken)
    assert max(losses(unbroken)) == best + 60 < 200
    with mixtune.start(*settings, *command, *backend, "hydra.run.dir=run") as process:
        wait_for_step(process, run.path, best + 4)
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 130 and not run.model.exists(), output
    assert "training ends after step" in mixtune(*settings, *command, *backend, "hydra.run.dir=run")
    assert (assert_has_its_best_step(run), max(losses(run))) == (best, best + 60)


def test_a_run_out_of_patience_trains_no_further_when_its_export_is_repeated(train):
    folder = train(*OVERFIT, "train.patience=2")
    before, found = folder.metrics(), losses(folder)
    assert max(found) == min(found, key=found.get) + 6 and "selected_step" not in folder.summary()
    shutil.rmtree(folder.model)
    with pytest.raises(UserError, match=r"train.eval_every: was 3, now 1"):
        train(*OVERFIT, "train.patience=2", "train.eval_every=1")
    assert train(*OVERFIT, "train.patience=2").metrics() == before
    assert held_out_loss(AutoModelForCausalLM.from_pretrained(folder.model), folder) == pytest.approx(
        found[max(found)], abs=1e-4
    )


@pytest.fixture
def scoring(tmp_path):
    """Which of two words the model finds likelier, and how much."""
    data = [{"q": "the work", "a": "may"}, {"q": "any form", "a": "you"}, {"q": "of this", "a": "may"}]
    file = write_jsonl(tmp_path / "test.jsonl", data)
    (tmp_path / "my_scores.py").write_text(
        "def size(output, label):\n    return {'size': sum(output.encode())}\n"
    )
    return [
        f"inference.data.path={file}",
        "inference.data.prompt='{q}'",
        "inference.data.label=a",
        "inference.max_new_tokens=5",
    ]


def mean_size(lines, chose_step):
    return statistics.mean(
        sum(each["output"].encode()) for each in lines if bool(each.get("chose_step")) == chose_step
    )


@pytest.mark.parametrize(
    "own", [["backend=fsdp", "adapter=lora"], ["backend=deepspeed", "backend.stage=3"]], ids=["fsdp", "zero3"]
)
def test_a_score_on_the_way_is_that_of_the_steps_checkpoint(
    mixtune, settings, reference, scoring, tmp_path, own
):
    scoring += ["inference.scoring._target_=my_scores.size", "hydra.run.dir=run"]
    chosen = [
        "train.score_every=5",
        "train.select=best",
        "train.select_by=predictions/size",
        "train.select_goal=max",
        "train.eval_every=5",
    ]
    mixtune(
        *settings,
        *own,
        *scoring,
        *chosen,
        "backend.processes=2",
        "task=run",
        "train.checkpoint_every=5",
        "train.keep_last=4",
    )
    run = RunFolder(tmp_path / "run")
    sizes = {each["step"]: each["predictions/size"] for each in run.metrics() if "predictions/size" in each}
    assert list(sizes) == [0, 5, 10, 15, 20] and len(set(sizes.values())) > 2
    best = max(list(sizes)[1:], key=sizes.get)
    lines = read_jsonl(run.path / "predictions.jsonl")
    assert run.summary()["selected_step"] == best
    # The records that chose the step are not the ones that are reported.
    assert (mean_size(lines, True), mean_size(lines, False)) == (
        sizes[best],
        run.summary()["metrics"]["predictions/size"],
    )
    # Scoring has not disturbed the training.
    plain = read_jsonl(reference(*own[1:] * ("adapter=lora" in own)) / "metrics.jsonl")
    assert [each.get("loss", 0) for each in run.metrics()] == pytest.approx(
        [each.get("loss", 0) for each in plain], abs=1e-4
    )
    other = next(step for step in list(sizes)[1:] if sizes[step] != sizes[best])
    checkpoint = run.checkpoints / f"step-{other:06d}"
    mixtune("task=infer", "tracking=none", *scoring, "inference.name=again", f"inference.model={checkpoint}")
    again = read_jsonl(run.path / "again.jsonl")
    assert (
        mean_size(
            [
                line | {"chose_step": chose.get("chose_step")}
                for line, chose in zip(again, lines, strict=True)
            ],
            True,
        )
        == sizes[other]
    )
    assert run.summary()["inference"]["again"]["model"] == str(checkpoint) and not list(
        run.path.glob(".*.partial")
    )


@pytest.mark.parametrize(("kind", "model"), [("classify", "bert"), ("seq2seq", "t5"), ("dpo", "llama")])
def test_other_objectives_are_scored_on_the_way(train, tmp_path, tiny_models, kind, model):
    file = write_jsonl(tmp_path / "test.jsonl", records("classify", 6))
    scored = [f"inference.data.path={file}", "inference.data.label=label", "inference.max_new_tokens=3"]
    scored += ["inference.data.prompt='{text}'"] * (kind != "classify")
    folder = train(*overrides(kind, tmp_path, tiny_models(model)), *scored, "train.score_every=2")
    assert [each["step"] for each in folder.metrics() if "predictions/accuracy" in each] == [0, 2, 3]


@pytest.mark.parametrize(("step", "error"), [(2, Interrupted), (4, Interrupted), (4, JobFailed)])
def test_a_step_whose_scoring_breaks_off_is_saved_and_scored_later(train, scoring, monkeypatch, step, error):
    command = [
        *scoring,
        "train.steps=4",
        "train.score_every=1",
        "train.select=best",
        "train.select_by=predictions/size",
        "train.select_goal=max",
    ]
    calls = []

    def score(*_):
        calls.append(None)
        if len(calls) == step + 1:
            raise error("no room")
        return {"predictions/size": [0, 1, 5, 2, 3][len(calls) - 1 - (len(calls) > step)]}

    monkeypatch.setattr(interim.Scorer, "__call__", score)
    with pytest.raises(error):
        train(*command)
    folder = train(*command)
    assert [each["predictions/size"] for each in folder.metrics()] == [0, 1, 5, 2, 3] and len(calls) == 6
    exported = AutoModelForCausalLM.from_pretrained(folder.model)
    assert held_out_loss(exported, folder) == pytest.approx(losses(folder)[2], abs=1e-4)


@pytest.mark.parametrize(("name", "step"), [("wer", 3), ("f1", 2), ("oddness", None)])
def test_the_direction_of_your_own_score_is_known_or_asked_for(train, scoring, monkeypatch, name, step):
    values = iter([0, 2, 5, 1, 3])
    monkeypatch.setattr(interim.Scorer, "__call__", lambda *_: {f"predictions/{name}": next(values)})
    command = [
        *scoring,
        "train.steps=4",
        "train.score_every=1",
        "train.select=best",
        f"train.select_by=predictions/{name}",
    ]
    if step is None:
        with pytest.raises(UserError, match=r"train\.select_goal"):
            train(*command)
        assert next(values) == 0
    else:
        summary = train(*command).summary()
        # Under task=train there is no other score than the one that chose the step.
        assert summary["selected_step"] == step and f"predictions/{name}" not in summary["metrics"]


def test_a_damaged_best_step_is_trained_again_before_anything_else(train, capsys):
    unbroken = train(*BEST, name="unbroken")
    folder = train(*BEST)
    shutil.rmtree(folder.model)
    next(
        (folder.checkpoints / f"step-{folder.summary()['selected_step']:06d}").glob("*.safetensors")
    ).write_bytes(b"")
    train(*BEST)
    assert "its best step" in capsys.readouterr().err
    assert torch.equal(logits(folder.model), logits(unbroken.model))


def test_other_records_cannot_take_over_the_choice(train, scoring, tmp_path):
    command = [*scoring, "train.score_every=2", "train.select=best", "train.select_by=predictions/accuracy"]
    shutil.rmtree(train(*command).model)
    write_jsonl(tmp_path / "test.jsonl", [{"q": "you may", "a": "may"}] * 2)
    with pytest.raises(UserError, match="they decide the best step"):
        train(*command)


def test_a_metric_that_is_not_measured_is_refused_before_the_first_step(train, tmp_path):
    with pytest.raises(UserError, match="Did you mean 'eval/loss/prose'"):
        train("train.select=best", "train.select_by=eval/loss/pros")
    assert train("train.select=best", "train.select_by=eval/loss/prose").model.exists()


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ("train.select_by=predictions/accuracy", "needs train.score_every"),
        ("train.select_by=loss", "starts with eval/ or predictions/"),
        ("train.score_every=5 inference=none", "needs inference=local"),
    ],
)
def test_a_choice_that_cannot_be_made(own, message):
    with pytest.raises(UserError, match=message):
        compose(own.split())
    assert compose([*own.split(), "task=infer"]).task == "infer"  # A recipe's keys do not hinder that.


def test_only_a_checkpoint_is_taken_for_one(tmp_path):
    (tmp_path / "step-000500").mkdir()
    assert snapshots.step_of(str(tmp_path / "step-000500")) == 500
    (tmp_path / "step-000500/adapter_config.json").touch()
    assert snapshots.step_of(str(tmp_path / "step-000500")) is snapshots.step_of("org/step-100000") is None


def test_an_extension_stays_on_the_commit_that_its_run_began_with(tmp_path):
    def begun(name, config):
        folder = start_run(tmp_path / name, config)
        add_steps(folder, [0])
        record = {
            "format_version": 1,
            "id": name,
            "fingerprints": {},
            "stages": [],
            "config": config.to_dict(),
        }
        files.write_json(folder.training_file, record | {"base": {"revision": "1" * 40}})
        return folder

    longer = make_config(train={"extend": str(begun("first", make_config()).path)})
    pinned = continuing.pinned(longer, RunFolder(tmp_path / "longer"))
    assert pinned.model.revision == "1" * 40 and continuing.pinned(longer, begun("longer", pinned)) == pinned


@pytest.mark.parametrize(
    ("first", "then", "taken"),
    [("constant", "constant", 10), ("wsd", "wsd", 8), ("constant", "wsd", 10)],
)
def test_an_extended_run_is_the_longer_run(train, capsys, first, then, taken):
    usual = ["train.lr=2.0e-3", "train.eval_every=2", "train.keep_last=1"]
    short = train(*usual, f"train.schedule={first}", "train.steps=10", "train.warmup=0.3", name="short")
    before, longer = (
        (short.model / "model.safetensors").read_bytes(),
        [*usual, f"train.schedule={then}", "train.steps=20"],
    )
    extended = train(*longer, "train.warmup=0.3", f"train.extend={short.path}", name="extended")
    assert f"going on from step {taken} " in capsys.readouterr().err
    whole = train(*longer, "train.warmup=3", name="whole")
    assert_same_curve(extended.path, whole.path, tolerance=1e-6)
    torch.testing.assert_close(logits(extended.model), logits(whole.model))
    assert (short.model / "model.safetensors").read_bytes() == before
    # It needs the first run no longer, and can be extended itself.
    shutil.rmtree(short.path)
    longest = [*longer, "train.steps=24"]
    again = train(*longest, "train.warmup=0.3", f"train.extend={extended.path}", name="again")
    assert_same_curve(again.path, train(*longest, "train.warmup=3", name="longest").path, tolerance=1e-6)


STAGES = json.dumps([{"until": 0.5, "weights": {"qa": 1}}, {"until": 1, "weights": {"prose": 1}}])


@pytest.mark.parametrize(
    ("both", "own", "message"),
    [
        (["train.schedule=cosine"], [], "its rate has decayed throughout"),
        ([], ["train.schedule=linear"], "Use constant or wsd"),
        (
            [],
            ["train.select=best", "train.select_by=eval/los", "train.select_goal=min"],
            "does not measure 'eval/los'",
        ),
        ([], ["train.steps=3"], "Raise train.steps"),
        ([], ["train.lr=0.5"], "train.lr: was 0.02, now 0.5"),
        ([f"mixture.stages={STAGES}"], [], "depend on the length of the run"),
        ([], ["train.schedule=wsd", "train.decay=4"], "has no checkpoint up to step 2"),
    ],
)
def test_an_extension_that_would_be_another_run_is_refused(train, both, own, message):
    both = ["train.schedule=constant", *both]
    short = train(*both, name="short")
    with pytest.raises(UserError, match=message):
        train(*both, "train.steps=6", f"train.extend={short.path}", *own)


def test_a_longer_run_in_the_same_folder_is_told_how(train):
    folder = train()
    with pytest.raises(UserError, match=f"With train.extend={folder.path}"):
        train("train.steps=6")
