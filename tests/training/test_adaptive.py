"""`sampler=adaptive`, from its pilot to its replay."""

import json
import random
import shutil
import signal

import pytest
from support import read_jsonl
from training_runs import LONG, WORDS, assert_same_curve, wait_for_step
from written_runs import mlflow_runs

from mixtune.errors import UserError
from mixtune.mixing.samplers.adaptive import pilot

pytestmark = pytest.mark.slow

AIMED = ("sampler=adaptive", "train.eval_sources=[qa]", *LONG, "train.batch_size=3")


def read(folder, name):
    return json.loads((folder / name).read_text())


def rows_by_step(folder):
    return [record.get("rows") for record in read_jsonl(folder / "metrics.jsonl")]


def replaying(run, settings, folder):
    """The settings, with the run's replay as their sampler."""
    shutil.copytree(settings[1], folder)
    shutil.copytree(run / "sampler", folder / "sampler")
    others = [each for each in settings[2:] if not each.startswith(("train.steps", "train.batch_size"))]
    return ["--config-dir", folder, *others, "sampler=replay", AIMED[1], LONG[1]]


@pytest.mark.parametrize(
    "own", [(), ("adapter=lora", "sampler.batching=homogeneous", "mixture.sources.qa.max_epochs=1.5")]
)
def test_the_pilot_leaves_no_trace_so_the_replay_gives_the_same_losses(
    mixtune, settings, reference, tmp_path, own
):
    run = reference(*AIMED, *own)
    found = read(run, "plan.json")["pilot"]
    assert found["targets"]["qa"]["curve"] and found["targets"]["qa"]["effects"].keys() == {"prose", "c++"}
    assert 0 < found["cost"] <= 0.25
    own = [each for each in own if not each.startswith("sampler")]
    mixtune(*replaying(run, settings, tmp_path / "conf"), *own, "hydra.run.dir=run")
    assert_same_curve(tmp_path / "run", run, 1e-6)


def test_the_plan_ends_as_what_was_trained(reference):
    run = reference(*AIMED)
    plan, rows = read(run, "plan.json"), rows_by_step(run)[1:]
    assert "provisional" not in plan
    for name, source in plan["sources"].items():
        assert source["epochs"] * source["rows"] == pytest.approx(sum(each.get(name, 0) for each in rows))


@pytest.mark.parametrize("backend", [["backend=fsdp"], ["backend=deepspeed", "backend.stage=3"]])
def test_a_sharded_pilot_agrees_and_a_stopped_run_keeps_its_decision(
    mixtune, settings, reference, tmp_path, shared_store, backend
):
    run, experiment = tmp_path / "run", f"adaptive-{len(backend)}"
    command = [*settings, *AIMED, "hydra.run.dir=run", "tracking=mlflow", f"tracking.experiment={experiment}"]
    with mixtune.start(*command, *backend, "backend.processes=2") as process:
        wait_for_step(process, run, 3)
        process.send_signal(signal.SIGINT)
        assert "in a pilot, whose steps" in process.communicate(timeout=120)[0]
    output = mixtune(*command, "backend=single")
    assert "continuing after step" in output and "in a pilot" not in output
    assert_same_curve(run, reference(*AIMED))
    (logged,) = mlflow_runs(shared_store, experiment)
    assert float(logged.data.params["source.qa.share"]) == read(run, "plan.json")["sources"]["qa"]["weight"]


def test_it_prefers_what_resembles_a_target_that_it_never_trains_on(mixtune, settings, tmp_path):
    draw = random.Random(0)
    for name, words in {"target": WORDS, "near": WORDS, "junk": list("0123456789+=#")}.items():
        (tmp_path / name).with_suffix(".txt").write_text(
            "".join(" ".join(draw.choices(words, k=12)) + "\n" for _ in range(200))
        )
    sources = [f"mixture.sources.{name}.path={name}.txt" for name in ("junk", "target", "near")]
    aim = ["mixture.sources.target.weight=0", "train.eval_sources=[target]", "sampler=adaptive"]
    output = mixtune(*settings, "mixture=none", *sources, *aim, "train.steps=40", "hydra.run.dir=run")
    assert {name for rows in rows_by_step(tmp_path / "run")[1:] for name in rows} == {"near"}
    assert "Helped in a trial, with the change in loss: near (-" in output


def test_the_pilot_sees_no_reported_row_and_judges_none_that_it_trains_on(train, monkeypatch):
    calls, gather, step, judge = [], pilot.gather, pilot.Pilot._train, pilot.Pilot._losses
    seen = {"trained": set(), "judged": set()}

    def gathered(rows, sources, indices):
        assert all(each.to_dict()["index"].endswith("train") for each in rows)
        calls.append((gather(rows, sources, indices), set(zip(sources, indices, strict=True))))
        return calls[-1][0]

    def note(kind, batches):
        seen[kind].update(*(rows for batch, rows in calls if any(batch is each for each in batches)))

    monkeypatch.setattr(pilot, "gather", gathered)
    monkeypatch.setattr(pilot.Pilot, "_train", lambda *a: note("trained", a[1:2]) or step(*a))
    monkeypatch.setattr(pilot.Pilot, "_losses", lambda *a: note("judged", a[1:]) or judge(*a))
    train("sampler.kind=adaptive", "train.eval_sources=[qa]", "train.steps=40")
    targeted = [{row for source, row in rows if source == 1} for rows in seen.values()]
    assert all(targeted) and not seen["trained"] & seen["judged"]


@pytest.mark.parametrize(
    ("target", "said"), [("qa", "too short to repeat it"), ("c++", "too small for a trial")]
)
def test_a_run_too_short_for_trials_says_so(train, capsys, target, said):
    folder = train("sampler.kind=adaptive", f"train.eval_sources=[{target}]", "train.steps=1")
    assert folder.plan()["pilot"]["cost"] <= 0.25
    assert said in capsys.readouterr().out


def test_what_it_cannot_steer_is_refused_before_training(train, mixtune, settings):
    with pytest.raises(UserError, match=r"all of 'qa' is evaluated\. Set mixture\.sources\.qa\.holdout"):
        train("sampler.kind=adaptive", "mixture.sources.qa.weight=0", "mixture.sources.qa.holdout=0")
    until = ["train.steps=null", "train.until=first_exhausted"]
    assert "cannot take train.until" in mixtune(*settings, "sampler=adaptive", *until, ok=False)
