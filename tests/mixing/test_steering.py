import math
import random

import numpy as np
import pytest

from mixtune.mixing.samplers.adaptive import steering
from mixtune.mixing.samplers.adaptive.steering import Finding, Run


def cosine(steps):
    return lambda step: (1 + math.cos(math.pi * (step - 1) / steps)) / 2


def weighted_passes(stages, run, name):
    """Step by step."""
    total = 0
    for step in range(1, run.steps + 1):
        shares = next(shares for end, shares in stages if step <= end)
        total += shares.get(name, 0) * run.batch_size * run.rate(step)
    return total / run.rows[name]


def stages_of(findings, run):
    return steering.arrange(steering.amounts(findings, run), findings, run)


@pytest.mark.parametrize("turn", [1.6, 2.0, 2.6, 6])
def test_the_turn_is_found_between_the_points_or_a_little_beyond(turn):
    curve = [(0, 9), *((passes, 3 + math.log(passes / turn) ** 2) for passes in (1, 2, 3.2, 5.1))]
    assert steering.best_passes(curve) == pytest.approx(turn)


def test_a_turn_is_trusted_by_the_tokens_that_it_was_judged_on():
    curve = [(passes, 3 + (passes - 4 / 3) ** 2) for passes in (0, 1, 2)]
    assert [steering.epochs_before_overfitting(curve, tokens) for tokens in (0, 400, 10**9)] == pytest.approx(
        [3, 2, 4 / 3]
    )


def test_a_curve_without_a_turn_gives_twice_its_passes_or_one():
    assert steering.best_passes([(0, 4.0), (1, 3.5), (2, 3.2)]) == 4
    assert steering.best_passes([(0, 4.0), (1, 3.5), (2, 3.2), (4, 2.901)]) == pytest.approx(8)
    assert steering.best_passes([(0, 4.0), (1, 4.5), (2, 4.7)]) == 1


@pytest.mark.parametrize("seed", range(40))
def test_no_target_passes_its_turn_and_the_stages_give_each_source_its_amount(seed):
    draw = random.Random(seed)
    steps, names = draw.choice([7, 60, 2500]), ["a", "b", "c"][: draw.randint(1, 3)]
    rows = {name: draw.choice([3, 40, 900]) for name in names} | {"near": 500, "far": 500, "junk": 500}
    run = Run(rows, steps, draw.choice([2, 16]), draw.choice([cosine(steps), lambda step: 1]))
    effects = {"near": 0.2, "far": -0.1, "junk": -0.9}
    findings = {name: Finding([], draw.choice([1, draw.uniform(1, 6)]), effects) for name in names}
    amounts, stages = steering.amounts(findings, run), stages_of(findings, run)
    assert stages[-1][0] == steps and amounts.keys() == {*names, "near"}
    assert all(sum(shares.values()) == pytest.approx(1) for _, shares in stages)
    assert len(stages) == 1 or stages[0][1] == {"near": 1}
    total = sum(run.rate(step) for step in range(1, steps + 1)) * run.batch_size
    for name, amount in amounts.items():
        made = weighted_passes(stages, run, name)
        assert made == pytest.approx(amount * total / rows[name], rel=0.02)
        assert name == "near" or made <= 1.01 * findings[name].passes


@pytest.mark.parametrize(("rows", "turn"), [(10, 2), (60, 4), (150, 9)])
def test_a_small_and_a_large_target_share_the_run_as_a_grid_search_would(rows, turn):
    run = Run({"small": rows, "large": 5000, "other": 5000}, 100, 4, lambda step: 1)
    findings = {"small": Finding([], turn, {}), "large": Finding([], None, {})}
    small = np.linspace(rows, 399, 10_000)
    losses = np.log(small / rows / turn) ** 2 / (2 * math.log(turn)) - np.log(400 - small)
    share = small[losses.argmin()] / 400
    assert stages_of(findings, run) == [(100, pytest.approx({"small": share, "large": 1 - share}, abs=1e-3))]


def test_a_target_that_is_only_evaluated_gets_the_sources_that_helped_it():
    run = Run({"near": 50, "far": 50}, 100, 4, lambda step: 1)
    assert stages_of({"test": Finding([], None, {"near": 0.3, "far": -0.1})}, run) == [(100, {"near": 1})]


@pytest.mark.parametrize(
    ("far", "rows"),
    [(900, {"tiny": 20, "near": 100, "far": 280}), (40, {"tiny": 40, "near": 200, "far": 160})],
)
def test_a_helper_is_repeated_more_than_twice_only_when_all_are(far, rows):
    run = Run({"tiny": 10, "near": 50, "far": far, "worst": 20}, 100, 4, lambda step: 1)
    findings = {"test": Finding([], None, {"tiny": 0.9, "near": 0.2, "far": 0.01, "worst": -0.1})}
    assert steering.amounts(findings, run) == pytest.approx({name: n / 400 for name, n in rows.items()})


@pytest.mark.parametrize(("loss", "helper"), [(8.2, "near"), (5.0, "shuffled")])
def test_a_source_with_the_loss_of_noise_is_no_helper_whatever_its_trial_says(loss, helper):
    losses = {"test": 4.4, "near": 4.5, "far": 3.3, "shuffled": loss}
    findings = {"test": Finding([], None, {"near": 0.1, "far": 0.0, "shuffled": 0.3}, losses)}
    assert list(steering.helpers(findings, Run(dict.fromkeys(losses, 9), 9, 4, cosine(9)))) == [helper]
