"""The run chooses its own shares. Until it has, the schedule has equal ones, which give the run its length.

`aim` says what for. The `pilot` makes a `trial` for each target, `findings` judges each source, and
`allocation` makes the stages. `steering` revises them during the run, for `rewards` and for `keep`.
"""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import key
from mixtune.config.objective import Format
from mixtune.config.sampler import Sampler
from mixtune.errors import UserError, suggest
from mixtune.mixing.samplers import Shares, Sources


@dataclass
class Adaptive(Sampler):
    calibrates = True

    keep: list[str] = key([], "Sources whose loss must not rise. Each gets the share that this takes.")

    def steers(self, config: Any) -> bool:
        return bool(self.keep) or config.objective.examples is Format.PROMPTS

    def check_config(self, config: Any) -> None:
        super().check_config(config)
        train, mixture = config.train, config.mixture
        if train.until and not train.steps:
            raise UserError(
                "sampler=adaptive needs the run's length before it chooses the shares, so it cannot take "
                "train.until. Set train.steps or train.epochs."
            )
        if config.only_scores:
            return
        for name in self.keep:
            if name not in mixture.trained:
                why = "its weight is 0" if name in mixture.sources else "there is no such source"
                raise UserError(f"sampler.keep names '{name}', but {why}. {suggest(name, mixture.trained)}")
        if self.keep and mixture.sources.keys() <= set(self.keep):
            raise UserError("sampler.keep names every source, which leaves none to get better at.")
        if self.keep and config.objective.compares_neighbours:
            raise UserError(
                f"sampler.keep changes the batches during the run, and objective={config.objective.kind} "
                "must know them all before it. Give the sources weights instead."
            )
        capped = [name for name, source in mixture.trained.items() if source.max_epochs]
        if capped and self.steers(config):
            raise UserError(
                "with rewards or sampler.keep, sampler=adaptive revises the shares during the run, so it "
                f"cannot spread a limit over it. Unset mixture.sources.{capped[0]}.max_epochs."
            )

    def shares(self, sources: Sources, notes: list[str]) -> list[Shares]:
        notes.append("sampler=adaptive chooses the shares once it has the model.")
        if any(sources.stated.values()):
            notes.append("sampler=adaptive ignores the sources' weights, except 0.")
        return [Shares([float(weight != 0) for weight in sources.stated.values()])]
