"""Ranks on all nodes of the job, as one step of srun. Each runs this module."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from mixtune import console, files
from mixtune.errors import JobFailed, UserError
from mixtune.launch import devices, jobs, outside, stop
from mixtune.launch.forkserver import library_defaults


def run_ranks(target: str, job: Any, processes: int, nodes: int, scratch: Path) -> Any:
    if processes % nodes:
        raise UserError(f"backend.processes={processes} cannot be spread evenly over {nodes} nodes.")
    each, cpus = processes // nodes, int(os.environ.get("SLURM_CPUS_ON_NODE") or devices.cpu_count())
    with socket.socket() as probe:  # Rank 0 runs on this node.
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    environment = library_defaults() | {"OMP_NUM_THREADS": str(max(1, cpus // each))} | dict(os.environ)
    environment |= {"MASTER_PORT": str(port), "LOCAL_WORLD_SIZE": str(each)}
    for name in ("RANK", "MASTER_ADDR", "SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"):
        environment.pop(name, None)
    # The ranks of a node share all that the job has there.
    step = [
        f"--nodes={nodes}",
        f"--ntasks={processes}",
        f"--ntasks-per-node={each}",
        "--overcommit",
        "--overlap",
    ]
    step += ["--whole", "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL", "--input=none"]
    # Only its owner can read this folder, as the job has the config unmasked.
    with tempfile.TemporaryDirectory(".partial", ".ranks.", scratch, ignore_cleanup_errors=True) as folder:
        jobs.store(Path(folder), target, job)
        with subprocess.Popen(
            ["srun", *step, sys.executable, "-P", "-m", __name__, folder], env=environment
        ) as srun:
            try:
                srun.wait()
            except KeyboardInterrupt:
                console.notice("stopping after the work in hand is saved.")
                srun.send_signal(signal.SIGUSR1)  # It passes this on. On SIGTERM it would kill the ranks.
                srun.wait()
                raise
        outcomes = {
            int(file.stem): json.loads(file.read_bytes()) for file in Path(folder).glob("[0-9]*.json")
        }
    jobs.raise_first_failure(outcomes)
    if srun.returncode or 0 not in outcomes:
        raise JobFailed(
            f"a rank was killed, and srun ended with status {srun.returncode}. Memory may have run out."
        )
    return outcomes[0]["value"]


def main(folder: str) -> int:
    stop.install(signal.SIGUSR1)
    os.environ["MASTER_ADDR"] = os.environ["SLURM_LAUNCH_NODE_IPADDR"]  # A node's name need not resolve.
    rank = outside.rank()  # Before the job, as it also sets RANK from Slurm's variables.
    outcome = jobs.capture_stored(Path(folder))
    with stop.deferred():
        files.write_text(Path(folder, f"{rank}.json"), json.dumps(outcome))
    return outcome["kind"] not in ("done", "interrupted")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
