"""A forked process is as separate as a new one, and no GPU driver is started before the fork."""

import ctypes
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from mixtune.errors import JobFailed
from mixtune.launch import devices, local

IMPORTED_BY = os.getpid()
SEEN_AT_IMPORT = os.environ.get("HF_HOME")
left_behind = []


def describe(payload):
    left_behind.append(payload)
    os.environ["LEFT_BEHIND"] = os.environ.get("LEFT_BEHIND", "") + payload
    print(f"out {payload}")
    print(f"err {payload}", file=sys.stderr)
    return {
        "state": [left_behind, os.environ["LEFT_BEHIND"]],
        "given": [os.getcwd(), os.environ.get("GIVEN"), os.environ.get("CUDA_VISIBLE_DEVICES")],
        "imported_by": IMPORTED_BY,
        "seen_at_import": SEEN_AT_IMPORT,
        "pid": os.getpid(),
        "session": os.getsid(0),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def draw(payload):
    import numpy
    import torch

    return [torch.get_num_threads(), random.random(), numpy.random.rand(), torch.rand(()).item()]


def has_loaded(name):
    return name in sys.modules


def kill_server_and_wait(payload):
    Path(payload).write_text(str(os.getpid()))
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def run(function, payload="", processes=1):
    return local.run_ranks(f"test_forkserver:{function.__name__}", payload, processes)


def has_ended(pid):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


@pytest.fixture(autouse=True)
def own_server(monkeypatch, tmp_path):
    """Each test has another PYTHONPATH, and so a new server."""
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}{os.pathsep}{tmp_path}", prepend=os.pathsep)


def test_jobs_share_one_import_and_nothing_else(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("GIVEN", "first")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    local.preload(["test_forkserver"])
    first = run(describe, "a")
    assert first["given"] == [os.getcwd(), "first", None]
    assert capfd.readouterr() == ("out a\n", "err a\n")

    monkeypatch.delenv("GIVEN")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "visible_gpus", lambda: ["5"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    second = run(describe, "b")
    assert second["given"] == [str(tmp_path), None, "5"] and second["state"] == [["b"], "b"]
    assert first["imported_by"] == second["imported_by"] not in (os.getpid(), first["pid"], second["pid"])
    assert second["session"] == second["pid"] and second["descriptors"] == first["descriptors"]


def test_a_variable_that_is_read_at_import_gets_a_new_server(monkeypatch):
    for home in ("/one", "/two"):
        monkeypatch.setenv("HF_HOME", home)
        local.preload(["test_forkserver"])
        assert run(describe)["seen_at_import"] == home


def test_each_job_has_its_own_threads_and_random_numbers(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr(devices, "cpu_count", lambda: 6)
    local.preload(["numpy.random", "torch"])
    first, second = run(draw), run(draw, processes=2)
    assert (first[0], second[0]) == (6, 3) and not set(first) & set(second)


def test_a_killed_server_fails_its_job_and_is_replaced(tmp_path):
    with pytest.raises(JobFailed, match="rank 0 was killed by SIGKILL"):
        run(kill_server_and_wait, str(tmp_path / "pid"))
    assert has_ended(int((tmp_path / "pid").read_text()))
    assert run(describe, "a")["state"] == [["a"], "a"]


def test_a_rank_that_was_given_up_during_the_imports_never_runs(tmp_path, capfd):
    os.mkfifo(gate := tmp_path / "gate")
    (tmp_path / "slow.py").write_text(f"open({str(gate)!r}).read()")
    local.preload(["slow"])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with gate.open("w"), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        run(describe, "given up")
    signal.signal(signal.SIGINT, before)
    run(describe, "next")
    assert capfd.readouterr() == ("out next\n", "err next\n")


def test_a_failed_import_is_named_and_leaves_nothing_half_loaded(tmp_path, capfd):
    (tmp_path / "broken.py").write_text("import wave; raise OSError('no such library')")
    local.preload(["broken"])
    assert not run(has_loaded, "wave")
    assert "loading broken failed (OSError('no such library'))" in capfd.readouterr().err


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("starts", [False, True])
def test_nothing_is_forked_from_a_process_that_started_cuda(tmp_path, capfd, starts):
    # As the driver's API documents: every call but cuInit gives CUDA_ERROR_NOT_INITIALIZED until then.
    source = (
        "int up; int cuInit(int flags) {up = 1; return 0;} int cuDeviceGetCount(int *n) {return 3 * !up;}"
    )
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "driver.so", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    library = f"import ctypes; ctypes.CDLL({str(tmp_path / 'driver.so')!r})" + ".cuInit(0)" * starts
    (tmp_path / "library.py").write_text(library)
    local.preload(["library"])
    assert run(has_loaded, "library") != starts
    assert ("loading library starts the GPU driver" in capfd.readouterr().err) == starts


def test_the_server_ends_with_its_command_and_imports_nothing_from_its_folder(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/pytest.py").write_text("raise SystemExit('a file of the user was imported')")
    (tmp_path / "command.py").write_text(
        "import os; from mixtune.launch import forkserver, local\n"
        "forkserver.fork_servers()\n"
        "local.preload(['test_forkserver'])\n"
        "print(local.run_ranks('test_forkserver:describe', '')['imported_by'], flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    done = subprocess.run(
        [sys.executable, "-m", "command"], cwd=tmp_path / "work", capture_output=True, timeout=60
    )
    assert done.returncode == -9 and has_ended(int(done.stdout.split()[-1])), done.stderr


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "30000000000")],
)
def test_openmp_spins_briefly_unless_the_user_chose(monkeypatch, capfd, given, spins):
    import torch  # noqa: F401

    (openmp,) = {each.path for each in psutil.Process().memory_maps() if "torch/lib/libgomp" in each.path}
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (given | {"OMP_DISPLAY_ENV": "verbose"}).items():
        monkeypatch.setenv(name, value)
    run(load, openmp)
    assert f"GOMP_SPINCOUNT = '{spins}'" in capfd.readouterr().err


def load(library):
    ctypes.CDLL(library)
