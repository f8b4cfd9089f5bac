import errno
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest

from mixtune.errors import JobFailed, UserError
from mixtune.launch import devices, local, outside, stop


def act(payload):
    """What the ranks run: rank 1 does as it is told, and rank 0 would wait for it for ever."""
    rank = int(os.environ["RANK"])
    if payload == "report":
        return [rank, os.environ["WORLD_SIZE"], os.getpid()]
    if payload == "threads":
        return os.environ.get("OMP_NUM_THREADS")
    if rank == 0:
        time.sleep(600)
    if payload == "exit":
        os._exit(3)
    if payload == "deny":
        raise PermissionError(errno.EACCES, "the cause")
    raise {"refuse": UserError, "crash": KeyError}[payload]("the cause")


def end_forks(deferring):
    """What a pool does to its workers: to one that is at work, and to some that have only just started."""
    statuses = set()
    with stop.deferred(deferring):
        for patience in [0.2] + [0] * 20:
            (process := multiprocessing.get_context("fork").Process(target=time.sleep, args=(2,))).start()
            process.join(patience)
            process.terminate()
            process.join()
            statuses.add(process.exitcode)
    with stop.deferred():
        signal.raise_signal(signal.SIGTERM)
    return [sorted(statuses), stop.requested.is_set()]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)


def test_returns_rank_0s_result_from_a_fresh_process():
    rank, size, pid = local.run_ranks("test_local:act", "report", 3, use_gpus=False)
    assert (rank, size) == (0, "3") and pid != os.getpid()


@pytest.mark.parametrize(
    ("payload", "kind", "message"),
    [
        ("refuse", UserError, "^the cause$"),
        ("crash", JobFailed, "(?s)rank 1 crashed.*KeyError: 'the cause'"),
        ("deny", JobFailed, r"^\[Errno 13\] the cause$"),
        ("exit", JobFailed, "rank 1 exited with status 3"),
    ],
)
def test_one_ranks_failure_ends_all(payload, kind, message):
    with pytest.raises(kind, match=message):
        local.run_ranks("test_local:act", payload, 2, use_gpus=False)


@pytest.mark.parametrize("deferring", [False, True])
def test_sigterm_ends_a_ranks_forks_and_only_asks_the_rank_to_stop(deferring):
    assert local.run_ranks("test_local:end_forks", deferring, use_gpus=False) == [[-signal.SIGTERM], True]


def test_jobs_side_by_side_never_share_a_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.modules["tempfile"], "tempdir", str(tmp_path))
    gpus, later = ["4", "5", "6"], []

    def wait_for_two():
        with devices.claim_gpus(gpus, 2) as claimed:
            later.extend(claimed)

    with devices.claim_gpus(gpus, 1) as first, devices.claim_gpus(gpus, 1) as second:
        assert (first, second) == (["4"], ["5"])
        waiter = threading.Thread(target=wait_for_two)
        waiter.start()
        while "waiting for 2" not in capsys.readouterr().err:
            assert waiter.is_alive()
            time.sleep(0.05)
    waiter.join(30)
    assert len(set(later)) == 2


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],cpu1", "gpu07"), ("r[1,3]n[02-04]", "r1n02")],
)
def test_first_slurm_host(nodes, first):
    assert outside.first_host(nodes) == first


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpus_follow_affinity_and_cgroup_quotas(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    for name, content in (files | {"membership": "0::/pod/job"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert devices.cpu_count(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize(
    ("cpus", "processes", "threads"), [(128, 1, None), (4, 1, "4"), (4, 3, "1"), (128, 4, "32")]
)
def test_ranks_take_no_more_threads_than_their_share_of_the_quota(monkeypatch, cpus, processes, threads):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr(devices, "cpu_count", lambda: cpus)
    assert local.run_ranks("test_local:act", "threads", processes, use_gpus=False) == threads
