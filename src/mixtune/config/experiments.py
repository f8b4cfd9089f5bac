"""Keys of sweeps, reports and the mixture search."""

import re
from dataclasses import dataclass

from mixtune.config.keys import Section, key


@dataclass
class Report(Section):
    runs: list[str] = key(
        [], "Run or sweep folders, or globs; else `hydra.run.dir`, else outputs/.", path=True, free=True
    )
    metric: str = key("eval/loss", "The metric that ranks runs and that a sweeper optimises.", free=True)
    goal: str | None = key(
        None, "Which end is best; else `min` for a loss or an error.", choices=("min", "max"), free=True
    )

    @property
    def minimise(self) -> bool:
        if self.goal:
            return self.goal == "min"
        return bool(re.search(r"(^|[/_])(loss|errors?|unreadable|perplexity|memory)($|[/_])", self.metric))


@dataclass
class Search(Section):
    trials: int = key(24, "Mixtures to draw and train as proxy runs.", minimum=4, maximum=10_000)
    proxy_steps: int | None = key(None, "Steps of a proxy run; else a quarter of the full run's.", minimum=1)
    proxy_model: str | None = key(None, "A smaller model with the same vocabulary, for the proxy runs.")
    seeds: int = key(3, "Seeds of each full run that confirms the result.", minimum=2, maximum=100)
    concentration: float = key(1.0, "Of the Dirichlet draws; lower gives more lopsided ones.", minimum=0.05)
