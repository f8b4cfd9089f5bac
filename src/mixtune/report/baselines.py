"""What the runs' figures are to be read against: the model before training, and the commonest label."""

import collections
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from mixtune.report.groups import Group
from mixtune.report.runs import Run
from mixtune.runs import settings

BEFORE, MAJORITY = "before training", "majority class"


class Baseline(NamedTuple):
    name: str
    metrics: dict[str, float]


def majority(summary: dict[str, Any]) -> dict[str, float]:
    """For each accuracy over classes, that of always giving the commonest label."""
    found = {}
    for name, inference in summary["inference"].items():
        if counts := [sum(row) for row in (inference.get("confusion") or {}).get("counts", ())]:
            found[f"{name}/accuracy"] = max(counts) / sum(counts)
    return found


def of(groups: Sequence[Group]) -> list[Baseline]:
    """A row for each model that the runs started from, and one for the majority class."""
    starts: dict[str, list[Run]] = collections.defaultdict(list)
    for group in groups:
        own = {key: value for key, value in group.varied.items() if key.partition(".")[0] == "model"}
        starts[f"{BEFORE} {settings.label(own)}".strip()] += group.runs
    rows = [Baseline(name, _means([run.before for run in runs])) for name, runs in starts.items()]
    rows.append(Baseline(MAJORITY, _means([majority(run.summary) for group in groups for run in group.runs])))
    return [row for row in rows if row.metrics]


def _means(found: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for each in found for name in each)
    return {name: statistics.fmean(each[name] for each in found if name in each) for name in names}
