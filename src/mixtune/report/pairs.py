"""Tell a difference from noise by the records that two groups of runs both scored."""

import json
import math
import statistics
import sys
from typing import Any, NamedTuple

from mixtune.config.training import UNSEEN
from mixtune.report.groups import Group
from mixtune.report.runs import Run
from mixtune.runs import benchmarks, stored
from mixtune.scoring.totals import pass_at

Values = dict[str, float]  # By what identifies a record.


class Paired(NamedTuple):
    records: int
    p: float  # The p-value.


def of_run(run: Run, metric: str) -> Values | None:
    """Each record's value of `metric`, if that is a mean over records."""
    where, _, name = metric.rpartition("/")
    file = run.folder.predictions_files().get(where)
    source = run.summary["inference"].get(where, {}).get("data")
    if where.startswith(f"{benchmarks.NAME}/"):
        file = benchmarks.records_file(run.folder.path, where.partition("/")[2])
    if metric not in run.metrics or not (file and file.is_file()):
        return None
    values = {
        # Ids are often positions, which say nothing by themselves.
        json.dumps([line["id"], line.get("hash", line.get("label", source))]): value
        for line in stored.predictions(file, sys.maxsize)
        if "chose_step" not in line and not ("seen" in line and name.endswith(UNSEEN))
        if (value := _value(line, name.removesuffix(UNSEEN))) is not None
    }
    return values if values and math.isclose(statistics.fmean(values.values()), run.metrics[metric]) else None


def _value(line: dict[str, Any], name: str) -> float | None:
    if name in (scores := line.get("scores") or {}):
        return scores[name]
    if name.startswith("pass_at_") and name[8:].isdigit() and "answers" in line:
        return pass_at(int(name[8:]), len(line["answers"]), line["times_correct"])
    if name in ("accuracy", "majority_accuracy", "exact_match"):
        return line.get("majority_correct" if name == "majority_accuracy" else "correct")
    return 0.0 if "error" in line else None


def of_group(group: Group, metric: str) -> Values | None:
    """The mean over its runs, if all scored the same records."""
    first, *others = by_run = [of_run(run, metric) or {} for run in group.runs]
    if not first or any(other.keys() != first.keys() for other in others):
        return None
    return {record: statistics.fmean(values[record] for values in by_run) for record in first}


def compare(first: Values | None, second: Values | None) -> Paired | None:
    """McNemar's exact test for right or wrong, else the paired t-test. None if the records differ."""
    if not (first and second and first.keys() == second.keys() and len(first) > 1):
        return None
    from scipy.special import bdtr, stdtr

    gaps = [first[record] - second[record] for record in first]
    if set(gaps) <= {-1, 0, 1}:
        wins, losses = gaps.count(1), gaps.count(-1)
        return Paired(len(gaps), min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5))))
    error = statistics.stdev(gaps) / math.sqrt(len(gaps))
    t = abs(statistics.fmean(gaps)) / error if error else math.inf
    return Paired(len(gaps), 2 * float(stdtr(len(gaps) - 1, -t)))
