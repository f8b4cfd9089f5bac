"""What every backend and every launcher declares, and the GPUs that `backend.device` can name."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from mixtune.config.keys import Affects, key
from mixtune.config.objective import ModelClass
from mixtune.config.parts import Part
from mixtune.errors import UserError


class Gpu(NamedTuple):
    name: str
    gigabytes: float  # What is left for programs, in units of 2**30 bytes: less than the name says.
    has_bf16: bool = True


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("t4", 14.6, has_bf16=False),
        Gpu("v100-16", 15.8, has_bf16=False),
        Gpu("l4", 22.0),
        Gpu("a10g", 22.0),
        Gpu("rtx4090", 23.5),
        Gpu("v100-32", 31.7, has_bf16=False),
        Gpu("a100-40", 39.4),
        Gpu("l40s", 44.4),
        Gpu("a100-80", 79.2),
        Gpu("h100", 79.2),
        Gpu("h200", 139.8),
        Gpu("b200", 178.4),
    )
}
_MOST_GIGABYTES = 4096


def find_gpu(text: str, where: str = "backend.device") -> Gpu:
    """`text` is a name, as in `h100` or `A100_80GB`, or a size, as in `24` or `24GB`."""
    plain = re.sub(r" ?gi?b$", "", text.strip().lower())
    if re.fullmatch(r"\d+(\.\d+)?", plain) and 0 < float(plain) <= _MOST_GIGABYTES:
        return Gpu(f"{float(plain):g} GB GPU", float(plain))
    plain = re.sub(r"[-_ ]", "", plain)
    hits = [gpu for name, gpu in GPUS.items() if plain in (name.replace("-", ""), name.partition("-")[0])]
    if len(hits) == 1:
        return hits[0]
    raise UserError(
        f"{where} cannot be {text!r}. Give one of {', '.join(gpu.name for gpu in hits or GPUS.values())}, "
        f"or one GPU's memory in GB, above 0 and up to {_MOST_GIGABYTES}."
    )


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
            find_gpu(self.device, f"{where}.device")

    @property
    def ranks(self) -> int | None:
        """None leaves it to the launcher, which takes one per GPU."""
        return self.processes

    @property
    def ranks_per_row(self) -> int:
        return 1

    @property
    def description(self) -> str:
        return self.kind

    @property
    def why_not_packed_hybrids(self) -> str | None:
        """Why it cannot pack a model with recurrent layers, if it cannot."""
        return None

    @classmethod
    def on_ignored(cls, where: str, kind: str, name: str) -> None:
        if name == "context_parallel":
            raise UserError(f"{where}.{name} needs backend=fsdp, and not {kind}.")
        super().on_ignored(where, kind, name)

    def memory_savings(self, processes: int) -> dict[str, Any]:
        """Overrides that would save memory and leave the result alone, the cheapest first."""
        return {}

    def offloading(self) -> dict[str, Any]:
        """The overrides that would move the optimizer's state to the host; none if it is there."""
        return {"backend": "fsdp", "backend.offload": True}


@dataclass
class SharesRows(BackendConfig):
    """A backend under which several ranks can run one row."""

    context_parallel: int = key(
        1, "Ranks that share each row, under FSDP, for rows too long for one device.", minimum=1
    )

    @property
    def ranks_per_row(self) -> int:
        return self.context_parallel

    def check_config(self, config: Any) -> None:
        if (ranks := self.context_parallel) == 1 or config.only_scores:
            return
        if config.objective.model is not ModelClass.DECODER:
            raise UserError(
                f"backend.context_parallel is for causal models, not objective={config.objective.kind}."
            )
        if (self.processes or ranks) % ranks:
            raise UserError(f"backend.context_parallel={ranks} does not divide backend.processes.")


def job_key(default: Any, help: str, **rules: Any) -> Any:
    """Of a launcher that submits a job. It says where that runs, and not what it gives."""
    return key(default, help, affects=Affects.SPEED, **rules)


class Parcel(NamedTuple):
    """What a job needs on a machine that shares no disk with this one."""

    folder: Path
    inputs: list[Path]
    python_path: list[str]  # Where the user's modules are.
    requirements: list[str]  # Of the installed ones that the config names.
    identity: str  # Of all that bears on its result.
    command: str  # That attaches to it.


@dataclass
class Launcher(Part):
    """`mixtune/launch/launchers/` has a folder for each."""

    package = "mixtune.launch.launchers"

    forks_here: ClassVar[bool] = False  # Whether its ranks are children of this machine's fork server.

    @property
    def cluster(self) -> str | None:
        """The address of the Ray cluster that it uses."""
        return None

    @property
    def planned_ranks(self) -> int | None:
        """How many it would start by itself, if this machine's GPUs do not tell."""
        return None

    @property
    def takes_commands(self) -> bool:
        """Whether a command is to be given to `submit`, and not run here."""
        return False

    def submit(self, command: list[str], folder: Path, is_named: bool) -> Path:
        """Have `command` run elsewhere, in `folder` unless it finds its job. Returns the job's folder."""
        raise NotImplementedError

    @property
    def takes_jobs(self) -> bool:
        """Whether each job is to be given to `run_job`, on a machine that shares no disk with this one."""
        return False

    def run_job(self, target: str, job: Any, parcel: Parcel) -> bool:
        """Call `target` with `job` there, and bring the run folder back.

        Returns False after a dry run."""
        raise NotImplementedError

    def run_ranks(self, target: str, job: Any, processes: int | None, scratch: Path) -> Any:
        """Call `target` ("module:function") with `job` on every rank, and return rank 0's result.

        It may keep files under the folder `scratch`, which every rank can see."""
        raise NotImplementedError
