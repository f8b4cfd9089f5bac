"""`sampler=adaptive`, from its pilot to its replay."""

import json
import random
import shutil
import signal

import pytest
import reward_runs
from reward_runs import mixture, prompts, reward
from support import read_jsonl, write_jsonl
from training_runs import LONG, WORDS, assert_gone, assert_same_curve, pieces_of, ranks_of, wait_for_step
from written_runs import mlflow_runs

from mixtune.config.compose import compose
from mixtune.errors import UserError
from mixtune.mixing.samplers.adaptive import aim, probes
from mixtune.report import mixture as account
from mixtune.tasks import aiming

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
    assert found["targets"]["qa"]["curve"] and found["targets"]["qa"]["sources"].keys() == {"prose", "c++"}
    assert 0 < found["cost"] <= 0.3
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
    aimed = ["mixture.sources.target.weight=0", "train.eval_sources=[target]", "sampler=adaptive"]
    output = mixtune(*settings, "mixture=none", *sources, *aimed, "train.steps=40", "hydra.run.dir=run")
    assert {name for rows in rows_by_step(tmp_path / "run")[1:] for name in rows} == {"near"}
    assert "Sound and related: near (transfer +" in output


def test_the_pilot_sees_no_reported_row_and_judges_none_that_it_trains_on(train, monkeypatch):
    seen, gather = {"train": set(), "losses": set(), "fits": set()}, aim.gather

    def gathered(rows, *places):
        assert all(each.to_dict()["index"].endswith("train") for each in rows)
        return gather(rows, *places)

    def noting(name, method):
        def noted(meter, batch, *rest):
            seen[name].update(tuple(ids) for ids, _ in pieces_of(batch))
            return method(meter, batch, *rest)

        return noted

    monkeypatch.setattr(aim, "gather", gathered)
    for name in seen:
        monkeypatch.setattr(probes.Meter, name, noting(name, getattr(probes.Meter, name)))
    train("sampler.kind=adaptive", "train.eval_sources=[qa]", "train.steps=40")
    assert all(seen.values()) and not seen["train"] & (seen["losses"] | seen["fits"])


def opinions(folder, name, count, change=lambda right, draw: right, **keys):
    """The last word of a prompt decides its label."""
    draw, records = random.Random(name), []
    for _ in range(count):
        right = draw.random() < 0.5
        words = [*draw.choices(WORDS[2:], k=6), WORDS[right]]
        records.append({"prompt": " ".join(words), "label": ("form", "notice")[change(right, draw)]})
    return {"path": str(write_jsonl(folder / f"{name}.jsonl", records))} | keys


@pytest.mark.parametrize("by", ["eval/loss/target", "predictions/accuracy"])
def test_fluent_but_wrong_sources_get_nothing_and_their_clean_twin_fills_the_run(train, tmp_path, capsys, by):
    shape = {"prompt": "{prompt}", "response": "{label}"}
    sources = {
        "inverted": opinions(tmp_path, "inverted", 400, lambda right, _: not right, **shape),
        "swapped": opinions(tmp_path, "swapped", 400, lambda _, draw: draw.random() < 0.5, **shape),
        "clean": opinions(tmp_path, "clean", 400, **shape),
        "target": opinions(tmp_path, "target", 120, **shape),
    }
    scored = opinions(tmp_path, "scored", 300)["path"]
    own = [f"inference.data.path={scored}", 'inference.data.prompt="{prompt}"', "inference.data.label=label"]
    own += ["task=run", "inference.baseline=false", "inference.max_new_tokens=8", "train.lr=3e-3"]
    own += ["train.steps=240", "train.batch_size=8", "train.packing=false", "train.eval_every=0"]
    folder = train(mixture(**sources), "sampler.kind=adaptive", f"train.select_by={by}", *own)
    shares = {name: source["weight"] for name, source in folder.plan()["sources"].items()}
    assert shares["inverted"] == shares["swapped"] == 0 and shares["clean"] > 0.5
    assert "Against it: inverted (" in capsys.readouterr().out
    result = folder.summary()["inference"]["predictions"]
    assert folder.summary()["metrics"]["predictions/accuracy"] > 0.95 and result["chose_step"] == (
        0 if by.startswith("eval") else 150
    )


