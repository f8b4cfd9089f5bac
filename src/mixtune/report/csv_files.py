"""A comparison as CSV files."""

import csv
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.redaction import redact
from mixtune.report.comparison import Comparison
from mixtune.report.runs import Run
from mixtune.runs.text import as_text

_PREDICTIONS = 1000


def write_runs(comparison: Comparison, path: Path) -> None:
    """One line a run, unfinished ones last."""
    varied, metrics, sources = list(comparison.groups[0].varied), comparison.metrics, comparison.sources
    shares = [f"share/{source}/{kind}" for source in sources for kind in ("planned", "realised")]
    header = ["rank", "status", "folder", "command", "mlflow_run_id", "seed", *varied, *metrics, *shares]
    lines: list[list[Any]] = [header]

    def start(rank: int | None, run: Run) -> list[Any]:
        where = [run.summary["status"], str(run.folder.path), shlex.join(run.command)]
        return [rank, *where, run.summary.get("mlflow_run_id"), run.seed]

    for group in comparison.groups:
        for run in group.runs:
            line = [*start(comparison.rank(group), run), *group.varied.values()]
            line += map(run.metrics.get, metrics)
            for source in sources:
                planned = run.sources.get(source)
                line += [None, None] if planned is None else [planned["weight"], run.realised(source)]
            lines.append(line)
    lines += [start(None, run) + [None] * len(varied + metrics + shares) for run in comparison.unfinished]
    _write_csv(path, lines)


def write_predictions(comparison: Comparison, path: Path) -> None:
    fields = ["id", "label", "output", "error"]
    lines = [
        [run.folder.path.name, name, *map(record.get, fields)]
        for run in comparison.runs
        for name, record in run.predictions(_PREDICTIONS)
    ]
    if lines:
        _write_csv(path, [["run", "inference", *fields], *lines])


def _spreadsheet_cell(value: Any) -> Any:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = redact(as_text(value))
    # A spreadsheet would run such text as a formula, quoted or not. The apostrophe marks it as text.
    return f"'{text}" if re.match(r"\s*[=+\-@＝＋－＠]|[\t\r\n]", text) else text


def _write_csv(path: Path, lines: Iterable[Sequence[Any]]) -> None:
    with (
        files.atomic(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_spreadsheet_cell, line) for line in lines)
