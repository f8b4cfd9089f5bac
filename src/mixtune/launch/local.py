"""Run a function in fresh processes on this machine."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from mixtune import console
from mixtune.errors import Interrupted, UserError
from mixtune.launch import devices, outcome

RENDEZVOUS = "MIXTUNE_RENDEZVOUS"
# Long enough for rank 0 to download a large model while the others wait.
COLLECTIVE_SECONDS = 7200
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# What an outside launcher set for this process does not describe its children.
_INHERITED = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "PMI_", "OMPI_COMM_")


def run_ranks(target: str, payload: Any, processes: int = 1, use_gpus: bool = True) -> Any:
    """Call `target` ("module:function") with `payload` in each process, and return rank 0's result.

    The first failure is raised here, and no process outlives this call or this process.
    """
    gpus = devices.visible_gpus() if use_gpus else []
    if 0 < len(gpus) < processes:
        raise UserError(f"{processes} processes need a GPU each, and {len(gpus)} are visible here.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mixtune-")))
        (folder / "job.json").write_text(json.dumps({"target": target, "payload": payload}))
        environment = _environment(folder, processes)
        if gpus:
            claimed = stack.enter_context(devices.claim_gpus(gpus, processes))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(claimed)
        lifeline, held = os.pipe()
        stack.callback(os.close, lifeline)
        stack.callback(os.close, held)
        children = []
        for rank in range(processes):
            child = subprocess.Popen(
                # -P: a file in the user's folder must not shadow a library.
                [sys.executable, "-P", "-m", "mixtune.launch.worker", folder, str(lifeline)],
                env={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.DEVNULL,
                pass_fds=[lifeline],
                # Ctrl-C reaches the parent alone, which then stops all ranks in the same way.
                start_new_session=True,
            )
            stack.callback(_kill, child)
            children.append(child)
        try:
            return _wait(children, folder)
        except KeyboardInterrupt:
            if any(child.poll() is None for child in children):
                console.notice("stopping after the work in hand is saved; interrupt again to stop at once.")
                for child in children:
                    child.terminate()
                with suppress(Interrupted):
                    _wait(children, folder)
            raise


def _environment(folder: Path, processes: int) -> dict[str, str]:
    defaults = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
    # torch alone takes a thread per physical core, which is right unless they are shared or rationed.
    if (threads := max(1, devices.cpu_count() // processes)) < (psutil.cpu_count(logical=False) or math.inf):
        defaults["OMP_NUM_THREADS"] = str(threads)
    if processes > 1:
        defaults["GLOO_SOCKET_IFNAME"] = LOOPBACK
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
    # A file rendezvous needs no port, so jobs that run side by side cannot collide.
    sizes = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return {**defaults, **inherited, **sizes, RENDEZVOUS: str(folder / "rendezvous")}


def _kill(child: subprocess.Popen[bytes]) -> None:
    # The whole group, since a rank may have started helpers of its own.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def _outcome(child: subprocess.Popen[bytes], file: Path, rank: int) -> outcome.Outcome:
    if child.returncode == 0 and file.exists():
        return json.loads(file.read_bytes())
    how = f"exited with status {child.returncode}"
    if child.returncode < 0:
        how = f"was killed by {signal.Signals(-child.returncode).name}"
    hint = " That often means that memory ran out." * (child.returncode == -signal.SIGKILL)
    return {"kind": "failed", "message": f"rank {rank} {how}.{hint}", "time": 0}


def _wait(children: Sequence[subprocess.Popen[bytes]], folder: Path) -> Any:
    ended: dict[int, outcome.Outcome] = {}
    deadline = float("inf")
    while len(ended) < len(children) and time.monotonic() < deadline:
        time.sleep(0.05)
        for rank, child in enumerate(children):
            if rank not in ended and child.poll() is not None:
                ended[rank] = _outcome(child, folder / f"{rank}.json", rank)
                if ended[rank]["kind"] not in ("done", "interrupted"):
                    # One failure breaks the other ranks' collectives. Wait a moment to find the first.
                    deadline = min(deadline, time.monotonic() + 1)
    failures = {rank: result for rank, result in ended.items() if result["kind"] != "done"}
    if failures:
        first = min(failures, key=lambda rank: failures[rank]["time"])
        outcome.raise_failure(failures[first], first)
    return ended[0]["value"]