def test_a_score_is_aimed_at_by_the_records_that_are_not_reported(train, tmp_path, monkeypatch):
    asked, record = [], aiming._record
    monkeypatch.setattr(
        aiming, "_record", lambda *given: asked.append(given[0][0]["content"]) or record(*given)
    )
    scored = opinions(tmp_path, "scored", 20)["path"]
    own = [f"inference.data.path={scored}", 'inference.data.prompt="{prompt}"', "inference.data.label=label"]
    own += ["task=run", "inference.baseline=false", "inference.max_new_tokens=2", "train.steps=null"]
    folder = train(
        "sampler.kind=adaptive", "train.select_by=predictions/accuracy", *own, "train.batch_size=32"
    )
    lines = zip(
        read_jsonl(tmp_path / "scored.jsonl"), read_jsonl(folder.path / "predictions.jsonl"), strict=True
    )
    assert (
        asked == [record["prompt"] for record, line in lines if line.get("chose_step")] and len(asked) == 10
    )


def test_a_replay_reports_the_half_that_the_run_did(mixtune, settings, tmp_path):
    scored = opinions(tmp_path, "scored", 20)["path"]
    own = [f"inference.data.path={scored}", "inference.data.label=label", "inference.max_new_tokens=2"]
    own += ["task=run", "inference.baseline=false", "train.select_by=predictions/accuracy", "train.steps=4"]
    mixtune(*settings, *own, "sampler=adaptive", "hydra.run.dir=run")
    mixtune(*replaying(tmp_path / "run", settings, tmp_path / "conf"), *own, "hydra.run.dir=again")
    assert read(tmp_path / "again", "summary.json")["inference"]["predictions"]["chose_step"] == 10


def test_sources_of_prompts_can_be_kept_and_taught(train, tmp_path):
    sources = {name: prompts(tmp_path, name, reward=reward("by_ids")) for name in ("new", "old")}
    sources["taught"] = prompts(tmp_path, "taught", teacher="base")
    aimed = ["sampler.kind=adaptive", "objective.max_new_tokens=3", "train.steps=10"]
    plan = train(mixture(**sources), *reward_runs.GRPO, *aimed, "sampler.keep=[old]").plan()
    assert plan["pilot"]["steering"]["rewards"].keys() == {"new", "old"}
    assert plan["pilot"]["steering"]["kept"]["old"]["change"]
    scored = [f"inference.data.path={opinions(tmp_path, 'scored', 20)['path']}", "inference.data.label=label"]
    scored += [mixture(taught=sources["taught"]), "train.select_by=predictions/accuracy"]
    assert train(*aimed, *scored, name="scored").plan()["sources"]["taught"]["weight"] == 1


def test_a_kept_source_is_not_forgotten_and_gets_no_more_than_that_takes(train, tmp_path):
    shape = {"prompt": "{prompt}", "response": "{label}", "holdout": 40}
    old, new = (
        opinions(tmp_path, "old", 900, **shape),
        opinions(tmp_path, "new", 900, lambda x, _: not x, **shape),
    )
    new["prompt"] = "license {prompt}"
    common = [
        "train.steps=80",
        "train.batch_size=8",
        "train.packing=false",
        "train.lr=3e-3",
        "train.eval_every=0",
    ]
    begun = [f"model.name={train(mixture(old=old), *common, name='first').model}", mixture(old=old, new=new)]
    begun += [*common, "sampler.kind=adaptive", "train.eval_sources=[new]"]
    free, kept = train(*begun, name="free"), train(*begun, "sampler.keep=[old]", name="kept")
    first, lost, held = (
        run.metrics()[at]["eval/loss/old"] for run, at in ((free, 0), (free, -1), (kept, -1))
    )
    assert held < first < lost
    shares = [stage["shares"]["old"] for stage in kept.plan()["stages"]]
    assert shares[0] == pytest.approx(0.2, abs=0.01) and shares[-1] < 0.1
    assert "old: by step 72 its loss had changed by" in account.findings(kept.plan())[-1]


