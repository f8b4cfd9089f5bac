"""The script that sbatch gets."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from mixtune.errors import UserError
from mixtune.launch.launchers.slurm import SlurmLauncher

LOG = "slurm.log"
_CPUS_PER_GPU = 8


def options(launcher: SlurmLauncher, folder: Path, name: str, quoted: Callable[[str], str]) -> list[str]:
    if "\\" in str(folder) or not str(folder).isprintable():
        raise UserError(f"Slurm cannot write a log in {str(folder)!r}. Choose a folder with a plainer name.")
    values = {
        "job-name": name,
        "comment": folder,
        "nodes": launcher.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": launcher.gpus,
        "cpus-per-task": launcher.cpus or (launcher.gpus and _CPUS_PER_GPU * launcher.gpus),
        "time": launcher.time,
        "partition": launcher.partition,
        "account": launcher.account,
        "output": str(folder / LOG).replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR1@{launcher.save_seconds}",
        "requeue": "true",
        **launcher.sbatch,
    }
    given = {option: str(value) for option, value in values.items() if value not in (None, "false")}
    return [f"--{option}" + f"={quoted(value)}" * (value != "true") for option, value in given.items()]


def render(launcher: SlurmLauncher, command: list[str], folder: Path, name: str) -> str:
    lines = [f"#SBATCH {option}" for option in options(launcher, folder, name, _quoted)]
    batch = [sys.executable, "-P", "-m", f"{__package__}.batch", str(folder), str(launcher.max_requeues)]
    run = [f"cd {shlex.quote(os.getcwd())} || exit", f"exec {shlex.join([*batch, *command[1:]])}"]
    return "\n".join(["#!/bin/sh", *lines, *run, ""])


def _quoted(text: str) -> str:
    """sbatch reads these lines itself, by other rules than a shell's."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return text if shlex.quote(text) == text else f'"{escaped}"'
