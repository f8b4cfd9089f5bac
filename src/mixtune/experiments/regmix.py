"""`search.method=regmix`: fit the loss to the weights of random mixtures, and confirm the predicted best."""

import numpy as np

from mixtune import console
from mixtune.errors import UserError
from mixtune.experiments import regression
from mixtune.experiments.search_result import SEARCHED, Found
from mixtune.experiments.search_runs import Choice, SearchRuns

_TRIALS, _SEEDS = 24, 3


def check(runs: SearchRuns) -> None:
    if (trials := runs.config.search.trials or _TRIALS) <= len(runs.trained):
        raise UserError(
            f"search.trials={trials} cannot fit the weights of {len(runs.trained)} sources. "
            f"Set it to {4 * len(runs.trained)} or more."
        )


def search(runs: SearchRuns) -> Found:
    settings, seed = runs.config.search, runs.config.seed
    count, seeds = settings.trials or _TRIALS, settings.seeds or _SEEDS
    steps = settings.proxy_steps or max(1, runs.steps // 4)
    console.say(
        f"{count} proxy runs of {steps} steps, then {4 * seeds} runs of {runs.steps} steps to confirm."
    )
    sizes = np.array([runs.sources[name].tokens for name in runs.trained], dtype=float)
    weights = np.array([regression.draw(sizes, settings.concentration, seed, n) for n in range(count)])
    losses = np.array(
        [runs.proxy(n, runs.weighted(each), steps) for n, each in enumerate(weights.tolist(), 1)]
    )
    best = regression.predict_best(weights, losses, sizes, settings.concentration, seed)
    choices = {
        SEARCHED: runs.weighted(best.tolist()),
        "uniform": runs.weighted([1.0] * len(runs.trained)),
        "proportional": Choice("proportional"),
        "temperature 0.5": Choice("temperature"),
    }
    groups = {name: runs.confirm(name, choice, range(1, seeds + 1)) for name, choice in choices.items()}
    trials = [
        {"weights": dict(zip(runs.trained, drawn, strict=True)), "loss": loss}
        for drawn, loss in zip(weights.tolist(), losses.tolist(), strict=True)
    ]
    cost = count * steps / runs.steps + len(groups) * seeds
    return Found(
        "regmix", groups, list(choices)[1:], trials, regression.rank_correlation(weights, losses), cost
    )
