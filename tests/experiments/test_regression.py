import numpy as np
import pytest

from mixtune.experiments import regression

SIZES = np.array([9000.0, 600, 300, 100])


def trials(count, seed=0):
    return np.array([regression.draw(SIZES, 1.0, seed, trial) for trial in range(count)])


def test_draws_are_mixtures_that_give_a_small_source_a_chance():
    weights = trials(200)
    assert np.allclose(weights.sum(axis=1), 1, atol=1e-3)
    assert weights.min() > 0
    assert weights[:, -1].max() > 0.5
    assert not np.array_equal(weights, trials(200, seed=1))


@pytest.mark.parametrize("seed", range(3))
def test_a_known_optimum_is_found_through_noise(seed):
    def loss(weights):  # A power law in each source's share; not the form that is fitted.
        return ((weights + 0.03) ** -0.3) @ np.array([0.1, 0.6, 0.1, 0.2])

    generator, weights = np.random.default_rng(seed), trials(24, seed)
    losses = loss(weights) + generator.normal(0, 0.01, len(weights))
    best = regression.predict_best(weights, losses, SIZES, 1.0, seed)
    optimum = loss(generator.dirichlet(np.ones(4), 200_000)).min()
    assert loss(best) - optimum < 0.15 * (loss(np.full(4, 0.25)) - optimum)
    assert regression.rank_correlation(weights, losses) > 0.95


def test_pure_noise_gets_no_credit():
    weights = trials(10)
    noise = np.random.default_rng(0).normal(size=(6, 10))
    assert np.mean([regression.rank_correlation(weights, losses) for losses in noise]) < 0.2


def test_steps_to_reach_a_loss():
    curve = {0: 5.0, 10: 3.0, 20: 2.0}
    assert [regression.steps_to_reach(curve, loss) for loss in (6, 3, 2.5, 2, 1.9)] == [0, 10, 15, 20, None]
