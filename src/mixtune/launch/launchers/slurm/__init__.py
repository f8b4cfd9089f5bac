"""The whole command as a Slurm job.

`submit` sends the `script` and follows it. In the job, `batch` runs the command again and requeues it. Its
parent process stays on the first node, and starts the `ranks` of each training on all.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixtune.config.ranks import Launcher, job_key
from mixtune.errors import UserError

INSIDE = "MIXTUNE_IN_SLURM_JOB"
_OURS = (
    "job-name",
    "comment",
    "output",
    "error",
    "open-mode",
    "signal",
    "no-requeue",
    "array",
    "wrap",
    "chdir",
)


@dataclass
class SlurmLauncher(Launcher):
    nodes: int = job_key(1, "Machines.", minimum=1)
    gpus: int | None = job_key(None, "GPUs of each; else it asks for none.", minimum=1)
    cpus: int | None = job_key(
        None, "CPUs of each; else 8 for each GPU, or the partition's default.", minimum=1
    )
    time: str | None = job_key(None, "The limit of one turn, as sbatch reads it, such as 4:00:00.")
    partition: str | None = job_key(None, "The partition; else the default one.")
    account: str | None = job_key(None, "The account that pays.")
    sbatch: dict[str, str] = job_key({}, "Further options of sbatch, such as `{mem: 200G, exclusive: true}`.")
    save_seconds: int = job_key(180, "How long before the limit it saves.", minimum=1, maximum=65535)
    max_requeues: int = job_key(50, "The most turns after the first.", minimum=0)
    dry_run: bool = job_key(False, "Print the script or the request, and send nothing.")

    def check(self, where: str) -> None:
        for name, value in {
            "time": self.time,
            "partition": self.partition,
            "account": self.account,
            **self.sbatch,
        }.items():
            if not re.fullmatch("[a-z][a-z-]+", name) or name in _OURS:
                raise UserError(
                    f"{where}.sbatch cannot have '{name}'. Give a long option that mixtune does not set."
                )
            if not (value or "").isprintable():
                raise UserError(f"{where}: the value of '{name}' must be one line.")

    @property
    def takes_commands(self) -> bool:
        return INSIDE not in os.environ

    @property
    def planned_ranks(self) -> int | None:
        return self.nodes * (self.gpus or 1)

    def submit(self, command: list[str], folder: Path, is_named: bool) -> Path:
        return self.implementation("submit").submit(self, command, folder, is_named)

    def run_ranks(self, target: str, job: Any, processes: int | None, scratch: Path) -> Any:
        from mixtune.launch import devices, local

        nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        processes = processes or nodes * max(1, devices.gpu_count())
        if min(nodes, processes) == 1:
            return local.run_ranks(target, job, processes)
        return self.implementation("ranks").run_ranks(target, job, processes, nodes, scratch)
