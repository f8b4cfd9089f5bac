"""Put together the runs that differ only in their seed, and name each group by what sets it apart."""

import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from mixtune.config.keys import Affects, declared, default
from mixtune.config.schema import Config
from mixtune.report.runs import Run
from mixtune.runs import settings
from mixtune.runs.text import as_text

_DECLARED = dict(declared(Config))
BEFORE, MAJORITY = "before training", "majority class"


@dataclasses.dataclass
class Group:
    """Finished runs that differ only in their seed."""

    runs: list[Run]
    varied: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return settings.label(self.varied) or "all runs"

    def values(self, metric: str) -> list[float]:
        """One value a seed. A seed that was run twice is no second sample of the noise."""
        by_seed = collections.defaultdict(list)
        for run in self.runs:
            if metric in run.metrics:
                by_seed[run.seed].append(run.metrics[metric])
        return [statistics.fmean(values) for values in by_seed.values()]

    def mean(self, metric: str) -> float:
        return statistics.fmean(self.values(metric) or [math.nan])

    def curve(self, name: str) -> dict[int, float]:
        """The mean over the runs, at the steps that all of them logged."""
        curves = [run.curve(name) for run in self.runs]
        steps = [step for step in curves[0] if all(step in curve for curve in curves)]
        return {step: statistics.fmean(curve[step] for curve in curves) for step in steps}


def _value(run: Run, key: str) -> Any:
    """What `run` had for a key or for one of Hydra's groups."""
    for name in (key, f"{key}.kind"):
        if name in run.settings:
            return run.settings[name].value
    if key in _DECLARED:  # The key belongs to another option of the group than this run's.
        return default(_DECLARED[key])
    return settings.parse_overrides(run.command).get(key, "default")


def _differing(runs: Sequence[Run], keys: Iterable[str]) -> list[str]:
    return [key for key in dict.fromkeys(keys) if len({as_text(_value(run, key)) for run in runs}) > 1]


def _split(runs: Iterable[Run], keys: Sequence[str]) -> list[list[Run]]:
    parts = collections.defaultdict(list)
    for run in runs:
        parts[json.dumps([_value(run, key) for key in keys])].append(run)
    return list(parts.values())


def group_runs(runs: Sequence[Run]) -> list[Group]:
    is_free = {key: spec.affects is Affects.SPEED for run in runs for key, spec in run.settings.items()}
    keys = [key for key in is_free if not is_free[key] and key != "seed"]
    # A speed-only key splits a group only if nothing else tells two runs apart, as in a speed comparison.
    free = [key for twins in _split(runs, [*keys, "seed"]) for key in _differing(twins, is_free)]
    groups = [Group(sorted(part, key=lambda run: run.seed or 0)) for part in _split(runs, keys + free)]
    _name(groups)
    return groups


def _name(groups: Sequence[Group]) -> None:
    """Name the groups by the overrides that differ, and by keys of the config where those do not suffice."""
    runs = [group.runs[0] for group in groups]
    typed = [settings.parse_overrides(run.command) for run in runs]
    varied = (key for args in typed for key in args if any(other.get(key) != args[key] for other in typed))
    keys = _differing(runs, (key for key in varied if key != "seed" and not settings.is_bookkeeping(key)))
    for alike in _split(runs, keys):
        others = (key for run in alike for key in run.settings if key not in ("seed", *keys))
        keys += _differing(alike, others)
    for group in groups:
        group.varied = {key: _value(group.runs[0], key) for key in keys}


def majority(summary: dict[str, Any]) -> dict[str, float]:
    """For each classification accuracy, the accuracy of always predicting the majority class."""
    metrics = {}
    for name, inference in summary["inference"].items():
        if counts := [sum(row) for row in (inference.get("confusion") or {}).get("counts", ())]:
            metrics[f"{name}/accuracy"] = max(counts) / sum(counts)
    return metrics


def before_training(runs: Sequence[Run]) -> dict[str, float]:
    return _means([run.before for run in runs])


def baselines(groups: Sequence[Group]) -> dict[str, dict[str, float]]:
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
