"""Read run folders, put together those that differ only in their seed, and rank them."""

import collections
import dataclasses
import functools
import glob
import json
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mixtune import console
from mixtune.config.experiments import Report
from mixtune.config.schema import Config
from mixtune.errors import UserError, suggest
from mixtune.runs import settings, stored
from mixtune.runs.folder import TRAIN, RunFolder
from mixtune.runs.names import as_text

# outputs/, a sweep or a search, a job; and one to spare for a folder of the user's.
_DEEPEST = 3
SIGNIFICANCE = 0.05


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.summary = folder.summary()
        # A job whose config was refused has none.
        has_config = folder.config_file.exists() or self.summary["status"] == "finished"
        self.config: Config | None = folder.read_config() if has_config else None
        self.settings = settings.settings(self.config) if self.config else {}
        # A later `task=infer` in the same folder has a command of its own.
        command = self.summary.get("training_command") or self.summary.get("command", [])
        self.command = [word for word in command if "hydra.run.dir=" not in word]
        self.seed = self.config.seed if self.config else None
        self.sources = folder.plan()["sources"] if folder.plan_file.exists() else {}
        self.metrics = {
            name: value for name, value in self.summary["metrics"].items() if isinstance(value, int | float)
        }

    @property
    def has_results(self) -> bool:
        """Whether it can be ranked. A training that finished is, whatever became of an inference after it."""
        statuses = {name: stage["status"] for name, stage in (self.summary.get("stages") or {}).items()}
        if TRAIN in statuses:
            return statuses[TRAIN] == "finished"
        if self.config and self.config.task == "infer" and "finished" in statuses.values():
            return True
        # Before stages had a status, only a finished training put its last step among the metrics.
        return self.summary["status"] == "finished" or "step" in self.metrics

    @functools.cached_property
    def _history(self) -> tuple[dict[str, dict[int, float]], collections.Counter[str]]:
        curves: dict[str, dict[int, float]] = collections.defaultdict(dict)
        rows: collections.Counter[str] = collections.Counter()
        for record in self.folder.metrics():
            rows.update(record.get("rows", {}))
            for name, value in record.items():
                if (
                    (name == "loss" or name.startswith("eval/loss"))
                    and isinstance(value, int | float)
                    and math.isfinite(value)
                ):
                    curves[name][record["step"]] = value
        return dict(curves), rows

    def curve(self, name: str) -> dict[int, float]:
        return self._history[0].get(name, {})

    def realised(self, source: str) -> float:
        rows = self._history[1]
        return rows[source] / max(rows.total(), 1)

    def predictions(self, limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
        """The first records of each inference, with its name."""
        for name, file in self.folder.predictions_files().items():
            yield from ((name, record) for record in stored.predictions(file, limit))

    def yardstick(self) -> str:
        """What its `eval/loss` was measured on."""
        assert self.config
        held_out = [name for name in self.sources if f"eval/loss/{name}" in self.metrics]
        names = sorted(self.config.train.eval_sources or held_out)
        part = self.settings.get("train.eval_part")
        return json.dumps(
            [part and part.value, [self.sources.get(name, {}).get("fingerprint") for name in names]]
        )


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


def differ(first: Sequence[float], second: Sequence[float]) -> bool | None:
    """Whether two means differ by more than seeds explain (Welch's t-test). None if that cannot be told."""
    if min(len(first), len(second)) < 2 or not all(map(math.isfinite, [*first, *second])):
        return None
    from scipy.special import stdtr

    gap = abs(statistics.fmean(first) - statistics.fmean(second))
    a, b = (statistics.variance(values) / len(values) for values in (first, second))
    if a + b == 0:
        return gap > 0
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1))
    return bool(2 * stdtr(freedom, -gap / math.sqrt(a + b)) < SIGNIFICANCE)


@dataclasses.dataclass
class Comparison:
    metric: str
    minimise: bool
    groups: list[Group]  # The best first.
    unfinished: list[Run]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.sources))

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys([self.metric, *(name for run in self.runs for name in run.metrics)]))

    def ties(self, group: Group, other: Group) -> bool:
        # The mean of the same values can differ in its last digit with their number.
        return math.isclose(group.mean(self.metric), other.mean(self.metric), rel_tol=1e-14)

    def rank(self, group: Group) -> int:
        """From 1. Groups that tie share the first of their places."""
        return next(
            at for at, other in enumerate(self.groups, 1) if other is group or self.ties(group, other)
        )

    def differs_from_best(self, group: Group) -> bool | None:
        """None if that cannot be told for some group that is best."""
        best = (other for other in self.groups if other is self.groups[0] or self.ties(other, self.groups[0]))
        answers = [differ(other.values(self.metric), group.values(self.metric)) for other in best]
        return None if None in answers else all(answers)


