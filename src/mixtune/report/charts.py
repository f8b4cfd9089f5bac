"""The geometry of the report's charts."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from mixtune.report import mixture

BOX = {"left": 44, "right": 308, "top": 8, "bottom": 168}
_POINTS = 120
Curve = Sequence[tuple[float, float]]


@dataclasses.dataclass
class Chart:
    title: str
    lines: dict[int, str]  # SVG points, by the place of their group or source in the legend.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    filled: bool = False


def losses(title: str, by_group: Sequence[dict[int, float]], from_start: bool = False) -> Chart | None:
    curves = list(map(_downsample, by_group))
    # The loss before training is often so far above the rest that it would flatten every difference.
    values = [
        value for curve in curves for _, value in (curve[1:] if len(curve) > 3 and not from_start else curve)
    ]
    return _draw(title, dict(enumerate(curves)), *_axis_limits(values)) if values else None


def of_plan(plan: dict[str, Any], legend: Sequence[str]) -> list[Chart]:
    """Charts of shares and epochs by step, and of each target's loss in the pilot."""
    if not plan["stages"]:
        return []
    steps, shares = mixture.steps_and_shares(plan)
    tops, passes = 100 * shares.cumsum(1), mixture.passes(plan)
    corners = np.repeat(steps, 2)[1:-1].tolist()
    bands, lines = {}, {}
    for at, name in enumerate(plan["sources"]):
        if shares[:, at].any():
            upper = np.repeat(tops[:, at], 2).tolist()
            lower = np.repeat((tops - 100 * shares)[:, at], 2).tolist()
            outline = zip(corners + corners[::-1], upper + lower[::-1], strict=True)
            bands[legend.index(name)] = list(outline)
            lines[legend.index(name)] = list(zip(steps, passes[:, at].tolist(), strict=True))
    charts = [
        dataclasses.replace(_draw("% of rows by step", bands, 0, 100), filled=True),
        _draw("passes by step", lines, 0, 1.06 * passes.max() or 1),
    ]
    for name, finding in plan.get("pilot", {}).get("targets", {}).items():
        if curve := finding["curve"]:
            bounds = _axis_limits([loss for _, loss in curve])
            charts.append(_draw(f"{name} in the pilot: loss by pass", {legend.index(name): curve}, *bounds))
    return charts


def _downsample(curve: dict[int, float]) -> Curve:
    """At most `_POINTS` points, each the mean of a stretch of steps."""
    points = list(curve.items())
    width = max(1, math.ceil(len(points) / _POINTS))
    stretches = (zip(*points[start : start + width], strict=True) for start in range(0, len(points), width))
    return [(statistics.fmean(steps), statistics.fmean(values)) for steps, values in stretches]


def _axis_limits(values: Sequence[float]) -> tuple[float, float]:
    margin = 0.06 * (max(values) - min(values)) or 0.01
    return min(values) - margin, max(values) + margin


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _draw(title: str, curves: dict[int, Any], low: float, high: float) -> Chart:
    last = max([1, *(step for curve in curves.values() for step, _ in curve)])

    def x(step: float) -> float:
        return round(BOX["left"] + (BOX["right"] - BOX["left"]) * step / last, 1)

    def y(value: float) -> float:
        return round(BOX["bottom"] - (BOX["bottom"] - BOX["top"]) * (value - low) / (high - low), 1)

    lines = {at: " ".join(f"{x(step)},{y(value)}" for step, value in curve) for at, curve in curves.items()}
    x_ticks = [(x(step), f"{step:,.0f}") for step in _ticks(0, last) if step == round(step)]
    return Chart(title, lines, x_ticks, [(y(value), f"{value:.5g}") for value in _ticks(low, high)])
