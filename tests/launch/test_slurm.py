"""`launcher=slurm`, against a real Slurm."""

import json
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
import slurm_cluster
from slurm_cluster import call
from training_runs import SETTINGS, assert_same_curve, write_mixture
from written_runs import mlflow_runs, wait_until

from mixtune.config.compose import compose
from mixtune.errors import UserError

pytestmark = pytest.mark.slow

ODD = 'it\'s 100% #1 $(touch made) `touch made` "%j"'


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with slurm_cluster.cluster(tmp_path_factory.mktemp("slurm")) as env:
        yield env | {"PYTHONPATH": f"{Path(slurm_cluster.__file__).parent}:{env.get('PYTHONPATH', '')}"}


def steps(folder):
    file = folder / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def test_a_run_that_meets_its_limit_twice_and_is_preempted_ends_as_an_unbroken_one(
    mixtune, slurm, tmp_path, shared_store
):
    slow, run = tmp_path / "slow", tmp_path / "run"
    command = [
        *write_mixture(tmp_path),
        *SETTINGS,
        "train.steps=150",
        "train.lr=2e-4",
        "train.checkpoint_every=0",
    ]
    command += ["optimizer._target_=slow_optimizer.Waiting", f"optimizer.args.file={slow}"]
    mixtune(*command, "hydra.run.dir=whole", env=slurm)
    command += [
        "launcher=slurm",
        "launcher.nodes=2",
        "launcher.time=60",
        "launcher.save_seconds=600",
        "backend=fsdp",
    ]
    command += ["tracking=mlflow", "tracking.experiment=slurm", "hydra.run.dir=run"]
    slow.touch()

    def log():
        return (run / "slurm.log").read_text() if (run / "slurm.log").exists() else ""

    with mixtune.start(*command, env=slurm) as first:
        wait_until(lambda: steps(run) > 1 or first.poll() is not None)
        first.send_signal(signal.SIGINT)
        job = call(slurm, "squeue", "-h", "-o", "%i")
        assert f"The Slurm job {job} goes on. To cancel it: scancel {job}" in first.communicate()[0]
    assert "with another command" in mixtune(*command, "train.lr=1", env=slurm, ok=False)
    with mixtune.start(*command, env=slurm) as second:
        for turn in (1, 2, 3):
            if (
                turn < 3
            ):  # The limit is brought near, as a turn of fixed length may end before its first step.
                call(slurm, "scontrol", "update", f"job={job}", "TimeLimit=10")
            else:
                call(slurm, "sbatch", "-p", "urgent", "-N", "2", "-o", "/dev/null", "--wrap", "true")
            wait_until(lambda turn=turn: f"Restarts={turn}" in call(slurm, "scontrol", "show", "job", job))
            wait_until(lambda: call(slurm, "squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
            time.sleep(3)  # Slurm refuses a start within the second of the requeue.
            done = steps(run)
            call(slurm, "scontrol", "update", f"job={job}", "TimeLimit=60", "StartTime=now")
            wait_until(lambda done=done: steps(run) > done + 1 or second.poll() is not None)
        slow.unlink()
        output = second.communicate(timeout=300)[0]
    assert second.returncode == 0 and f"Attaching to the Slurm job {job}" in output, output
    assert (
        log().count("requeueing the job"),
        log().count("which is saved"),
        log().count("continuing after"),
    ) == (2, 3, 3), log()
    assert "backend=fsdp on 2 cpu" in output and not list(run.glob(".ranks*"))
    assert_same_curve(run, tmp_path / "whole")
    (logged,) = mlflow_runs(shared_store, "slurm")
    assert logged.info.status == "FINISHED"


def test_a_sweep_of_pipelines_is_one_job_and_text_stays_text(mixtune, slurm, tmp_path):
    command = [*write_mixture(tmp_path), *SETTINGS[1:], "train.steps=2", "launcher=slurm", "pipeline=two"]
    (tmp_path / "conf/pipeline").mkdir()
    (tmp_path / "conf/pipeline/two.yaml").write_text(
        json.dumps({"stages": {"first": {"task": "train"}, "second": {"task": "train"}}})
    )
    command += [f"mixture.sources.qa.system={ODD}", "-m", "second.train.lr=0.1,0.2", f"hydra.sweep.dir={ODD}"]
    output = mixtune(*command, env=slurm)
    assert output.count("Submitted the Slurm job") == 1 and not (tmp_path / "made").exists()
    configs = [file.read_text() for file in (tmp_path / ODD).glob("*/config.yaml")]
    assert len(configs) == 3 and all("$(touch made)" in config for config in configs)
    assert "== " in (tmp_path / ODD / "slurm.log").read_text()


def test_a_failure_in_the_job_or_a_refusal_by_slurm_is_the_commands(mixtune, slurm, tmp_path):
    command = ["launcher=slurm", "tracking=none", "mixture=file", "mixture.sources.data.path=missing.txt"]
    output = mixtune(*command, env=slurm, ok=False)
    assert "missing.txt" in output and "did not finish" in output and "hydra.run.dir=" in output
    usual = slurm | {"SBATCH_PARTITION": "usual"}
    assert "nvalid partition" in mixtune(*command, "launcher.partition=none", env=usual, ok=False)
    assert "cannot be swept" in mixtune(*command, "-m", "launcher.nodes=1,2", env=slurm, ok=False)


def test_a_dry_run_prints_a_script_that_slurm_takes_and_no_secret(mixtune, slurm, tmp_path):
    signed = "https://example.org/a.jsonl?X-Amz-Signature=0123456789abcdef0123456789abcdef"
    command = [
        "launcher=slurm",
        "launcher.dry_run=true",
        "mixture=file",
        f"mixture.sources.data.path={signed}",
    ]
    script = mixtune(
        *command, f"mixture.sources.data.text={ODD}", "launcher.sbatch.exclusive=true", env=slurm
    )
    assert "0123456789abcdef" not in script and "#SBATCH --exclusive\n" in script
    assert f"mixture.sources.data.text={ODD}" in shlex.split(script.splitlines()[-1])
    subprocess.run(["sbatch", "--test-only"], input=script, text=True, env=slurm, check=True)
    assert not call(slurm, "squeue", "-h", "-t", "PENDING,RUNNING") and not list(tmp_path.glob("outputs/*/*"))


@pytest.mark.parametrize("wrong", ["launcher.sbatch.output=log", "launcher.partition=a\n#SBATCH -N 9"])
def test_an_option_that_would_break_the_script_is_refused(wrong):
    with pytest.raises(UserError, match="launcher"):
        compose(["launcher=slurm", wrong])
