import re

import numpy as np
import pytest

from mixtune.config import keys
from mixtune.config.compose import compose
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.samplers import Size
from mixtune.mixing.shares import temperature

SIZES = {"web": Size(100, 81_000, 900), "maths": Size(400, 9_000, 90), "poems": Size(25, 1_000, 10)}


def plan(sizes=SIZES, weights=None, train=None, own_stages=(), **sampler):
    sources = {name: {"path": __file__, "weight": (weights or {}).get(name)} for name in sizes}
    values = {
        "mixture": {"sources": sources, "stages": list(own_stages)},
        "sampler": sampler,
        "train": {"batch_size": 10, "epochs": 1, **(train or {})},
    }
    config = Config.from_dict(values | {"model": {"name": "unused"}})
    keys.check(config)
    return make_schedule(config.sampler, config.mixture, config.train, config.seed, sizes)


def shares_of(*weights):
    return pytest.approx({name: weight / sum(weights) for name, weight in zip(SIZES, weights, strict=True)})


def capped(sizes, most):
    return {name: min(size, most) for name, size in sizes.items()}


def echo(sizes, answer):
    return answer


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (900, 90, 10)),
        ({"weights": {"web": 3, "maths": 0.5}}, (3, 0.5, 1)),
        ({"weights": {"poems": 0}}, (1, 1, 0)),
        ({"weights": dict.fromkeys(SIZES, 1e308)}, (1, 1, 1)),
        ({"kind": "proportional"}, (81, 9, 1)),
        ({"kind": "proportional", "size_by": "examples", "weights": {"poems": 2}}, (100, 400, 50)),
        ({"kind": "temperature"}, (9, 3, 1)),
        ({"kind": "temperature", "size_by": "examples"}, (10, 20, 5)),
        ({"kind": "temperature", "alpha": 0, "weights": {"web": 0}}, (0, 1, 1)),
        ({"kind": "temperature", "alpha": 1, "weights": {"maths": 3}}, (81, 27, 1)),
        ({"kind": "unimax"}, (600, 360, 40)),
        ({"kind": "unimax", "max_epochs": 100}, (333, 334, 333)),
        ({"kind": "unimax", "weights": {"web": 5, "poems": 9}}, (800, 160, 40)),
        ({"_target_": f"{__name__}.capped", "args": {"most": 5000}, "weights": {"maths": 2}}, (5, 10, 1)),
    ],
)
def test_shares(settings, expected):
    assert plan(**settings).shares == shares_of(*expected)


def test_without_weights_an_epoch_shows_every_row_once_and_the_plan_says_so():
    schedule = plan()
    assert schedule.epochs == {"web": 1, "maths": 1, "poems": 1}
    assert "follow size" in schedule.notes[0]
    assert plan(weights=dict.fromkeys(SIZES, 1)).notes == []


def test_unimax_gives_the_figures_of_the_unimax_sampling_package():
    rows = [179955884499, 184595788282, 42541080893, 10027573389, 549707867]
    sizes = {str(size): Size(size, size, size) for size in rows}
    schedule = plan(sizes, kind="unimax", max_epochs=4, train={"steps": 250 * 10**6, "batch_size": 1000})
    shares = [round(share, 6) for share in schedule.shares.values()]
    assert shares == [0.276921, 0.276921, 0.276921, 0.160441, 0.008795]


