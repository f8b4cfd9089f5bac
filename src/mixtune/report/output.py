"""Print a comparison as a ranked table, and write it as an HTML page and CSV."""

from collections.abc import Sequence
from pathlib import Path

from mixtune import console, files
from mixtune.config.experiments import Report
from mixtune.report import comparison, csv_files, page, tables
from mixtune.report.runs import find_runs
from mixtune.runs.folder import RunFolder


def default_place(folder: RunFolder) -> Path:
    """Where to look for runs when `report.runs` names none."""
    holds_runs = folder.summary_file.exists() or any(folder.path.glob("*/summary.json"))
    return folder.path if holds_runs else Path("outputs").absolute()


def write(report: Report, places: Sequence[str | Path], folder: RunFolder) -> None:
    """Compare the runs in `places`, and leave the report in `folder`."""
    compared = comparison.compare(find_runs(places), report)
    show(compared, folder, tables.verdict(compared) + tables.missing_stages(compared))


def show(compared: comparison.Comparison, folder: RunFolder, notes: Sequence[str]) -> None:
    console.table(*tables.ranking(compared))
    console.say()
    for line in [*notes, *(f"Not ranked: {tables.trouble(run)}" for run in compared.unfinished)]:
        console.say(line)
    files.write_text(folder.path / "report.html", page.render(compared, folder.path.name, notes))
    csv_files.write_runs(compared, folder.path / "report.csv")
    csv_files.write_predictions(compared, folder.path / "predictions.csv")
    console.say(f"The report is {folder.path / 'report.html'}, with report.csv beside it.")
