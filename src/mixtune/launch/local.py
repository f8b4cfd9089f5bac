"""Run a function in new processes on this machine."""

import json
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from mixtune import console
from mixtune.errors import Interrupted, UserError
from mixtune.launch import devices, forkserver, jobs, worker
from mixtune.launch.forkserver import Child, library_defaults

RENDEZVOUS = "MIXTUNE_RENDEZVOUS"
# Long enough for rank 0 to download a large model while the others wait.
COLLECTIVE_SECONDS = 7200
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# What an outside launcher set for this process does not describe its children.
_INHERITED = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "PMI_", "OMPI_COMM_")


def preload(modules: Sequence[str]) -> None:
    """Begin to import `modules`, once for all later ranks. None of them may touch a GPU as it loads."""
    _server().preload(modules)


def run_ranks(target: str, job: Any, processes: int = 1, use_gpus: bool = True, gpus_each: int = 1) -> Any:
    """Call `target` ("module:function") with `job` in each process, and return rank 0's result.

    The first failure is raised here, and no process outlives this call or this process.
    """
    gpus = devices.visible_gpus() if use_gpus else []
    if 0 < len(gpus) < processes:
        raise UserError(f"{processes} processes need a GPU each, and {len(gpus)} are visible here.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mixtune-")))
        jobs.store(folder, target, job)
        environment = _environment(folder, processes)
        if gpus:
            claimed = stack.enter_context(devices.claim_gpus(gpus, processes * gpus_each))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(claimed)
        lifeline, held = os.pipe()
        stack.callback(os.close, lifeline)
        stack.callback(os.close, held)
        nothing = stack.enter_context(open(os.devnull, "rb")).fileno()
        server, children = _server(), []
        for rank in range(processes):
            # Each has a session of its own. Ctrl-C reaches the parent alone, which stops all in the same way.
            child = server.start(
                f"{worker.__name__}:main",
                [str(folder), _threads(processes)],
                {**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                [nothing, 1, 2, lifeline],
            )
            stack.callback(child.wait)
            stack.callback(child.kill)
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


def _server() -> forkserver.Server:
    return forkserver.server(forkserver.MODELS, library_defaults() | dict(os.environ))


def _threads(processes: int) -> int | None:
    """A rank's threads. None leaves them to the user's variables or to torch, which takes one per core."""
    if "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return None
    share = max(1, devices.cpu_count() // processes)
    return share if share < (psutil.cpu_count(logical=False) or math.inf) else None


def _environment(folder: Path, processes: int) -> dict[str, str]:
    defaults = library_defaults()
    if processes > 1:
        defaults["GLOO_SOCKET_IFNAME"] = LOOPBACK
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
    # A file rendezvous needs no port, so jobs that run side by side cannot collide.
    sizes = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return {**defaults, **inherited, **sizes, RENDEZVOUS: str(folder / "rendezvous")}


def _outcome(child: Child, file: Path, rank: int) -> jobs.Outcome:
    status = child.returncode or 0
    if status == 0 and file.exists():
        return json.loads(file.read_bytes())
    how = f"exited with status {status}"
    if status < 0:
        how = f"was killed by {signal.Signals(-status).name}"
    hint = " That often means that memory ran out." if status == -signal.SIGKILL else ""
    return {"kind": "failed", "message": f"rank {rank} {how}.{hint}", "time": 0}


def _wait(children: Sequence[Child], folder: Path) -> Any:
    ended: dict[int, jobs.Outcome] = {}
    deadline = float("inf")
    while len(ended) < len(children) and time.monotonic() < deadline:
        wait([child.news for rank, child in enumerate(children) if rank not in ended], 0.1)
        for rank, child in enumerate(children):
            if rank not in ended and child.poll() is not None:
                ended[rank] = _outcome(child, folder / f"{rank}.json", rank)
                if ended[rank]["kind"] not in ("done", "interrupted"):
                    # One failure breaks the other ranks' collectives. Wait a moment to find the first.
                    deadline = min(deadline, time.monotonic() + 1)
    jobs.raise_first_failure(ended)
    return ended[0]["value"]