@pytest.mark.parametrize("batching", ["mixed", "homogeneous"])
def test_unimax_never_passes_max_epochs_and_is_otherwise_equal(batching):
    rng = np.random.default_rng(0)
    draw = 10 if batching == "homogeneous" else 1
    for _ in range(100):
        rows = rng.integers(20, 400, rng.integers(1, 20))
        most = float(rng.choice([0.5, 1, 2.5, 4]))
        steps = int(rng.integers(1, (rows * most // 10).sum() + 1))
        sizes = {f"s{index}": Size(1, 1, size) for index, size in enumerate(rows.tolist())}
        schedule = plan(sizes, kind="unimax", max_epochs=most, batching=batching, train={"steps": steps})
        drawn = np.array(list(schedule.counts(steps).values()))
        assert drawn.sum() == steps * 10 and (drawn <= most * rows).all()
        assert (drawn[drawn + draw <= most * rows] >= drawn.max() - draw).all()


def test_unimax_drops_the_last_partial_batch_rather_than_pass_max_epochs():
    schedule = plan(kind="unimax", max_epochs=1, train={"batch_size": 64})
    assert schedule.steps == 15 and "last whole batch" in schedule.notes[0]


def test_stages_change_the_weights_at_their_point_of_the_run():
    stages = [{"until": 0.8, "weights": {"web": 9, "maths": 1}}, {"weights": {"maths": 1, "poems": 1}}]
    schedule = plan(kind="staged", stages=stages, weights={"poems": 4})
    assert schedule.counts(80) == {"web": 720, "maths": 80, "poems": 0}
    assert schedule.counts(100) == {"web": 720, "maths": 120, "poems": 160}
    assert schedule.stages == [
        {"last_step": 80, "shares": shares_of(9, 1, 0)},
        {"last_step": 100, "shares": shares_of(0, 1, 4)},
    ]
    assert schedule.shares == shares_of(720, 120, 160)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 100),
        ({"train": {"epochs": 1.1}}, 110),
        ({"train": {"batch_size": 64}}, 16),
        ({"train": {"epochs": 1e-9}}, 1),
        ({"weights": {"web": 0}}, 10),
        ({"train": {"steps": 7, "epochs": 3, "until": "all_exhausted"}}, 7),
        ({"kind": "staged", "stages": [{"weights": {"maths": 1}}]}, 9),
    ],
)
def test_the_length_of_a_run(settings, steps):
    assert plan(**settings).steps == steps


@pytest.mark.parametrize("batching", ["mixed", "homogeneous"])
@pytest.mark.parametrize(("until", "enough"), [("first_exhausted", any), ("all_exhausted", all)])
@pytest.mark.parametrize(
    "settings",
    [
        {"weights": {"web": 2, "poems": 0}},
        {"kind": "temperature"},
        {"kind": "unimax"},
        {
            "kind": "staged",
            "stages": [{"until": 0.5, "weights": {"web": 1}}, {"weights": dict.fromkeys(SIZES, 1)}],
        },
    ],
)
def test_a_run_can_last_until_sources_are_used_up(settings, until, enough, batching):
    def used_up(schedule):
        seen = {
            pair for step in range(schedule.steps) for pair in zip(*schedule.batch(step + 1), strict=True)
        }
        counts = np.bincount([source for source, _ in seen], minlength=3)
        trained = [at for at, name in enumerate(SIZES) if settings.get("weights", {}).get(name) != 0]
        return enough(counts[at] == schedule.rows[at] for at in trained)

    schedule = plan(**settings, batching=batching, train={"until": until})
    assert used_up(schedule)
    assert not used_up(plan(**settings, batching=batching, train={"steps": schedule.steps - 1}))


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"weights": {"poems": 1e-9}}, "too short to reach a draw from 'poems'"),
        ({"weights": {"poems": 0}}, "1 where none is stated: 'web', 'maths'"),
        ({"batching": "homogeneous", "kind": "temperature", "train": {"batch_size": 16}}, "rows of 'poems'"),
        ({"size_by": "examples"}, "ignores sampler.size_by"),
        ({"kind": "staged", "stages": [{"weights": {"web": 1, "maths": 1}}]}, "No stage names 'poems'"),
        (
            {
                "kind": "staged",
                "stages": [{"until": 0.001, "weights": {"web": 1}}, {"weights": {"maths": 1}}],
            },
            "1 of the 2 sampler.stages",
        ),
    ],
)
def test_surprises_are_noted(settings, note):
    assert note in " ".join(plan(**settings).notes)


