"""Keys of sweeps, reports and the mixture search."""

from dataclasses import dataclass

from mixtune.config.goals import known_goal, require_goal
from mixtune.config.keys import Section, key


@dataclass
class Report(Section):
    runs: list[str] = key(
        [], "Run or sweep folders, or globs; else `hydra.run.dir`, else outputs/.", path=True
    )
    metric: str = key("eval/loss", "The metric that ranks runs and that a sweeper optimises.")
    goal: str | None = key(None, "Which end is best; else as the metric's name says.", choices=("min", "max"))

    @property
    def minimise(self) -> bool:
        return (self.goal or known_goal(self.metric)) == "min"

    def check(self, where: str) -> None:
        require_goal(self.metric, self.goal, f"{where}.goal")


@dataclass
class Search(Section):
    method: str = key("refine", "How mixtures are proposed.", choices=("refine",))
    trials: int | None = key(None, "Proxy runs; else what five full runs leave.", minimum=4, maximum=10_000)
    proxy_steps: int | None = key(None, "Steps of a proxy run; else a sixth of the full run's.", minimum=1)
    proxy_model: str | None = key(None, "A smaller model with the same vocabulary, for the proxy runs.")
    seeds: int | None = key(None, "Confirm against every rule, with so many seeds.", minimum=2, maximum=100)
    concentration: float = key(1.0, "Lower gives bolder variations.", minimum=0.05)
