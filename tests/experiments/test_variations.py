import itertools
import random

import pytest

from mixtune.experiments.variations import Mix, moves
from mixtune.mixing.samplers.adaptive.steering import Finding, Run

RUN = Run({"small": 10, "large": 900, "near": 500, "far": 500, "junk": 500}, 100, 4, lambda step: 1)
EFFECTS = {"near": 0.2, "far": 0.0, "junk": -0.3}


def test_a_move_changes_the_passes_over_a_target_by_its_factor():
    named = dict(itertools.islice(moves({"small": Finding([], 2, EFFECTS)}, RUN, 1.0, 0), 3))
    start = Mix({"small": 0.2, "near": 0.6, "far": 0.2}, True)
    assert named["more of small"](start).amounts == pytest.approx({"small": 0.3, "near": 0.525, "far": 0.175})
    assert named["less of small"](start).amounts["small"] == pytest.approx(0.2 / 1.5)


@pytest.mark.parametrize("seed", range(20))
def test_moves_give_shares_and_never_bring_junk_back(seed):
    draw = random.Random(seed)
    effects = EFFECTS | {"large": 0.1}
    findings = {
        name: Finding([], draw.choice([None, 2]), effects) for name in ["small", "large"][: seed % 2 + 1]
    }
    mix = Mix(dict.fromkeys(RUN.rows, 0.2), False)
    for number, (_, move) in enumerate(
        itertools.islice(moves(findings, RUN, draw.choice([0.05, 1]), seed), 30)
    ):
        moved = move(mix)
        assert sum(moved.amounts.values()) == pytest.approx(1) and min(moved.amounts.values()) >= 0
        assert not moved.amounts.get("junk")
        mix = moved if not number or draw.random() < 0.5 else mix
