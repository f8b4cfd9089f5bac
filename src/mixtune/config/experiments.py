"""Keys of sweeps, reports and the mixture search."""

from dataclasses import dataclass

from mixtune.config.keys import Section, key


@dataclass
class Report(Section):
    metric: str = key("eval/loss", "The metric that ranks runs and that a sweeper optimises.")


@dataclass
class Search(Section):
    trials: int = key(24, "Mixtures to draw and train as proxy runs.", minimum=4)
