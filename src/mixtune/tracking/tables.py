"""A comparison as the ranked table, its verdict in words, and CSV files."""

import csv
import math
import re
import shlex
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.redaction import redact
from mixtune.tracking import settings
from mixtune.tracking.comparison import Comparison, Group, Run
from mixtune.tracking.names import as_text

CSV_PREDICTIONS = 1000
_MOST_SOURCE_COLUMNS = 6
_LONGEST_CELL = 48


def number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}"


def mean_and_spread(values: Sequence[float]) -> str:
    mean = statistics.fmean(values or [math.nan])
    has_spread = len(values) > 1 and math.isfinite(mean)
    return number(mean) + (f" ± {number(statistics.stdev(values))}" if has_spread else "")


def _gap(comparison: Comparison, group: Group) -> str:
    gap = group.mean(comparison.metric) - comparison.groups[0].mean(comparison.metric)
    if math.isnan(gap):
        return "-"
    if group is comparison.groups[0]:
        return "best"
    noise = " within noise" if comparison.differs_from_best(group) is False else ""
    return f"{'-' if gap < 0 else '+'}{number(abs(gap))}{noise}"


def _cell(value: Any) -> str:
    text = settings.short_value(value)
    # Long values are mostly paths, which differ at the end. The CSV has them whole.
    return text if len(text) <= _LONGEST_CELL else f"...{text[3 - _LONGEST_CELL :]}"


def ranking(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """The header and one row a group."""
    losses = [name for name in comparison.metrics if name.startswith("eval/loss")]
    scores = [name for name in comparison.metrics if name.endswith(("/accuracy", "/exact_match"))]
    others = losses[: 1 if len(losses) > _MOST_SOURCE_COLUMNS + 1 else None] + scores
    others = [name for name in others if name != comparison.metric]
    header = [
        "#",
        *map(settings.short_key, comparison.groups[0].varied),
        "seeds",
        comparison.metric,
        "against best",
    ]
    rows = [
        [
            str(rank),
            *map(_cell, group.varied.values()),
            str(len({run.seed for run in group.runs})),
            mean_and_spread(group.values(comparison.metric)),
            _gap(comparison, group),
            *(number(group.mean(name)) for name in others),
        ]
        for rank, group in enumerate(comparison.groups, 1)
    ]
    return header + [name.removeprefix("eval/loss/") for name in others], rows


def verdict(comparison: Comparison) -> list[str]:
    """What the table does and does not show, a sentence each."""
    metric, (best, *others) = comparison.metric, comparison.groups
    others = [group for group in others if group.values(metric)]
    if not others:
        return []
    lines = [f"{'Lowest' if comparison.minimise else 'Highest'} {metric}: {best.name}."]
    answers = [comparison.differs_from_best(group) for group in others]
    if close := answers.count(False):
        which = "every other" if close == len(others) else f"{close} of the {len(others)} others"
        lines.append(f"Its lead over {which} is within the noise of seeds.")
    if None in answers:
        lines.append("One seed cannot tell a difference from noise: add seed=0,1,2 to the sweep.")
    if all(answers):
        lines.append("Its lead over every other is beyond the noise of seeds.")
    if metric.startswith("eval/loss") and len({run.yardstick() for run in comparison.runs}) > 1:
        lines.append(
            "These runs were not all evaluated on the same held-out tokens (their sources, holdouts, row "
            f"length or tokenizer differ), so {metric} is no fair yardstick between them."
        )
    return lines


def trouble(run: Run) -> str:
    status = f"{run.folder.path.name}: {run.summary['status']}"
    if run.summary["status"] != "failed" or not run.summary.get("error"):
        return status
    # A traceback gives its cause last.
    first, *rest = run.summary["error"].strip().splitlines()
    return f"{status} ({' '.join([first, *rest[-1:]])})"


def write_runs(comparison: Comparison, path: Path) -> None:
    """One line a run, unfinished ones last."""
    varied, metrics, sources = list(comparison.groups[0].varied), comparison.metrics, comparison.sources
    shares = [f"share/{source}/{kind}" for source in sources for kind in ("planned", "realised")]
    lines: list[list[Any]] = [
        ["rank", "status", "folder", "command", "mlflow_run_id", "seed", *varied, *metrics, *shares]
    ]

    def start(rank: int | None, run: Run) -> list[Any]:
        where = [run.summary["status"], str(run.folder.path), shlex.join(run.command)]
        return [rank, *where, run.summary.get("mlflow_run_id"), run.seed]

    for rank, group in enumerate(comparison.groups, 1):
        for run in group.runs:
            line = [*start(rank, run), *group.varied.values(), *map(run.metrics.get, metrics)]
            for source in sources:
                line += (
                    [run.sources[source]["weight"], run.realised(source)]
                    if source in run.sources
                    else [None] * 2
                )
            lines.append(line)
    lines += [(start(None, run) + [None] * len(lines[0]))[: len(lines[0])] for run in comparison.unfinished]
    _write_csv(path, lines)


def write_predictions(comparison: Comparison, path: Path) -> None:
    fields = ["id", "label", "output", "error"]
    lines = [
        [run.folder.path.name, name, *map(record.get, fields)]
        for run in comparison.runs
        for name, record in run.predictions(CSV_PREDICTIONS)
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