def find_runs(places: Iterable[str | Path]) -> list[Run]:
    folders: dict[Path, None] = {}
    for place in map(str, places):
        matches = [place] if Path(place).exists() else sorted(glob.glob(place))
        found = [folder for match in matches for folder in _run_folders(Path(match), _DEEPEST)]
        if not found:
            raise UserError(f"there is no run in {place}. Set report.runs to run or sweep folders.")
        folders |= dict.fromkeys(folder.resolve() for folder in found)
    runs = []
    for folder in folders:
        try:
            runs.append(Run(RunFolder(folder)))
        except UserError as error:
            console.notice(f"{folder} is left out: {error}")
    return [run for run in runs if run.config is None or run.config.task not in ("plan", "prepare")]


def _run_folders(path: Path, depth: int) -> Iterator[Path]:
    if (path / "summary.json").is_file():
        try:
            is_run = "kind" not in RunFolder(path).summary()
        except UserError:
            # A run is told of when it is read. The file may also be a sweep's, or another program's.
            is_run = (path / ".lock").exists() or RunFolder(path).plan_file.exists()
            is_run = is_run and not any(path.glob("*/summary.json"))
        if is_run:
            yield path
            return
    # MLflow's artifacts are copies of run folders.
    if depth and path.is_dir() and path.name != "mlartifacts":
        for inner in sorted(path.iterdir()):
            yield from _run_folders(inner, depth - 1)


def compare(runs: Sequence[Run], report: Report) -> Comparison:
    finished = [run for run in runs if run.has_results and run.config]
    if not finished:
        raise UserError(f"none of the {len(runs)} runs has finished, so there is nothing to compare.")
    report = _with_known_metric(report, [name for run in finished for name in run.metrics])
    groups = _group(finished)
    _name(groups)

    def rank(group: Group) -> float:
        mean = group.mean(report.metric)
        return math.inf if math.isnan(mean) else mean if report.minimise else -mean

    unfinished = [run for run in runs if run not in finished]
    return Comparison(report.metric, report.minimise, sorted(groups, key=rank), unfinished)


def _with_known_metric(report: Report, known: list[str]) -> Report:
    if report.metric in known:
        return report
    if report.metric != Report().metric:
        hint = suggest(report.metric, dict.fromkeys(known))
        raise UserError(f"report.metric: no run has '{report.metric}'. {hint}")
    # Runs with no holdout, or that only infer, still deserve a table.
    for other in [*(name for name in known if name.endswith("/accuracy")), "loss", *known]:
        if other in known:
            console.notice(f"no run has {report.metric}, so {other} ranks them. Choose with report.metric.")
            return dataclasses.replace(report, metric=other)
    return report


def _value(run: Run, key: str) -> Any:
    """What `run` had for a key or for one of Hydra's groups."""
    for name in (key, f"{key}.kind"):
        if name in run.settings:
            return run.settings[name].value
    return settings.parse_overrides(run.command).get(key, "default")


def _differing(runs: Sequence[Run], keys: Iterable[str]) -> list[str]:
    return [key for key in dict.fromkeys(keys) if len({as_text(_value(run, key)) for run in runs}) > 1]


def _split(runs: Iterable[Run], keys: Sequence[str]) -> list[list[Run]]:
    parts = collections.defaultdict(list)
    for run in runs:
        parts[json.dumps([_value(run, key) for key in keys])].append(run)
    return list(parts.values())


def _group(runs: Sequence[Run]) -> list[Group]:
    is_free = {key: setting.is_free for run in runs for key, setting in run.settings.items()}
    keys = [key for key in is_free if not is_free[key] and key != "seed"]
    # A free key splits a group only where it is all that tells two runs apart, as in a comparison of speed.
    free = [key for twins in _split(runs, [*keys, "seed"]) for key in _differing(twins, is_free)]
    return [Group(sorted(part, key=lambda run: run.seed or 0)) for part in _split(runs, keys + free)]


def _name(groups: Sequence[Group]) -> None:
    """Name the groups by the overrides that differ, and by keys of the config where those do not suffice."""
    runs = [group.runs[0] for group in groups]
    typed = [settings.parse_overrides(run.command) for run in runs]
    varied = (key for each in typed for key in each if any(other.get(key) != each[key] for other in typed))
    keys = _differing(runs, (key for key in varied if key != "seed" and not settings.is_bookkeeping(key)))
    for alike in _split(runs, keys):
        keys += _differing(
            alike, (key for run in alike for key in run.settings if key not in ("seed", *keys))
        )
    for group in groups:
        group.varied = {key: _value(group.runs[0], key) for key in keys}
