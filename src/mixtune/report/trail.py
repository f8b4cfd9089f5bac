"""Follow each score across the stages that a model went through."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mixtune import console, files
from mixtune.config.training import UNSEEN
from mixtune.report import writing
from mixtune.runs import benchmarks, lineage
from mixtune.runs.folder import RunFolder

_HELD_OUT = re.compile(r"eval/(loss|reward|accuracy|reward_accuracy|kl)/.+")
# Counts, intervals and what belongs to one batch or one class.
_NO_SCORE = re.compile(r".*(/(records|errors|seen|unreadable|cut_off|accuracy_low|accuracy_high)|_stderr)")


class Trail(NamedTuple):
    stages: list[str]
    # By metric, each stage's value before it and after it.
    scores: dict[str, list[tuple[float | None, float | None]]]

    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = [[name, *map(_cell, values)] for name, values in self.scores.items()]
        return ["score", *self.stages], rows


def _cell(values: tuple[float | None, float | None]) -> str:
    return " → ".join(f"{value:.3f}" for value in values if value is not None) or "-"


def _scores(folder: RunFolder) -> dict[str, tuple[float | None, float | None]]:
    summary, before = folder.summary(), folder.before_training()
    scores: dict[str, tuple[float | None, float | None]] = {}
    after = summary["metrics"]
    scored = tuple(
        f"{name}/" for name in (*summary["inference"], benchmarks.NAME) if not name.endswith("_before")
    )
    for name, value in after.items():
        is_score = name.startswith(scored) and not _NO_SCORE.fullmatch(name.removesuffix(UNSEEN))
        is_minus_reward = name.startswith("eval/loss/") and name.replace("loss", "reward", 1) in after
        if (is_score or _HELD_OUT.fullmatch(name)) and not is_minus_reward and isinstance(value, int | float):
            scores[name] = before.get(name), value
    return scores


def follow(stages: Sequence[tuple[str, RunFolder]]) -> Trail:
    measured = [(name, folder, scores) for name, folder in stages if (scores := _scores(folder))]
    names = list(dict.fromkeys(metric for *_, scores in measured for metric in scores))
    seen = {
        metric.removesuffix("/seen")
        for _, folder, _ in measured
        for metric, count in folder.summary()["metrics"].items()
        if metric.endswith("/seen") and count
    }
    names = [x for x in names if not x.endswith(UNSEEN) or x.rpartition("/")[0] in seen]
    names.sort(key=lambda metric: (metric.startswith("eval/"), not metric.endswith(UNSEEN)))
    rows = {metric: [scores.get(metric, (None, None)) for *_, scores in measured] for metric in names}
    return Trail([name for name, *_ in measured], rows)


def of_run(folder: RunFolder) -> Trail | None:
    """None if its model began there."""
    found = (lineage.find(ancestor, folder) for ancestor in lineage.before(folder))
    runs = [*filter(None, found), folder]
    named = [(run.summary().get("stage", {}).get("name", run.path.name), run) for run in runs]
    return follow(named) if len(runs) > 1 else None


def write(pipeline: RunFolder, folder: RunFolder) -> None:
    """Print a pipeline's report, and leave it in `folder`."""
    stages = [(name, RunFolder(pipeline.path / name)) for name in pipeline.summary().get("pipeline", ())]
    trail = follow(stages)
    if trail.scores:
        console.table(*trail.table())
        console.say()
    about = [_about(name, stage) for name, stage in stages if stage.holds_run()]
    page = writing.filled(
        Path(__file__).with_name("trail.html"), title=pipeline.path.name, trail=trail, stages=about
    )
    files.write_text(folder.path / "report.html", page)
    lines = [
        [stage, metric, *values]
        for metric, row in trail.scores.items()
        for stage, values in zip(trail.stages, row, strict=True)
        if values[1] is not None
    ]
    writing.write_csv(folder.path / "report.csv", [["stage", "metric", "before", "after"], *lines])
    console.say(f"The report is {folder.path / 'report.html'}, with report.csv beside it.")


def _about(name: str, folder: RunFolder) -> list[str]:
    config, summary = folder.read_config(), folder.summary()
    start = config.export.model or config.inference.model or config.model.name
    work = f"{config.export.format}, {config.export.dtype}" if config.task == "export" else ""
    if config.task in ("run", "train"):
        work = f"{config.objective.kind} on {', '.join(config.mixture.trained)}"
        work += f", {steps:,} steps" if (steps := summary["metrics"].get("step")) else ""
    return [name, config.task, start.removeprefix(f"{folder.path.parent}/"), work, summary["status"]]
