"""Print a comparison as a ranked table, and write it as an HTML page and CSV."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixtune import console, files
from mixtune.config.tasks import Report
from mixtune.report import page, tables, writing
from mixtune.report.comparison import Comparison, compare
from mixtune.report.groups import Group
from mixtune.report.runs import Run, find_runs
from mixtune.runs.folder import RunFolder

_PREDICTIONS = 1000


def default_place(folder: RunFolder) -> Path:
    """Where to look for runs when `report.runs` names none."""
    holds_runs = folder.summary_file.exists() or any(folder.path.glob("*/summary.json"))
    return folder.path if holds_runs else Path("outputs").absolute()


def write(report: Report, places: Sequence[str | Path], folder: RunFolder) -> None:
    """Compare the runs in `places`, and leave the report in `folder`."""
    compared = compare(find_runs(places), report)
    notes = (
        tables.leaks(compared)
        + tables.verdict(compared)
        + tables.forgetting(compared)
        + tables.missing_stages(compared)
    )
    show(compared, folder, notes)


def show(
    compared: Comparison, folder: RunFolder, notes: Sequence[str], winners: Sequence[Group] = ()
) -> None:
    """`winners` are the best groups, unless the caller has chosen by more than their means."""
    console.table(*tables.ranking(compared))
    console.say()
    for line in [*notes, *(f"Not ranked: {tables.trouble(run)}" for run in compared.unfinished)]:
        console.say(line)
    if "kind" in folder.summary():
        _record_winner(compared, folder, winners or compared.best)
    files.write_text(folder.path / "report.html", page.render(compared, folder.path.name, notes))
    _write_runs(compared, folder.path / "report.csv")
    _write_predictions(compared, folder.path / "predictions.csv")
    console.say(f"The report is {folder.path / 'report.html'}, with report.csv beside it.")


def _record_winner(compared: Comparison, folder: RunFolder, winners: Sequence[Group]) -> None:
    """In the summary of a sweep or a search, from where it reaches MLflow's parent run."""
    runs, value = [run for group in winners for run in group.runs], winners[0].mean(compared.metric)
    winner = {
        "name": "; ".join(group.name for group in winners),
        "metric": compared.metric,
        "value": value if math.isfinite(value) else None,
        "folders": [run.folder.path.name for run in runs],
    }
    folder.update_summary(winner=winner)


def _write_runs(compared: Comparison, path: Path) -> None:
    """One line a run, unfinished ones last."""
    varied, metrics, sources = list(compared.groups[0].varied), compared.metrics, compared.sources
    shares = [f"share/{source}/{kind}" for source in sources for kind in ("planned", "realised")]
    header = ["rank", "status", "folder", "command", "mlflow_run_id", "seed", *varied, *metrics, *shares]
    lines: list[list[Any]] = [header]

    def start(rank: int | None, run: Run) -> list[Any]:
        where = [run.summary["status"], str(run.folder.path), shlex.join(run.command)]
        return [rank, *where, run.summary.get("mlflow_run_id"), run.seed]

    for group in compared.groups:
        for run in group.runs:
            line = [*start(compared.rank(group), run), *group.varied.values()]
            line += map(run.metrics.get, metrics)
            for source in sources:
                planned = run.sources.get(source)
                line += [None, None] if planned is None else [planned["weight"], run.realised(source)]
            lines.append(line)
    lines += [start(None, run) + [None] * len(varied + metrics + shares) for run in compared.unfinished]
    writing.write_csv(path, lines)


def _write_predictions(compared: Comparison, path: Path) -> None:
    fields = ["id", "label", "output", "error"]
    lines = [
        [run.folder.path.name, name, *map(record.get, fields)]
        for run in compared.runs
        for name, record in run.predictions(_PREDICTIONS)
    ]
    if lines:
        writing.write_csv(path, [["run", "inference", *fields], *lines])
