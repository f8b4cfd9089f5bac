"""What a run folder keeps of `task=benchmark`."""

import math
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mixtune.runs.folder import RunFolder

NAME = "benchmark"  # Of the stage, of the folder, and the start of each metric's name.


def records_file(run: Path, task: str) -> Path:
    return run / NAME / f"{quote(task, safe='')}.jsonl"


def record(folder: RunFolder, tasks: dict[str, dict[str, Any]], **about: Any) -> dict[str, float]:
    """Put each task's `scores` among the metrics, and all else under `benchmarks`. Other tasks' stay."""
    starts = tuple(f"{NAME}/{task}/" for task in tasks)
    stale = [name for name in folder.summary()["metrics"] if name.startswith(starts)]
    metrics = {
        f"{NAME}/{task}/{name}": value
        for task, entry in tasks.items()
        for name, value in entry.pop("scores").items()
        if math.isfinite(value)
    }
    entries = {task: entry | about for task, entry in tasks.items()}
    folder.update_summary(benchmarks=entries, metrics=dict.fromkeys(stale) | metrics)
    return metrics
