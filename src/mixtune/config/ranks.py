"""What every backend and every launcher declares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from mixtune.config import gpus
from mixtune.config.keys import Affects, key
from mixtune.config.parts import Part


@dataclass
class BackendConfig(Part):
    """`mixtune/training/backends/` has a folder for each."""

    package = "mixtune.training.backends"

    needs_process_group: ClassVar[bool] = True  # Even for one rank.
    is_sharded: ClassVar[bool] = False  # Whether a rank holds only a part of the state.
    takes_quantized: ClassVar[bool] = True
    imports_deepspeed: ClassVar[bool] = False

    processes: int | None = key(None, "Ranks over all nodes; else one per GPU.", minimum=1)
    device: str | None = key(
        None,
        "The GPU that `task=plan` plans for: h100, a100-40, t4, ... or a size in GB.",
        affects=Affects.SPEED,
    )

    def check(self, where: str) -> None:
        if self.device is not None:
            gpus.find(self.device, f"{where}.device")

    @property
    def ranks(self) -> int | None:
        """None leaves it to the launcher, which takes one per GPU."""
        return self.processes

    @property
    def description(self) -> str:
        return self.kind

    @property
    def why_not_packed_hybrids(self) -> str | None:
        """Why it cannot pack a model with recurrent layers, if it cannot."""
        return None

    def memory_savings(self, processes: int) -> dict[str, Any]:
        """Overrides that would save memory and leave the result alone, the cheapest first."""
        return {}

    def offloading(self) -> dict[str, Any]:
        """The overrides that would move the optimizer's state to the host; none if it is there."""
        return {"backend": "fsdp", "backend.offload": True}


@dataclass
class Launcher(Part):
    """`mixtune/launch/launchers/` has a folder for each."""

    package = "mixtune.launch.launchers"

    forks_here: ClassVar[bool] = False  # Whether its ranks are children of this machine's fork server.

    @property
    def cluster(self) -> str | None:
        """The address of the Ray cluster that it uses."""
        return None

    def run_ranks(self, target: str, job: Any, processes: int | None, scratch: Path) -> Any:
        """Call `target` ("module:function") with `job` on every rank, and return rank 0's result.

        It may keep files under the folder `scratch`, which every rank can see."""
        raise NotImplementedError
