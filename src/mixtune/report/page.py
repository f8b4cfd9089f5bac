"""A comparison as one HTML page, with no script and nothing to fetch."""

import dataclasses
import math
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from mixtune.redaction import redact
from mixtune.report import tables
from mixtune.report.comparison import Comparison
from mixtune.report.groups import Group
from mixtune.runs.text import as_text

# Curves of more groups than there are colours could not be told apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7a5195", "#8c8c8c")
_SOURCE_COLOURS = ("#4c78a8", "#72b7b2", "#eeca3b", "#f58518", "#b279a2", "#54a24b", "#ff9da6", "#9d755d")
_POINTS = 120
_PREDICTIONS = 10
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 308, 8, 168


@dataclasses.dataclass
class _Chart:
    title: str
    lines: list[str]  # SVG points, one entry a group.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _thin(curve: dict[int, float]) -> list[tuple[float, float]]:
    """At most `_POINTS` points, each the mean of a stretch of steps."""
    points = list(curve.items())
    width = max(1, math.ceil(len(points) / _POINTS))
    stretches = (zip(*points[start : start + width], strict=True) for start in range(0, len(points), width))
    return [(statistics.fmean(steps), statistics.fmean(values)) for steps, values in stretches]


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _chart(title: str, metric: str, groups: Sequence[Group]) -> _Chart | None:
    curves = [_thin(group.curve(metric)) for group in groups]
    # The loss before training is often so far above the rest that it would flatten every difference.
    values = [value for curve in curves for _, value in (curve[1:] if len(curve) > 3 else curve)]
    if not values:
        return None
    margin = 0.06 * (max(values) - min(values)) or 0.01
    low, high = min(values) - margin, max(values) + margin
    last = max(1, *(step for curve in curves for step, _ in curve))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low), 1)

    lines = [" ".join(f"{x(step)},{y(value)}" for step, value in curve) for curve in curves]
    x_ticks = [(x(step), f"{step:,.0f}") for step in _ticks(0, last) if step == round(step)]
    return _Chart(title, lines, x_ticks, [(y(value), f"{value:.5g}") for value in _ticks(low, high)])


def _shares(group: Group, sources: Sequence[str]) -> dict[str, list[float]]:
    planned = group.runs[0].sources
    return {
        "planned": [planned[name]["weight"] if name in planned else 0 for name in sources],
        "realised": [statistics.fmean(run.realised(name) for run in group.runs) for name in sources],
    }


def _predictions(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The first records of each inference, with every group's output side by side."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for index, group in enumerate(groups):
        for name, record in group.runs[0].predictions(_PREDICTIONS):
            new = {"inference": name, "id": record["id"], "label": record.get("label", ""), "outputs": {}}
            output = f"error: {record['error']}" if record.get("error") else record.get("output")
            rows.setdefault((name, as_text(record["id"])), new)["outputs"][index] = as_text(output)[:500]
    return list(rows.values())


def render(comparison: Comparison, title: str, notes: Sequence[str]) -> str:
    shown, sources = comparison.groups[: len(_COLOURS)], comparison.sources
    wanted = (
        {"eval/loss": "eval/loss"}
        | {f"eval/loss/{name}": name for name in sources}
        | {"loss": "training loss"}
    )
    header, rows = tables.ranking(comparison)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Before escaping, which would hide a secret that has a quote or an ampersand in it.
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    page = environment.get_template("page.html").render(
        title=title,
        comparison=comparison,
        notes=notes,
        header=header,
        rows=rows,
        shown=shown,
        colours=_COLOURS,
        source_colours=_SOURCE_COLOURS,
        box={"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        charts=[chart for metric, name in wanted.items() if (chart := _chart(name, metric, shown))],
        sources=sources,
        shares=[_shares(group, sources) for group in comparison.groups],
        predictions=_predictions(shown),
        trouble=[tables.trouble(run) for run in comparison.unfinished],
        join=shlex.join,
    )
    return page.encode(errors="replace").decode()
