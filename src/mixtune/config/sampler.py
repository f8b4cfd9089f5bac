"""What every sampler declares. `mixtune/mixing/samplers/` has a folder for each."""

from dataclasses import dataclass
from typing import Any, ClassVar

from mixtune.config.keys import key
from mixtune.config.parts import Part
from mixtune.config.sources import Mixture
from mixtune.config.stages import check_weights
from mixtune.errors import UserError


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
        sources = config.mixture.sources
        if sources and all(source.weight == 0 for source in sources.values()):
            raise UserError(
                "every source has weight 0, so there is nothing to train on. "
                f"Set mixture.sources.{next(iter(sources))}.weight, or another's, above 0."
            )
        check_weights(config.mixture.stages, "mixture", sources)
