import math
import random

import pytest

from mixtune.mixing import steering
from mixtune.mixing.steering import Finding, Run


def cosine(steps):
    return lambda step: (1 + math.cos(math.pi * (step - 1) / steps)) / 2


def weighted_passes(stages, run, name):
    """Step by step."""
    total = 0
    for step in range(1, run.steps + 1):
        shares = next(shares for end, shares in stages if step <= end)
        total += shares.get(name, 0) * run.batch_size * run.rate(step)
    return total / run.rows[name]


@pytest.mark.parametrize("turn", [1.3, 2.0, 2.6])
def test_the_turn_of_a_parabola_is_found_between_the_points(turn):
    curve = [(passes, 3 + 0.1 * (passes - turn) ** 2) for passes in (0, 1, 2, 3, 4)]
    assert steering.best_passes(curve) == pytest.approx(turn)


def test_a_curve_without_a_turn_gives_a_limit_beyond_it_or_before_it():
    assert steering.best_passes([(0, 4.0), (1, 3.5), (2, 3.2)]) == 4
    assert steering.best_passes([(0, 4.0), (1, 4.5), (2, 4.7)]) == 0.5


@pytest.mark.parametrize("seed", range(40))
def test_no_target_passes_its_limit_and_others_only_fill_what_is_left(seed):
    draw = random.Random(seed)
    steps, names = draw.choice([7, 60, 2500]), ["a", "b", "c"][: draw.randint(1, 3)]
    rows = {name: draw.choice([3, 40, 900]) for name in names} | {"near": 500, "far": 500, "junk": 500}
    run = Run(rows, steps, draw.choice([2, 16]), draw.choice([cosine(steps), lambda step: 1]))
    effects = {"near": 0.2, "far": -0.1, "junk": -0.9}
    findings = {name: Finding([], draw.uniform(0.5, 6), effects) for name in names}
    stages = steering.stages(findings, run)
    assert stages[-1][0] == steps
    assert all(sum(shares.values()) == pytest.approx(1) for _, shares in stages)
    assert not any(shares.get("junk") for _, shares in stages)
    made = {name: weighted_passes(stages, run, name) for name in names}
    assert all(made[name] <= 1.01 * findings[name].passes for name in names)
    if any(shares.get("near") for _, shares in stages):
        assert made == pytest.approx({name: findings[name].passes for name in names}, rel=0.01)


def test_a_large_target_takes_what_a_small_one_cannot_use():
    run = Run({"small": 10, "large": 5000, "other": 5000}, 100, 4, lambda step: 1)
    findings = {"small": Finding([], 2, {}), "large": Finding([], None, {})}
    assert steering.stages(findings, run) == [(100, pytest.approx({"small": 0.05, "large": 0.95}))]


def test_a_target_that_is_only_evaluated_gets_the_sources_that_helped_it():
    run = Run({"near": 50, "far": 50}, 100, 4, lambda step: 1)
    assert steering.stages({"test": Finding([], None, {"near": 0.3, "far": -0.1})}, run) == [(100, {"near": 1})]
