"""Baselines for the runs' metrics: the model before training, and the majority class."""

import collections
import statistics
from collections.abc import Sequence
from typing import Any

from mixtune.report.groups import Group
from mixtune.report.runs import Run
from mixtune.runs import settings

BEFORE, MAJORITY = "before training", "majority class"


def majority(summary: dict[str, Any]) -> dict[str, float]:
    """For each classification accuracy, the accuracy of always predicting the majority class."""
    metrics = {}
    for name, inference in summary["inference"].items():
        if counts := [sum(row) for row in (inference.get("confusion") or {}).get("counts", ())]:
            metrics[f"{name}/accuracy"] = max(counts) / sum(counts)
    return metrics


def before_training(runs: Sequence[Run]) -> dict[str, float]:
    return _means([run.before for run in runs])


def of(groups: Sequence[Group]) -> dict[str, dict[str, float]]:
    """By name, the metrics of each model that the runs started from, and of the majority class."""
    starts: dict[str, list[Run]] = collections.defaultdict(list)
    for group in groups:
        varied = {key: value for key, value in group.varied.items() if key.partition(".")[0] == "model"}
        starts[f"{BEFORE} {settings.label(varied)}".strip()] += group.runs
    rows = {name: before_training(runs) for name, runs in starts.items()}
    return rows | {MAJORITY: _means([majority(run.summary) for group in groups for run in group.runs])}


def _means(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for run in runs for name in run)
    return {name: statistics.fmean(run[name] for run in runs if name in run) for name in names}
