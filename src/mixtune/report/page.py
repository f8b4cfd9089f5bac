"""A comparison as one HTML page, with no script and nothing to fetch."""

import itertools
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixtune.report import charts, mixture, tables, trail
from mixtune.report.comparison import Comparison
from mixtune.report.groups import Group
from mixtune.report.runs import OF_REPLIES
from mixtune.report.writing import filled
from mixtune.runs import replies
from mixtune.runs.text import as_text

# Curves of more groups than there are colours could not be told apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7a5195", "#8c8c8c")
_SOURCE_COLOURS = ("#4c78a8", "#72b7b2", "#eeca3b", "#f58518", "#b279a2", "#54a24b", "#ff9da6", "#9d755d")
_PREDICTIONS = 10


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


def _replies(group: Group) -> list[dict[str, Any]]:
    """For each source, the best and the worst reply of the first group that was kept, and of the last."""
    first: dict[str, list[dict[str, Any]]] = {}
    last: dict[str, list[dict[str, Any]]] = {}
    lines = replies.read(group.runs[0].folder.replies_file)
    for (_, source), same in itertools.groupby(lines, lambda line: (line["step"], line["source"])):
        ranked = sorted(same, key=lambda line: -(line.get("advantage") or 0))
        last[source] = [ranked[0], ranked[-1]]
        first.setdefault(source, last[source])
    return [x for name in first for x in first[name] + (last[name] if last[name] is not first[name] else [])]


def render(comparison: Comparison, title: str, notes: Sequence[str]) -> str:
    shown, sources = comparison.groups[: len(_COLOURS)], comparison.sources
    titles = {"eval/loss": "eval/loss"} | {f"eval/loss/{name}": name for name in sources}
    titles |= {f"eval/kl/{name}": f"{name}: KL from its teacher" for name in sources}
    titles["loss"] = "training loss"
    rewarded = [name for name in sources if any(group.curve(f"length/{name}") for group in shown)]
    sampled = {
        prefix + name: f"{name}: {prefix.replace('eval/', 'held-out ').replace('_', ' ')[:-1]}"
        for name in rewarded
        for prefix in ("eval/reward/", *OF_REPLIES)
    }
    for name in rewarded:
        if any(group.curve(f"eval/reward/{name}") for group in shown):
            del titles[f"eval/loss/{name}"]
    rewards = [charts.losses(name, [x.curve(key) for x in shown], True) for key, name in sampled.items()]
    curves = [charts.losses(name, [group.curve(key) for group in shown]) for key, name in titles.items()]
    header, rows = tables.ranking(comparison)
    return filled(
        Path(__file__).with_name("page.html"),
        title=title,
        comparison=comparison,
        notes=notes,
        header=header,
        rows=rows,
        shown=shown,
        colours=_COLOURS,
        source_colours=_SOURCE_COLOURS,
        box=charts.BOX,
        charts=[chart for chart in curves if chart],
        rewards=[chart for chart in rewards if chart],
        replies=[_replies(group) for group in shown],
        plans=[charts.of_plan(group.runs[0].plan, sources) for group in shown],
        findings=[mixture.findings(group.runs[0].plan) for group in shown],
        trails=[trail.of_run(group.runs[0].folder) for group in shown],
        sources=sources,
        shares=[_shares(group, sources) for group in comparison.groups],
        predictions=_predictions(shown),
        trouble=[tables.trouble(run) for run in comparison.unfinished],
        join=shlex.join,
    )
