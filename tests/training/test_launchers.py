"""Ranks that Ray, torchrun or Slurm start train as the local launcher's do."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from training_runs import LONG, assert_gone, assert_same_curve, is_running, wait_for_step

pytestmark = pytest.mark.slow

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def finish(processes):
    try:
        return [(process.communicate(timeout=400)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_trained_on_two(run, reference):
    assert_same_curve(run, reference)
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["status"], summary["world_size"]) == ("finished", 2)
    assert summary["parameters_per_rank"] == summary["parameters"] / 2


def test_ray_recovers_from_a_killed_worker_and_stops_on_a_signal(
    mixtune, settings, reference, tmp_path, tiny_model
):
    run = tmp_path / "run"
    command = [*settings, *LONG, "backend=fsdp", "backend.processes=2", "train.checkpoint_every=4"]
    # Ray's workers start in a folder of their own, so these must be resolved beforehand.
    shutil.copytree(tiny_model, tmp_path / "base")
    command += ["hydra.run.dir=run", "model.name=base", "cache_dir=tokens"]
    with mixtune.start(*command, "launcher=ray") as process:
        try:
            wait_for_step(process, run, 10)
            family = [
                each for each in psutil.Process(process.pid).children(recursive=True) if is_running(each)
            ]
            workers = [each for each in family if "RayTrainWorker" in " ".join(each.cmdline())]
            assert len(workers) == 2
            workers[1].kill()
            wait_for_step(process, run, 24)
            process.send_signal(signal.SIGTERM)
        finally:
            ((output, status),) = finish([process])
    assert status == 130 and "continuing after step" in output, output
    assert_gone(family)
    mixtune(*command, "launcher=ray")
    assert_trained_on_two(run, reference(*LONG))


def slurm(mixtune, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_JOB_ID": "7"}
    job |= {"MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    tasks = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    return finish([mixtune.start(*arguments, env=os.environ | job | task) for task in tasks])


def test_slurm_tasks_train_together_and_rank_0_scores(mixtune, settings, reference, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    scoring = ["task=run", "inference.data.path=prompts.txt", "inference.max_new_tokens=2"]
    for output, status in slurm(mixtune, *settings, *scoring, "backend=fsdp", "hydra.run.dir=run"):
        assert status == 0, output
    assert_trained_on_two(tmp_path / "run", reference())
    assert len((tmp_path / "run/predictions.jsonl").read_text().splitlines()) == 2


def test_a_mistake_on_rank_0_ends_every_outside_rank(mixtune, settings):
    for output, status in slurm(
        mixtune, *settings, "mixture.sources.qa.path=absent.jsonl", "hydra.run.dir=run"
    ):
        assert status == 2 and "absent.jsonl" in output
    for output, status in slurm(mixtune, *settings):
        assert status == 2 and "hydra.run.dir" in output


@pytest.fixture
def two_nodes():
    """Two network namespaces joined by a veth pair."""
    names = [f"mt{os.getpid()}{side}" for side in "ab"]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    if not (shutil.which("ip") and ip(f"netns add {names[0]}")):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        assert ip(f"netns add {names[1]}")
        assert ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for host, name in enumerate(names, 1):
            assert ip(f"-n {name} addr add 10.77.0.{host}/24 dev wire")
            assert ip(f"-n {name} link set wire up") and ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def test_torchrun_on_two_nodes(mixtune, settings, reference, tmp_path, two_nodes):
    _, *module = mixtune.argv(*settings, "backend=deepspeed", "backend.stage=3", "hydra.run.dir=run")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.77.0.1"]
    nodes = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *torchrun, f"--node-rank={index}", *module],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"},
            **PIPES,
        )
        for index, name in enumerate(two_nodes)
    ]
    for output, status in finish(nodes):
        assert status == 0, output
    assert_trained_on_two(tmp_path / "run", reference())