@pytest.mark.parametrize("steered", ["rewards", "keep"])
def test_a_steered_run_continues_and_is_replayed_exactly(mixtune, settings, tmp_path, steered):
    common = ["task=train", "tracking=none", "train.precision=fp32", "train.lr=2e-3", "train.seq_len=64"]
    common += ["train.steps=60", "train.eval_every=0", "train.checkpoint_every=7"]
    if steered == "rewards":
        sources = {
            "varied": prompts(tmp_path, "varied", reward=reward("by_ids")),
            "stuck": prompts(tmp_path, "stuck", reward={"pattern": "never-written"}),
            "chats": opinions(tmp_path, "chats", 200, prompt="{prompt}", response="{label}", teacher="base"),
        }
        command = [*reward_runs.command(tmp_path, **sources), *common, "objective.refills=1"]
        aimed = ["sampler=adaptive"]
    else:
        shutil.copytree(settings[1], tmp_path / "conf")
        command = ["--config-dir", "conf", *settings[2:], *common, "train.packing=false"]
        aimed = ["sampler=adaptive", "train.eval_sources=[qa]", "sampler.keep=[prose]"]
    output = mixtune(*command, *aimed, "hydra.run.dir=whole")
    plan = read(tmp_path / "whole", "plan.json")
    assert len({json.dumps(stage["shares"]) for stage in plan["stages"]}) > 2
    if steered == "rewards":
        assert plan["sources"]["varied"]["weight"] > 3 * plan["sources"]["stuck"]["weight"] > 0
        assert plan["sources"]["chats"]["weight"] == pytest.approx(1 / 3, abs=1e-3)
        assert plan["pilot"]["cost"] == 0 and "stuck: 0% of its last groups had unequal rewards" in output

    with mixtune.start(
        *command, *aimed, "hydra.run.dir=run", "backend=ddp", "backend.processes=2"
    ) as process:
        wait_for_step(process, tmp_path / "run", 20)
        ranks = ranks_of(process)
        process.kill()
        assert_gone(ranks)
    assert "continuing after step" in mixtune(*command, *aimed, "hydra.run.dir=run")
    assert_same_curve(tmp_path / "run", tmp_path / "whole", 1e-3)
    shutil.copytree(tmp_path / "whole/sampler", tmp_path / "conf/sampler")
    mixtune(*command, *aimed[1:2], "sampler=replay", "hydra.run.dir=replayed")
    assert_same_curve(tmp_path / "replayed", tmp_path / "whole", 1e-6)


@pytest.mark.parametrize(
    ("own", "said"),
    [
        (["sampler.keep=[nothing]"], "there is no such source"),
        (["sampler.keep=[qa]", "mixture.sources.qa.weight=0"], "its weight is 0"),
        (["sampler.keep=[qa,prose,c++]"], "leaves none to get better at"),
        (["sampler.keep=[qa]", "objective=kto"], "must know them all"),
        (
            ["sampler.keep=[qa]", "mixture.sources.prose.max_epochs=2"],
            "Unset mixture.sources.prose.max_epochs",
        ),
        (["train.select_by=predictions/accuracy"], "Set inference.data.path"),
    ],
)
def test_an_aim_that_cannot_be_met_is_refused(settings, own, said):
    with pytest.raises(UserError, match=said):
        compose([*settings[2:], "sampler=adaptive", *own], settings[1])


@pytest.mark.parametrize(
    ("target", "said"), [("qa", "too short to repeat it"), ("c++", "too small for a trial")]
)
def test_a_run_too_short_for_trials_says_so(train, capsys, target, said):
    folder = train("sampler.kind=adaptive", f"train.eval_sources=[{target}]", "train.steps=1")
    assert folder.plan()["pilot"]["cost"] <= 0.3
    assert said in capsys.readouterr().out


def test_what_it_cannot_steer_is_refused_before_training(train, mixtune, settings):
    with pytest.raises(UserError, match=r"all of 'qa' is evaluated\. Set mixture\.sources\.qa\.holdout"):
        train("sampler.kind=adaptive", "mixture.sources.qa.weight=0", "mixture.sources.qa.holdout=0")
    until = ["train.steps=null", "train.until=first_exhausted"]
    assert "cannot take train.until" in mixtune(*settings, "sampler=adaptive", *until, ok=False)
