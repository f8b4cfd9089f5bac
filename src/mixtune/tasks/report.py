"""`task=report`: compare runs in a ranked table, an HTML page and CSV."""

from collections.abc import Sequence
from pathlib import Path

from mixtune import console, files
from mixtune.config.experiments import Report
from mixtune.config.schema import Config
from mixtune.report import comparison, page, tables
from mixtune.runs.folder import RunFolder


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    holds_runs = folder.summary_file.exists() or any(folder.path.glob("*/summary.json"))
    default = folder.path if holds_runs else Path("outputs").absolute()
    write(config.report, config.report.runs or [default], folder)


def write(report: Report, places: Sequence[str | Path], folder: RunFolder) -> None:
    """Compare the runs in `places`, and leave the report in `folder`."""
    compared = comparison.compare(comparison.find_runs(places), report)
    show(compared, folder, tables.verdict(compared) + tables.missing_stages(compared))


def show(compared: comparison.Comparison, folder: RunFolder, notes: Sequence[str]) -> None:
    console.table(*tables.ranking(compared))
    console.say()
    for line in [*notes, *(f"Not ranked: {tables.trouble(run)}" for run in compared.unfinished)]:
        console.say(line)
    files.write_text(folder.path / "report.html", page.render(compared, folder.path.name, notes))
    tables.write_runs(compared, folder.path / "report.csv")
    tables.write_predictions(compared, folder.path / "predictions.csv")
    console.say(f"The report is {folder.path / 'report.html'}, with report.csv beside it.")
