"""What each task does, stage by stage. Wiring only."""

import importlib
from typing import Any

JOBS = ("run", "train", "infer", "benchmark", "plan", "prepare")  # The tasks of `job`.


def module(task: str) -> Any:
    """The one with its `run(config, folder, command)`."""
    name = "experiments.search" if task == "search" else f"tasks.{'job' if task in JOBS else task}"
    return importlib.import_module(f"mixtune.{name}")
