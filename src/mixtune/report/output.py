"""Print a comparison as a ranked table, and write it as an HTML page and CSV."""

import math
from collections.abc import Sequence
from pathlib import Path

from mixtune import console, files
from mixtune.config.experiments import Report
from mixtune.report import comparison, csv_files, page, tables
from mixtune.report.groups import Group
from mixtune.report.runs import find_runs
from mixtune.runs.folder import RunFolder


def default_place(folder: RunFolder) -> Path:
    """Where to look for runs when `report.runs` names none."""
    holds_runs = folder.summary_file.exists() or any(folder.path.glob("*/summary.json"))
    return folder.path if holds_runs else Path("outputs").absolute()


def write(report: Report, places: Sequence[str | Path], folder: RunFolder) -> None:
    """Compare the runs in `places`, and leave the report in `folder`."""
    compared = comparison.compare(find_runs(places), report)
    notes = tables.verdict(compared) + tables.forgetting(compared) + tables.missing_stages(compared)
    show(compared, folder, notes)


def show(
    compared: comparison.Comparison, folder: RunFolder, notes: Sequence[str], winners: Sequence[Group] = ()
) -> None:
    """`winners` are the best groups, unless the caller has chosen by more than their means."""
    console.table(*tables.ranking(compared))
    console.say()
    for line in [*notes, *(f"Not ranked: {tables.trouble(run)}" for run in compared.unfinished)]:
        console.say(line)
    if "kind" in folder.summary():
        _record_winner(compared, folder, winners or compared.best)
    files.write_text(folder.path / "report.html", page.render(compared, folder.path.name, notes))
    csv_files.write_runs(compared, folder.path / "report.csv")
    csv_files.write_predictions(compared, folder.path / "predictions.csv")
    console.say(f"The report is {folder.path / 'report.html'}, with report.csv beside it.")


def _record_winner(compared: comparison.Comparison, folder: RunFolder, winners: Sequence[Group]) -> None:
    """In the summary of a sweep or a search, from where it reaches MLflow's parent run."""
    runs, value = [run for group in winners for run in group.runs], winners[0].mean(compared.metric)
    winner = {
        "name": "; ".join(group.name for group in winners),
        "metric": compared.metric,
        "value": value if math.isfinite(value) else None,
        "folders": [run.folder.path.name for run in runs],
    }
    folder.update_summary(winner=winner)
