"""A comparison as the ranked table, and its verdict in words."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from mixtune.config.training import UNSEEN
from mixtune.report import groups
from mixtune.report.comparison import SIGNIFICANCE, Comparison
from mixtune.report.groups import Group
from mixtune.report.runs import Run
from mixtune.runs import benchmarks, settings

_MAX_SOURCE_COLUMNS = 6
_MAX_CELL = 48
_SCORES = ("/accuracy", "/exact_match", "/majority_accuracy", "/pass_at_1", "/chrf", "/bleu", "/rougeL")
_NOTICEABLE = 0.01  # The relative rise in a loss that counts as forgetting.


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
    if comparison.rank(group) == 1:
        return "best" if len(comparison.best) == 1 else "tied for best"
    differs = comparison.differs_from_best(group)
    if differs is None and (paired := comparison.paired(group, comparison.metric)):
        differs = paired.p < SIGNIFICANCE
    noise = " within noise" if differs is False else ""
    return f"{'-' if gap < 0 else '+'}{number(abs(gap))}{noise}"


def _cell(value: Any) -> str:
    text = settings.short_value(value)
    # Long values are mostly paths, which differ at the end. The CSV has them whole.
    return text if len(text) <= _MAX_CELL else f"...{text[3 - _MAX_CELL :]}"


def _scores(comparison: Comparison) -> list[str]:
    """The metrics of inferences and benchmarks that have a column. The CSV has all."""
    scores = [name for name in comparison.metrics if name.endswith(_SCORES)]
    standard = [name for name in comparison.metrics if name.startswith(f"{benchmarks.NAME}/")]
    standard = [name for name in standard if not name.endswith(("_stderr", "/seen", UNSEEN))]
    scores = [name for name in scores if name not in standard] + standard[:_MAX_SOURCE_COLUMNS]
    # What was scored before training has a row of its own.
    return [comparison.honest(name) for name in scores if not name.partition("/")[0].endswith("_before")]


def leaks(comparison: Comparison) -> list[str]:
    """A sentence for each set of records of which some training saw any."""
    lines = []
    for name in comparison.metrics:
        where = name.removesuffix("/seen")
        if where != name and not where.endswith("_before") and (most := comparison.most_seen(where)):
            flattered = comparison.metric.startswith(f"{where}/") and not comparison.metric.endswith(UNSEEN)
            lines.append(
                f"Training saw up to {most:,} of the records of {where}, which a score that ends in {UNSEEN} "
                f"leaves out{f', and {comparison.metric} does not' if flattered else ''}."
            )
    return lines


def ranking(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """The header, one row a group, and then the baselines."""
    losses = [name for name in comparison.metrics if name.startswith("eval/loss")]
    others = losses[: 1 if len(losses) > _MAX_SOURCE_COLUMNS + 1 else None] + _scores(comparison)
    others = [name for name in others if name != comparison.metric]
    keys = map(settings.short_key, comparison.groups[0].varied)
    header = ["#", *keys, "seeds", comparison.metric, "against best"]
    rows = [
        [
            str(comparison.rank(group)),
            *map(_cell, group.varied.values()),
            str(len({run.seed for run in group.runs})),
            mean_and_spread(group.values(comparison.metric)),
            _gap(comparison, group),
            *(number(group.mean(name)) for name in others),
        ]
        for group in comparison.groups
    ]
    for baseline, metrics in groups.baselines(comparison.groups).items():
        first, *rest = (number(metrics.get(name, math.nan)) for name in (comparison.metric, *others))
        if {first, *rest} != {"-"}:
            # Its name takes the first column that describes a group, as those of a group do.
            rows.append(["", _cell(baseline), *[""] * (len(header) - 4), first, "", *rest])
    return header + [name.removeprefix("eval/loss/") for name in others], rows


def verdict(comparison: Comparison) -> list[str]:
    """What the table does and does not show, a sentence each."""
    metric, best = comparison.metric, comparison.best
    others = [group for group in comparison.groups[len(best) :] if group.values(metric)]
    if len(best) + len(others) == 1:
        return []
    end, names = "Lowest" if comparison.minimise else "Highest", "; ".join(group.name for group in best)
    if not others:
        lines = [f"A tie: all {len(best)} have the same {metric}."]
    elif len(best) > 1:
        lines = [f"{end} {metric}, in a tie: {names}."]
    else:
        lines = [f"{end} {metric}: {names}."]
    whose = "Its" if len(best) == 1 else "Their"
    answers = [comparison.differs_from_best(group) for group in others]
    if close := answers.count(False):
        which = "every other" if close == len(others) else f"{close} of the {len(others)} others"
        lines.append(f"{whose} lead over {which} is within the noise of seeds.")
    unseeded = [group for group, answer in zip(others, answers, strict=True) if answer is None]
    if not all(comparison.paired(group, metric) for group in unseeded):
        lines.append("One seed cannot tell a difference from noise: add seed=0,1,2 to the sweep.")
    if answers and all(answers):
        lines.append(f"{whose} lead over every other is beyond the noise of seeds.")
    if metric.startswith("eval/loss") and len({run.evaluated_on() for run in comparison.runs}) > 1:
        lines.append(
            "These runs were not all evaluated on the same held-out tokens (their sources, holdouts, row "
            f"length or tokenizer differ), so {metric} is not comparable between them."
        )
    return lines + _paired(comparison)


def _listed(names: list[str], separator: str) -> str:
    shown = [*names[:_MAX_SOURCE_COLUMNS], "..."] if len(names) > _MAX_SOURCE_COLUMNS else names
    return separator.join(shown)


def _paired(comparison: Comparison) -> list[str]:
    lines, (first, *others) = [], comparison.groups
    for metric in dict.fromkeys([comparison.metric, *_scores(comparison)]):
        tests = [(group, paired) for group in others if (paired := comparison.paired(group, metric))]
        for is_beyond in (True, False):
            names = [
                f"{group.name} (p = {paired.p:.2g})"
                for group, paired in tests
                if (paired.p < SIGNIFICANCE) is is_beyond
            ]
            if names:
                listed = _listed(names, "; ")
                lines.append(
                    f"On the same {tests[0][1].records:,} records, the {metric} of {first.name} "
                    f"{'differs beyond noise from' if is_beyond else 'is within noise of'} that of {listed}."
                )
    return [*lines, "Such pairs compare these models. Another seed's may differ more."] if lines else []


def forgetting(comparison: Comparison) -> list[str]:
    """The held-out losses that the best group has made worse."""
    group = comparison.groups[0]
    risen = [
        f"{name.removeprefix('eval/loss/')} ({number(value)} to {number(group.mean(name))})"
        for name, value in groups.before_training(group.runs).items()
        if name.startswith("eval/loss/") and group.mean(name) > value * (1 + _NOTICEABLE)
    ]
    if not risen:
        return []
    return [
        f"Under {group.name}, the held-out loss is higher than before training on {_listed(risen, ', ')}."
    ]


def trouble(run: Run) -> str:
    return _status(run.folder.path.name, run.summary)


def missing_stages(comparison: Comparison) -> list[str]:
    """What the ranked runs have not finished."""
    lines = []
    for run in comparison.runs:
        stages = run.summary.get("stages") or {"its last command": run.summary}
        for name, stage in stages.items():
            if stage["status"] != "finished":
                lines.append(f"{run.folder.path.name} is ranked without {_status(name, stage)}")
    return lines


def _status(name: str, stage: dict[str, Any]) -> str:
    status = f"{name}: {stage['status']}"
    if stage["status"] != "failed" or not (stage.get("error") or "").strip():
        return status
    # A traceback gives its cause last.
    first, *rest = stage["error"].strip().splitlines()
    return f"{status} ({' '.join([first, *rest[-1:]])})"
