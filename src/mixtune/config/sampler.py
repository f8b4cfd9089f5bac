"""What every sampler declares. `mixtune/mixing/samplers/` has a folder for each."""

from dataclasses import dataclass
from typing import Any, ClassVar

from mixtune.config.keys import key
from mixtune.config.parts import Part
from mixtune.config.sources import Mixture, Stage
from mixtune.errors import UserError, suggest


@dataclass
class Sampler(Part):
    package = "mixtune.mixing.samplers"

    # Whether it tries the model before the first step to choose the shares. It then has a `pilot` module.
    calibrates: ClassVar[bool] = False

    batching: str = key("mixed", "Whether a batch mixes sources.", choices=("mixed", "homogeneous"))

    def shares(self, sources: Any, notes: list[str]) -> list[Any]:
        """From the `Sources`, the run's `Shares`. It appends to `notes` what the plan should print."""
        raise NotImplementedError

    @property
    def epoch_limit(self) -> float | None:
        """The most epochs over any source, from its key `max_epochs`."""
        return None

    def steers(self, config: Any) -> bool:
        """Whether its pilot's `steering` revises the shares during the run."""
        return False

    @property
    def runs_own_code(self) -> bool:
        """Whether its shares may change while the config stays the same."""
        return False

    def for_mixture(self, mixture: Mixture, notes: list[str]) -> "Sampler":
        """The sampler that does its work, for a mixture that may have stages of its own."""
        if mixture.stages:
            notes.append("mixture.stages is ignored, as only sampler=weights without a _target_ follows it.")
        return self

    def check_config(self, config: Any) -> None:
        mixture = config.mixture
        if mixture.sources and not mixture.trained:
            raise UserError(
                "every source has weight 0, so there is nothing to train on. "
                f"Set mixture.sources.{next(iter(mixture.sources))}.weight, or another's, above 0."
            )
        check_weights(mixture.stages, "mixture", mixture)


def check_weights(stages: list[Stage], section: str, mixture: Mixture) -> None:
    """Refuse weights that leave nothing to draw, or that name a source which is not there."""
    sources, trained = mixture.sources, mixture.trained
    for index, stage in enumerate(stages if sources else ()):
        where = f"{section}.stages.{index}.weights"
        for name in stage.weights:
            if name not in sources:
                raise UserError(f"{where}: there is no source '{name}'. {suggest(name, sources)}")
        if not any(stage.weights.get(name) for name in trained):
            raise UserError(
                f"{where} leaves nothing to train on. Give a weight above 0 to one of: {', '.join(trained)}."
            )
