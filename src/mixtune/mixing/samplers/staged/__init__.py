"""The weights change during the run, as `sampler.stages` lists them."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import key
from mixtune.config.sampler import Sampler, check_weights
from mixtune.config.sources import Stage, check_order
from mixtune.errors import UserError
from mixtune.mixing.samplers import Shares, Sources, listed


@dataclass
class Staged(Sampler):
    stages: list[Stage] = key([], "Weights that change during the run.")

    def check(self, where: str) -> None:
        if not self.stages:
            raise UserError(
                f"sampler=staged needs {where}.stages, such as "
                f"'{where}.stages=[{{until: 0.8, weights: {{a: 9, b: 1}}}}, {{weights: {{a: 1, b: 1}}}}]'."
            )
        check_order(self.stages, where)

    def check_config(self, config: Any) -> None:
        super().check_config(config)
        check_weights(self.stages, "sampler", config.mixture)

    def shares(self, sources: Sources, notes: list[str]) -> list[Shares]:
        named = {name for stage in self.stages for name in stage.weights}
        if unnamed := [name for name in sources.trained if name not in named]:
            notes.append(f"No stage names {listed(unnamed)}, so the run never trains on that data.")
        return [Shares(sources.times_weights(stage.weights), stage.until) for stage in self.stages]
