"""Give a whole run, sweep or pipeline to a launcher that runs commands elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mixtune.config import compose, keys
from mixtune.config.ranks import Launcher
from mixtune.errors import UserError
from mixtune.launch import outside

_HEAVY = ("run", "train", "infer", "benchmark", "prepare", "search")  # The others run where they are typed.


def submitted(
    composed: DictConfig, command: list[str], folder: Path, is_named: bool, swept: Sequence[str] = ()
) -> Path | None:
    """The command's folder, once it has run elsewhere. None if it is to run here."""
    option = Launcher.options().get(composed.launcher.kind)
    is_single = "--multirun" not in command and not composed.pipeline.get("stages")
    if composed.task not in _HEAVY or not option:
        return None
    is_dry = str(composed.launcher.get("dry_run")).lower() == "true"
    if option().takes_jobs and is_dry and (composed.task == "search" or not is_single):
        raise UserError(
            f"launcher={composed.launcher.kind} makes a dry run of one run only. For more, use task=plan."
        )
    if not option().takes_commands:
        return None
    if own := [key for key in swept if key.partition(".")[0] == "launcher"]:
        raise UserError(f"{own[0]} cannot be swept, as the whole sweep is one job.")
    if outside.rank() is not None:
        raise UserError(
            f"launcher={composed.launcher.kind} submits a job. Run it once, without torchrun or srun."
        )
    if is_single:
        launcher = compose.resolve(composed).launcher  # So that a mistake does not wait in the queue.
    else:
        with compose.readable_errors():
            values: Any = OmegaConf.to_container(composed.launcher, resolve=True)
            launcher = keys.build(Launcher, values, "launcher")
            keys.check(launcher, "launcher")
    return launcher.submit(command, folder, is_named)
