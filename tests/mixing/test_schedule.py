import json
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from mixtune.mixing.order import Order
from mixtune.mixing.schedule import Quota, Schedule


def fixed(weights, rows=None, steps=100, batch_size=8, **options):
    names = [f"s{index}" for index in range(len(weights))]
    return Schedule(names, rows or [50] * len(names), [steps], [list(weights)], batch_size, **options)


def random_weights(rng, count):
    weights = [
        rng.random(count),
        rng.lognormal(0, 6, count),
        rng.integers(0, 4, count).astype(float),
        rng.uniform(1.3, 2.0) ** -np.arange(count),  # The deepest trees, and so the most rounding.
    ][rng.integers(4)]
    weights[0] = weights[0] or 1
    return weights.tolist()


def shown(schedule):
    """Each source's rows in the order that the run shows them."""
    sources, rows = np.concatenate([schedule.batch(step) for step in range(1, schedule.steps + 1)], axis=1)
    return [rows[sources == source].tolist() for source in range(len(schedule.names))]


@pytest.mark.parametrize("homogeneous", [False, True])
def test_every_source_is_within_two_draws_of_its_quota_at_every_step(homogeneous):
    rng = np.random.default_rng(homogeneous)
    for count in range(1, 301):
        weights = random_weights(rng, count)
        batch_size = int(rng.integers(1, 33))
        schedule = fixed(weights, steps=120, batch_size=batch_size, homogeneous=homogeneous)
        taken = np.array([np.bincount(sources, minlength=count) for sources in schedule.span(1, 120)[0]])
        step = int(rng.integers(1, 121))
        assert (np.bincount(schedule.batch(step)[0], minlength=count) == taken[step - 1]).all()
        assert (taken >= 0).all() and (taken.sum(axis=1) == batch_size).all()
        if homogeneous:
            assert (taken.max(axis=1) == batch_size).all()
        drawn = taken.cumsum(axis=0)
        quota = np.outer(np.arange(1, 121) * batch_size, weights) / sum(weights)
        assert np.abs(drawn - quota).max() / (batch_size if homogeneous else 1) < 1.68
        assert not drawn[-1][np.array(weights) == 0].any()
        assert list(schedule.counts(120).values()) == drawn[-1].tolist()


def test_quotas_hold_far_into_a_run_and_counts_never_fall():
    rng = np.random.default_rng(0)
    for _ in range(60):
        weights = random_weights(rng, int(rng.integers(1, 301)))
        quota, total = (
            Quota([str(index) for index in range(len(weights))], weights),
            sum(map(Fraction, weights)),
        )
        draws = int(10 ** rng.uniform(0, 18))
        counts, following = quota.counts(np.array([draws, draws + 1])).tolist()
        assert all(abs(n - draws * Fraction(w) / total) < 1.68 for n, w in zip(counts, weights, strict=True))
        gained = [after - before for before, after in zip(counts, following, strict=True)]
        assert min(gained) >= 0 and sum(gained) == 1


def test_a_tiny_weight_is_not_rounded_away():
    assert fixed([1, 1e-12], steps=10**12, batch_size=64).counts(10**12)["s1"] == 64


def test_many_short_stages_do_not_starve_a_small_source():
    # Its quota is 0.4 rows in each stage.
    schedule = Schedule(["big", "small"], [9, 9], list(range(1, 51)), [[24, 1]] * 50, batch_size=10)
    assert schedule.counts(50) == {"big": 480, "small": 20}


def test_staged_runs_stay_near_their_quota_and_skip_sources_out_of_a_stage():
    rng = np.random.default_rng(0)
    for _ in range(40):
        count, ends = int(rng.integers(1, 12)), np.cumsum(rng.integers(1, 15, rng.integers(1, 7))).tolist()
        weights = [random_weights(rng, count) for _ in ends]
        schedule = Schedule([f"s{index}" for index in range(count)], [7] * count, ends, weights, 5)
        drawn, quota = np.zeros(count), np.zeros(count)
        for step in range(1, ends[-1] + 1):
            current = np.array(next(w for end, w in zip(ends, weights, strict=True) if step <= end))
            sources = schedule.batch(step)[0]
            assert len(sources) == 5 and current[sources].all()
            drawn += np.bincount(sources, minlength=count)
            quota += 5 * current / current.sum()
            assert np.abs(drawn - quota).max() < 3
        assert list(schedule.shares.values()) == pytest.approx(quota / quota.sum())


