import re

import numpy as np
import pytest

from mixtune.config import keys
from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.errors import UserError
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.samplers import Size

ROWS = {"web": 900, "maths": 90, "poems": 10}
EVEN = {"kind": "temperature", "alpha": 0}


def plan(caps, rows=ROWS, train=None, **sampler):
    sources = {name: {"path": __file__, "max_epochs": caps.get(name)} for name in rows}
    train = {"batch_size": 10, **(train or {"steps": 90})}
    config = Config.from_dict(
        {"mixture": {"sources": sources}, "sampler": sampler, "train": train, "model": {"name": "unused"}}
    )
    keys.check(config)
    sizes = {name: Size(count, count, count) for name, count in rows.items()}
    return make_schedule(config.sampler, config.mixture, config.train, config.seed, sizes)


def staged(*stages):
    ends = np.linspace(0, 1, len(stages) + 1)[1:].tolist()
    return {
        "kind": "staged",
        "stages": [{"until": u, "weights": w} for u, w in zip(ends, stages, strict=True)],
    }


@pytest.mark.parametrize(
    ("caps", "sampler", "expected"),
    [
        ({"poems": 2}, EVEN, (440, 440, 20)),
        ({"poems": 2, "maths": 4}, EVEN, (520, 360, 20)),  # maths is within its cap until poems is cut.
        ({"web": 0.5}, {"kind": "proportional"}, (450, 405, 45)),
        ({"poems": 2}, {"kind": "unimax"}, (520, 360, 20)),
        ({"poems": 9}, {"kind": "unimax"}, (500, 360, 40)),
        ({"poems": 2}, EVEN | {"batching": "homogeneous"}, (440, 440, 20)),
    ],
)
def test_the_others_make_up_for_a_capped_source(caps, sampler, expected):
    assert tuple(plan(caps, **sampler).counts(90).values()) == expected


def test_a_cap_that_is_not_reached_changes_no_batch():
    assert plan({"maths": 50}, kind="temperature") == plan({}, kind="temperature")


def test_capped_passes_keep_the_shape_of_the_stages():
    schedule = plan({"poems": 4}, **staged({"web": 9, "poems": 1}, {"web": 7, "poems": 3}))
    assert [schedule.counts(step)["poems"] for step in (45, 90)] == [10, 40]


def test_a_stage_with_only_a_capped_source_is_served_first():
    schedule = plan({"maths": 5.5}, **staged({"web": 1, "maths": 1}, {"maths": 1}))
    assert [schedule.counts(step)["maths"] for step in (45, 90)] == [45, 495]


@pytest.mark.parametrize("batching", ["mixed", "homogeneous"])
def test_no_cap_is_ever_passed(batching):
    rng = np.random.default_rng(0)
    for _ in range(100):
        rows = {f"s{index}": int(rng.integers(20, 200)) for index in range(rng.integers(2, 8))}
        caps = {name: float(rng.choice([0.5, 1, 2.5])) for name in list(rows)[1:]}
        stages = [
            {name: float(rng.random()) for name in rows if name == "s0" or rng.random() < 0.7}
            for _ in range(rng.integers(1, 6))
        ]
        steps = int(rng.integers(10, 200))
        schedule = plan(caps, rows, {"steps": steps}, batching=batching, **staged(*stages))
        drawn = np.bincount(schedule.span(1, steps)[0].ravel(), minlength=len(rows))
        assert all(
            count <= caps.get(name, np.inf) * rows[name] for name, count in zip(rows, drawn, strict=True)
        )
        for stage, given in zip(schedule.stages, stages, strict=True):
            assert {name for name, share in stage["shares"].items() if share} <= given.keys()


def test_a_source_capped_below_one_pass_is_used_up_at_its_cap():
    schedule = plan({"web": 0.1}, train={"until": "all_exhausted"}, **EVEN)
    assert schedule.counts(schedule.steps) == {"web": 90, "maths": 90, "poems": 90}


@pytest.mark.parametrize(
    ("caps", "sampler", "message"),
    [
        ({"poems": 0.01}, {}, "mixture.sources.poems.max_epochs=0.01 allows no draw"),
        (
            dict.fromkeys(ROWS, 0.5),
            {},
            "with 2 more limit(s) cannot fill train.steps=90: the sources give at most 50",
        ),
        (
            {"poems": 2},
            staged({"web": 1}, {"poems": 1}),
            "poems.max_epochs=2 cannot fill the stage that ends",
        ),
    ],
)
def test_refusals(caps, sampler, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan(caps, **sampler)


def test_shares_can_follow_supervised_tokens_and_a_cap_needs_no_new_tokens(tiny_model, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"short": "yes", "long": "the work shall mean any form of this"}\n')
    source = {"path": str(tmp_path / "a.jsonl")}
    values = {
        "mixture": {
            "sources": {
                "terse": source | {"prompt": "{long}", "response": "{short}"},
                "wordy": source | {"prompt": "{short}", "response": "{long}"},
            }
        },
        "sampler": {"kind": "proportional", "size_by": "supervised_tokens"},
        "train": {"steps": 10, "batch_size": 8},
        "model": {"name": str(tiny_model)},
        "cache_dir": str(tmp_path / "cache"),
    }
    config = Config.from_dict(values)
    sources = prepare(config)
    terse, wordy = (int(each.train.gather(np.array([0])).supervised.sum()) for each in sources.values())
    shares = make_schedule(config.sampler, config.mixture, config.train, 0, sources).shares
    assert shares["terse"] == pytest.approx(terse / (terse + wordy)) and terse < wordy
    config.mixture.sources["terse"].max_epochs = 3
    assert prepare(config)["terse"].cached
