"""The arithmetic of the mixture search, after RegMix (arXiv 2407.01492): draw, fit, predict."""

import itertools
from typing import Any

import numpy as np

_CANDIDATE_CELLS = 1_000_000
_AVERAGED = 100
_FOLDS = 24


def _dirichlet(sizes: np.ndarray, concentration: float) -> np.ndarray:
    # Halfway between uniform and proportional, so that the draws reach both and a small source is tried.
    return concentration * (1 + len(sizes) * sizes / sizes.sum()) / 2


def _tidy(shares: np.ndarray) -> np.ndarray:
    """Four significant digits, and never the 0 that would mean "do not train"."""
    return np.array([float(f"{max(share, 1e-6):.4g}") for share in shares])


def draw(sizes: np.ndarray, concentration: float, seed: int, trial: int) -> np.ndarray:
    """One trial's weights. They do not depend on the number of trials, so a search can be extended."""
    return _tidy(np.random.default_rng([seed, 0, trial]).dirichlet(_dirichlet(sizes, concentration)))


def _features(weights: np.ndarray) -> np.ndarray:
    # A source's first rows help most. The logarithm says so, and lets the best mixture lie inside the
    # simplex, where a linear fit would always name one source.
    return np.hstack([weights, np.log(weights + 0.05 / weights.shape[1])])


def _regressor() -> Any:
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, StandardScaler

    return make_pipeline(FunctionTransformer(_features), StandardScaler(), RidgeCV(np.logspace(-3, 3, 13)))


def rank_correlation(weights: np.ndarray, losses: np.ndarray) -> float:
    """Spearman's correlation of the losses with predictions from fits that did not see them."""
    from scipy.stats import spearmanr
    from sklearn.model_selection import cross_val_predict

    if np.ptp(losses) == 0:
        return 0.0
    predicted = cross_val_predict(_regressor(), weights, losses, cv=min(_FOLDS, len(losses)))
    return float(spearmanr(predicted, losses).statistic)


def predict_best(
    weights: np.ndarray, losses: np.ndarray, sizes: np.ndarray, concentration: float, seed: int
) -> np.ndarray:
    """The mean of the best of many simulated draws, which is steadier than the fit's own minimum."""
    count = max(_CANDIDATE_CELLS // len(sizes), 100 * _AVERAGED)
    candidates = np.random.default_rng([seed, 1]).dirichlet(_dirichlet(sizes, concentration), count)
    predicted = _regressor().fit(weights, losses).predict(candidates)
    return _tidy(candidates[np.argsort(predicted)[:_AVERAGED]].mean(axis=0))


def steps_to_reach(curve: dict[int, float], loss: float) -> float | None:
    """When `curve` first falls to `loss`, read off the straight line between two evaluations."""
    points = sorted(curve.items())
    if points[0][1] <= loss:
        return points[0][0]
    for (before, above), (after, below) in itertools.pairwise(points):
        if below <= loss:
            return before + (after - before) * (above - loss) / (above - below)
    return None
