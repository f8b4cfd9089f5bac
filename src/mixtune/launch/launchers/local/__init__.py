"""Ranks on this machine, or those of an outside torchrun or Slurm."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixtune.config.ranks import Launcher


@dataclass
class LocalLauncher(Launcher):
    is_default = True
    forks_here = True

    def run_ranks(self, target: str, job: Any, processes: int | None, scratch: Path) -> Any:
        from mixtune.launch import devices, local, outside

        if outside.rank() is not None:
            return outside.run_ranks(target, job, processes)
        return local.run_ranks(target, job, processes or max(1, devices.gpu_count()))
