"""Rank groups of runs, and tell a difference from the noise of seeds."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from mixtune import console
from mixtune.config.tasks import Report
from mixtune.config.training import UNSEEN
from mixtune.errors import UserError, suggest
from mixtune.report import pairs
from mixtune.report.groups import Group, group_runs
from mixtune.report.runs import Run

SIGNIFICANCE = 0.05


def differ(first: Sequence[float], second: Sequence[float]) -> bool | None:
    """Whether two means differ by more than seeds explain (Welch's t-test). None if that cannot be told."""
    if min(len(first), len(second)) < 2 or not all(map(math.isfinite, [*first, *second])):
        return None
    # The tests hold this to scipy.stats.ttest_ind, whose import takes five times as long.
    from scipy.special import stdtr

    gap = abs(statistics.fmean(first) - statistics.fmean(second))
    a, b = (statistics.variance(values) / len(values) for values in (first, second))
    if a + b == 0:
        return gap > 0
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1))
    return bool(2 * stdtr(freedom, -gap / math.sqrt(a + b)) < SIGNIFICANCE)


@dataclasses.dataclass
class Comparison:
    metric: str
    minimise: bool
    groups: list[Group]  # The best first.
    unfinished: list[Run]
    _records: dict[tuple[int, str], pairs.Values | None] = dataclasses.field(default_factory=dict)

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.sources))

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys([self.metric, *(name for run in self.runs for name in run.metrics)]))

    @property
    def best(self) -> list[Group]:
        """The first group, and those that tie with it."""
        first, *others = self.groups
        return [first, *(group for group in others if self.ties(group, first))]

    def most_seen(self, where: str) -> int:
        """Of the records of that inference or benchmark, by any one training."""
        return int(max(run.metrics.get(f"{where}/seen", 0) for run in self.runs))

    def honest(self, metric: str) -> str:
        """The score without the records that training saw, if it saw any."""
        is_split = self.most_seen(metric.rpartition("/")[0]) and metric + UNSEEN in self.metrics
        return metric + UNSEEN if is_split else metric

    def ties(self, group: Group, other: Group) -> bool:
        # The mean of the same values can differ in its last digit with their number.
        return math.isclose(group.mean(self.metric), other.mean(self.metric), rel_tol=1e-14)

    def rank(self, group: Group) -> int:
        """From 1. Groups that tie share the first of their places."""
        return next(at for at, best in enumerate(self.groups, 1) if best is group or self.ties(group, best))

    def differs_from_best(self, group: Group) -> bool | None:
        """None if that cannot be told for some group that is best."""
        answers = [differ(other.values(self.metric), group.values(self.metric)) for other in self.best]
        return None if None in answers else all(answers)

    def paired(self, group: Group, metric: str) -> pairs.Paired | None:
        """A paired test of `group` against the first group, on the records that both scored."""
        for side in (self.groups[0], group):
            if (id(side), metric) not in self._records:
                self._records[id(side), metric] = pairs.of_group(side, metric)
        return pairs.compare(self._records[id(self.groups[0]), metric], self._records[id(group), metric])


def compare(runs: Sequence[Run], report: Report) -> Comparison:
    finished = [run for run in runs if run.has_results and run.config]
    if not finished:
        raise UserError(f"none of the {len(runs)} runs has finished, so there is nothing to compare.")
    report = _with_known_metric(report, finished)
    groups = group_runs(finished)

    def rank(group: Group) -> float:
        mean = group.mean(report.metric)
        return math.inf if math.isnan(mean) else mean if report.minimise else -mean

    unfinished = [run for run in runs if run not in finished]
    return Comparison(report.metric, report.minimise, sorted(groups, key=rank), unfinished)


def _with_known_metric(report: Report, runs: list[Run]) -> Report:
    known = [name for run in runs for name in run.metrics]
    if report.metric in known:
        return report
    if report.metric != Report().metric:
        hint = suggest(report.metric, dict.fromkeys(known))
        raise UserError(f"report.metric: no run has '{report.metric}'. {hint}")
    # Runs with no holdout, or that only infer, still deserve a table.
    for other in [*(name for name in known if name.endswith("/accuracy")), "loss", *known]:
        if other in known:
            has_seen = any(run.metrics.get(f"{other.rpartition('/')[0]}/seen") for run in runs)
            other += UNSEEN if has_seen and other + UNSEEN in known else ""
            console.notice(f"no run has {report.metric}, so {other} ranks them. Choose with report.metric.")
            return dataclasses.replace(report, metric=other)
    return report
