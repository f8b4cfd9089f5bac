"""Ranks on Ray Train."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixtune.config.keys import key
from mixtune.config.ranks import Launcher
from mixtune.errors import UserError
from mixtune.imports import require_extra


@dataclass
class RayLauncher(Launcher):
    address: str | None = key(None, "A Ray cluster; else RAY_ADDRESS, else a new local one.")
    use_gpu: bool | None = key(None, "Give each worker a GPU; else if the cluster has any now.")
    max_restarts: int = key(3, "Restarts after a worker dies.", minimum=0)

    @property
    def cluster(self) -> str | None:
        return self.address

    def check_environment(self) -> None:
        from mixtune.launch import outside

        require_extra("ray", "launcher=ray")
        if outside.rank() is not None:
            raise UserError("launcher=ray starts its own ranks. Run mixtune once, without torchrun or srun.")

    def run_ranks(self, target: str, job: Any, processes: int | None, scratch: Path) -> Any:
        try:
            return self.implementation("train").run_ranks(target, job, processes, self, str(scratch / ".ray"))
        finally:
            shutil.rmtree(scratch / ".ray", ignore_errors=True)