def own(answer):
    return {"_target_": f"{__name__}.echo", "args": {"answer": answer}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "unimax", "train": {"steps": 401}}, "sampler.max_epochs=4 cannot fill train.steps=401"),
        ({"kind": "unimax", "train": {"epochs": 4.5}}, "set train.steps=400 or less"),
        (
            {"kind": "unimax", "max_epochs": 0.5, "train": {"until": "first_exhausted"}},
            "cannot fill train.until",
        ),
        (
            {"kind": "unimax", "batching": "homogeneous", "train": {"batch_size": 64}},
            "sampler.max_epochs to 7",
        ),
        ({"weights": {"web": 1e-30}, "train": {"until": "all_exhausted"}}, "train.until=all_exhausted makes"),
        ({"train": {"epochs": 1e30}}, "train.epochs=1e+30 makes a run of more than"),
        ({"sizes": {"web": Size(0, 0, 0)}}, "source 'web' has no row"),
        ({"sizes": {}}, "has no source"),
        ({"_target_": "no.such"}, "sampler._target_: cannot import"),
        ({"_target_": f"{__name__}.capped"}, "missing a required argument: 'most'"),
        (own([1, 2, 3]), "must be a dict"),
        (own({"web": 1}), "no weight to 'maths', 'poems'"),
        (own({"wbe": 1}), "Did you mean 'web'?"),
        (own({"web": -1}), "['web'] must be a finite number, 0 or more"),
        (own({"web": float("nan")}), "not nan"),
        (own(dict.fromkeys(SIZES, 0)), "every source a weight of 0"),
    ],
)
def test_refusals_that_need_the_sizes(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan(**settings)


def staged(stages):
    return ["sampler=staged", f"sampler.stages=[{stages}]"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mixture.sources.sums.weight=-1"], "mixture.sources.sums.weight must be at least 0"),
        (["mixture.sources.sums.weight=nan"], "mixture.sources.sums.weight must be a finite number"),
        ([f"mixture.sources.{name}.weight=0" for name in ("logbook", "sums", "tickets")], "logbook.weight"),
        (["sampler=temperature", "sampler.alpha=-1"], "sampler.alpha must be at least 0"),
        (["sampler.args={a: 1}"], "sampler.args is set"),
        (["sampler=staged"], "needs sampler.stages"),
        (staged("{weights: {sum: 1}}"), "sampler.stages.0.weights: there is no source 'sum'. Did you mean"),
        (staged("{weights: {sums: -1}}"), "sampler.stages.0.weights.sums must be at least 0"),
        (staged("{weights: {sums: 0}}"), "sampler.stages.0.weights leaves nothing"),
        (
            [*staged("{weights: {sums: 1}}"), "mixture.sources.sums.weight=0"],
            "stages.0.weights leaves nothing",
        ),
        (
            staged("{until: 0.8, weights: {sums: 1}}, {until: 0.5, weights: {sums: 1}}"),
            "stages.1.until is 0.5",
        ),
        (staged("{until: 0.8, weights: {sums: 1}}"), "sampler.stages.0.until is 0.8, which leaves the end"),
    ],
)
def test_refusals_before_any_data_is_read(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        compose(overrides)


def test_a_large_alpha_does_not_overflow():
    assert temperature([10**12, 10**12, 0], 500) == [0.5, 0.5, 0]


def test_a_mixtures_own_stages_multiply_its_weights_under_the_default_sampler_only():
    stages = [{"until": 0.25, "weights": {"web": 1}}, {"weights": {"web": 1, "poems": 6}}]
    settings = {"weights": {"web": 2}, "train": {"steps": 8}, "own_stages": stages}
    assert plan(**settings).stages == [
        {"last_step": 2, "shares": shares_of(1, 0, 0)},
        {"last_step": 8, "shares": shares_of(2, 0, 6)},
    ]
    other = plan(**settings, kind="temperature")
    assert len(other.stages) == 1 and "mixture.stages is ignored" in other.notes[0]
    with pytest.raises(UserError, match=r"mixture\.stages\.0\.weights: there is no source 'wbe'"):
        plan(own_stages=[{"weights": {"wbe": 1}}])
    with pytest.raises(UserError, match=r"mixture\.stages\.1\.until is 0\.25"):
        plan(own_stages=stages[::-1])