@pytest.mark.parametrize("homogeneous", [False, True])
def test_a_source_shows_each_row_once_before_any_repeats(homogeneous):
    sizes = [1, 2, 3, 17, 64, 101]
    schedule = fixed([1, 1, 1, 3, 9, 9], sizes, steps=150, homogeneous=homogeneous)
    for size, rows in zip(sizes, shown(schedule), strict=True):
        epochs = [tuple(rows[start : start + size]) for start in range(0, len(rows) - size + 1, size)]
        assert len(epochs) > 3 and all(sorted(epoch) == list(range(size)) for epoch in epochs)
        assert len(set(epochs)) == len(epochs) if size > 10 else len(set(epochs)) >= size


def test_the_order_is_a_permutation_at_every_size():
    for size in [*range(1, 200), 1023, 1024, 1025, 99_991]:
        rows = Order(["a"], [size], seed=size).rows(np.zeros(size, int), np.arange(size, 2 * size))
        assert (np.sort(rows) == np.arange(size)).all()


def test_the_order_looks_random():
    size, epochs = 30, 6000
    rows = Order(["a"], [size], 0).rows(np.zeros(size * epochs, int), np.arange(size * epochs))
    rows = rows.reshape(epochs, size)
    for table in (rows * size + np.arange(size), rows[:, :-1] * size + rows[:, 1:]):  # Places; neighbours.
        counts = np.bincount(table.ravel(), minlength=size * size)
        counts = counts[counts > 0]
        assert len(counts) >= size * (size - 1)
        assert 0.8 < counts.var() / counts.mean() < 1.3  # Chi-squared per degree of freedom.

    rows = Order(["a"], [2**30], 0).rows(np.zeros(20_000, int), np.arange(20_000))
    bits = (rows[:, None] >> np.arange(30)) & 1
    assert np.abs(bits.mean(axis=0) - 0.5).max() < 0.02
    assert np.abs((bits[1:] == bits[:-1]).mean(axis=0) - 0.5).max() < 0.02


def test_the_order_depends_on_the_seed_and_the_name_but_not_on_the_listing():
    first = shown(Schedule(["a", "b", "c"], [40] * 3, [9], [[1, 1, 1]], 4))
    assert first[0] != first[1]
    assert shown(Schedule(["c", "b", "a"], [40] * 3, [9], [[1, 1, 1]], 4)) == first[::-1]
    assert shown(Schedule(["a", "b", "c"], [40] * 3, [9], [[1, 1, 1]], 4, seed=1))[0] != first[0]


def test_batches_are_the_same_in_every_release():
    """A continued run depends on these. They may change only with a new format version."""
    mixed = Schedule(
        ["web", "maths", "é"], [10**9, 1000, 3], [5, 10**7], [[5, 2, 1], [0.3, 0.7, 0]], 6, seed=7
    )
    one_source = Schedule(["web", "maths"], [10**9, 3], [10**7], [[2, 1]], 4, homogeneous=True)
    batches = [mixed.batch(1), mixed.batch(10**7), one_source.batch(2), one_source.batch(10**7)]
    assert [np.stack(batch).tolist() for batch in batches] == [
        [[0, 0, 0, 0, 1, 2], [891596642, 194864198, 92196449, 528189727, 341, 2]],
        [[0, 0, 1, 1, 1, 1], [254423074, 996998246, 259, 838, 512, 335]],
        [[1, 1, 1, 1], [2, 1, 0, 2]],
        [[0, 0, 0, 0], [697956293, 49019946, 58831555, 710058298]],
    ]


def test_a_far_step_needs_no_earlier_one_and_no_memory():
    schedule = fixed([3, 1], [10**9, 10**9], steps=10**7, batch_size=64)
    tracemalloc.start()
    for step in range(10**7 - 500, 10**7 + 1):
        sources, rows = schedule.batch(np.int64(step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.bincount(sources).tolist() == [48, 16] and 10**8 < rows.max() < 10**9
    assert peak < 100_000


def test_a_schedule_survives_json():
    schedule = Schedule(["a", "b"], [5, 9], [3, 8], [[0.1, 1e-3], [1, 2]], 4, True, 3, ["A note."])
    before = shown(schedule)
    copy = Schedule.from_dict(json.loads(json.dumps(schedule.to_dict())))
    assert copy == schedule and shown(copy) == before


@pytest.mark.parametrize("step", [0, -1, 101])
def test_a_step_outside_the_run_is_an_error(step):
    with pytest.raises(IndexError):
        fixed([1]).batch(step)
