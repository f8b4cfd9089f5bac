import random
import statistics

import pytest
from scipy.stats import binomtest, ttest_rel
from written_runs import add_predictions, finished_run, make_config

from mixtune.config.tasks import Report
from mixtune.report import comparison, pairs, tables
from mixtune.report.runs import find_runs


@pytest.mark.parametrize("seed", range(10))
def test_the_tests_are_scipys(seed):
    draw = random.Random(seed)
    first, second = ({str(at): draw.random() for at in range(30)} for _ in range(2))
    assert pairs.compare(first, second).p == pytest.approx(
        ttest_rel([*first.values()], [*second.values()]).pvalue
    )
    first, second = ({at: value < 0.5 for at, value in each.items()} for each in (first, second))
    wins = [first[at] for at in first if first[at] != second[at]]
    assert pairs.compare(first, second).p == pytest.approx(binomtest(sum(wins), len(wins)).pvalue)
    assert pairs.compare(first, first) == (30, 1)


def verdict(root, *wrong, label="x"):
    """Of one run for each set of wrong records, among 200. The last run's labels are `label`."""
    for index, own in enumerate(wrong, 1):
        name = label if index == len(wrong) else "x"
        lines = [{"id": at, "label": name, "output": "x", "correct": at not in own} for at in range(200)]
        folder = finished_run(root / str(index), make_config(train={"lr": index / 10}))
        add_predictions(folder, lines, statistics.fmean(line["correct"] for line in lines))
    found = comparison.compare(find_runs([root]), Report(metric="predictions/accuracy"))
    return " ".join(tables.verdict(found)), [
        row[header.index("against best")]
        for header, rows in [tables.ranking(found)]
        for row in rows[: len(wrong)]
    ]


def test_one_seed_tells_a_steady_lead_from_a_larger_one_that_is_noise(tmp_path):
    text, gaps = verdict(tmp_path, range(60), range(68), range(50, 120))
    assert gaps == ["best", "-0.0400", "-0.0500 within noise"]
    assert "On the same 200 records" in text and "One seed cannot" not in text
    assert "differs beyond noise from that of train.lr=0.2 (p = 0.0078)" in text
    assert "is within noise of that of train.lr=0.3" in text


def test_other_records_with_the_same_ids_are_not_paired(tmp_path):
    text, gaps = verdict(tmp_path, range(60), range(61), label="y")
    assert gaps == ["best", "-0.0050"] and "On the same" not in text and "One seed cannot" in text
