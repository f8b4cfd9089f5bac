"""The same replies and the same curve on any ranks, and across a kill."""

import shutil
import signal

import psutil
import pytest
from objective_runs import records
from reward_runs import command, prompts, reward
from support import read_jsonl, write_jsonl
from training_runs import SETTINGS, assert_gone, assert_same_curve, wait_for_step

pytestmark = pytest.mark.slow


def mixed(folder):
    chats = {"path": str(write_jsonl(folder / "chats.jsonl", records("seq2seq", 30))), "holdout": 4}
    half = prompts(folder, "half", reward=reward("only_even"), holdout=4, weight=2)
    start = command(folder, half=half, all=prompts(folder, reward=reward("by_ids"), holdout=4), chats=chats)
    return [
        *start,
        *SETTINGS,
        "train.lr=5e-4",
        "train.batch_size=3",
        "objective.kl=0.1",
        "objective.refills=1",
    ]


def assert_same_run(folder, reference):
    ours, theirs = (read_jsonl(each / "replies.jsonl") for each in (folder, reference))
    assert ours == theirs and ours
    assert_same_curve(folder, reference)


@pytest.mark.parametrize("own", [["objective.updates=2"], ["adapter=lora", "train.lr=5e-3"]])
def test_a_killed_run_continues_exactly_on_other_backends(mixtune, tmp_path, own):
    run = [*mixed(tmp_path), "train.steps=24", "train.checkpoint_every=2", *own]
    mixtune(*run, "backend=single", "hydra.run.dir=one")
    run += ["backend.processes=2", "hydra.run.dir=two"]
    for backend, step, how in (("ddp", 5, signal.SIGKILL), ("fsdp", 11, signal.SIGTERM)):
        with mixtune.start(*run, f"backend={backend}") as process:
            wait_for_step(process, tmp_path / "two", step)
            family = psutil.Process(process.pid).children(recursive=True)
            assert sum("rewards.process" in " ".join(each.cmdline()) for each in family) == 2
            process.send_signal(how)
            process.communicate(timeout=120)
        assert_gone(family)
    stage = 2 if "adapter=lora" in own else 3
    assert "continuing after step" in mixtune(*run, "backend=deepspeed", f"backend.stage={stage}")
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_a_reward_that_fails_on_one_rank_stops_all_with_a_checkpoint(mixtune, tmp_path):
    (switch := tmp_path / "switch").write_text("nan")
    run = [*command(tmp_path, asks=prompts(tmp_path, reward=reward("faulty", switch=str(switch)))), *SETTINGS]
    said = mixtune(
        *run, "train.batch_size=1", "backend=fsdp", "backend.processes=2", "hydra.run.dir=run", ok=False
    )
    assert "gave nan" in said and "stopped after step 2, which is saved" in said and "Traceback" not in said


def test_ray_and_a_sweep(mixtune, tmp_path):
    (tmp_path / "here.py").write_text(
        "def odd(completion_ids, **_): return [x[0] % 2 for x in completion_ids]"
    )
    run = [*command(tmp_path, asks=prompts(tmp_path, reward={"_target_": "here.odd"}, holdout=4)), *SETTINGS]
    run += ["train.steps=4"]
    said = mixtune("-m", *run, "objective.temperature=1,0.5", "hydra.sweep.dir=sweep")
    assert (
        "temperature=0.5" in said and "asks: held-out reward" in (tmp_path / "sweep/report.html").read_text()
    )
    mixtune(*run, "launcher=ray", "backend=ddp", "backend.processes=2", "hydra.run.dir=ray")
    (first,) = (
        x.parent for x in tmp_path.glob("sweep/*/config.yaml") if "temperature: 0.5" not in x.read_text()
    )
    assert_same_run(tmp_path / "ray", first)


def test_teachers_continue_exactly_on_other_backends(mixtune, tiny_models, tmp_path):
    def chats(name, **keys):
        return {
            "path": str(write_jsonl(tmp_path / f"{name}.jsonl", records("seq2seq", 30, len(name)))),
            "holdout": 4,
        } | keys

    teacher = str(tiny_models("gpt2"))
    sources = {
        "taught": chats("taught", teacher=teacher),
        "kept": chats("kept", teacher="base"),
        "own": chats("own"),
    }
    sources |= {
        name: prompts(tmp_path, name, teacher=x, holdout=4) for name, x in {"a": teacher, "b": "base"}.items()
    }
    run = [
        *command(tmp_path, **sources)[:3],
        *SETTINGS,
        "objective.max_new_tokens=5",
        "train.lr=5e-4",
        "train.steps=24",
    ]
    mixtune(*run, "backend=single", "hydra.run.dir=one", "cache_dir=elsewhere")
    run += ["backend.processes=2", "hydra.run.dir=two"]
    for backend, step in (("fsdp", 4), ("ddp", 11)):
        with mixtune.start(*run, f"backend={backend}") as process:
            wait_for_step(process, tmp_path / "two", step)
            process.terminate()
            process.communicate(timeout=120)
    shutil.rmtree(
        tmp_path / "cache/teachers"
    )  # So that they are computed again, and `base` is not the trained model.
    assert "continuing after step" in mixtune(*run, "backend=deepspeed", "backend.stage=3")
    assert_same_curve(tmp_path / "two", tmp_path / "one")
