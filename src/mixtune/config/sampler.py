"""Keys that say how often each source is drawn."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Section, key
from mixtune.config.sources import Mixture
from mixtune.config.stages import Stage, check_order
from mixtune.errors import UserError, suggest


@dataclass
class Sampler(Section):
    kind: str = key(
        "weights",
        "Set by the `sampler` group.",
        choices=("weights", "proportional", "temperature", "unimax", "staged", "adaptive"),
    )
    batching: str = key("mixed", "Whether a batch mixes sources.", choices=("mixed", "homogeneous"))
    alpha: float = key(0.5, "The exponent on size.", minimum=0, used_by=("temperature",))
    size_by: str = key(
        "tokens",
        "The size that `proportional`, `temperature` and `_target_` see.",
        choices=("tokens", "supervised_tokens", "examples", "rows"),
    )
    max_epochs: float = key(4.0, "The most passes over any source.", above=0, used_by=("unimax",))
    stages: list[Stage] = key([], "Weights that change during the run.", used_by=("staged",))
    _target_: str | None = key(None, "Your own function from sizes to weights.", used_by=("weights",))
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_`.", used_by=("weights",))

    def check(self, where: str) -> None:
        if self.args and not self._target_:
            raise UserError(f"{where}.args is set, but {where}._target_, which would receive them, is not.")
        if self.kind != "staged":
            return
        if not self.stages:
            raise UserError(
                f"sampler=staged needs {where}.stages, such as "
                f"'{where}.stages=[{{until: 0.8, weights: {{a: 9, b: 1}}}}, {{weights: {{a: 1, b: 1}}}}]'."
            )
        check_order(self.stages, where)


def check_weights(sampler: Sampler, mixture: Mixture) -> None:
    """Refuse weights that leave nothing to draw, or that name a source which is not there."""
    if not mixture.sources:
        return
    trained = [name for name, source in mixture.sources.items() if source.weight != 0]
    if not trained:
        raise UserError(
            "every source has weight 0, so there is nothing to train on. "
            f"Set mixture.sources.{next(iter(mixture.sources))}.weight, or another's, above 0."
        )
    stages = {
        f"{section}.stages.{index}.weights": stage
        for section, listed in (("sampler", sampler.stages), ("mixture", mixture.stages))
        for index, stage in enumerate(listed)
    }
    for where, stage in stages.items():
        for name in stage.weights:
            if name not in mixture.sources:
                raise UserError(f"{where}: there is no source '{name}'. {suggest(name, mixture.sources)}")
        if not any(stage.weights.get(name) for name in trained):
            raise UserError(
                f"{where} leaves nothing to train on. Give a weight above 0 to one of: {', '.join(trained)}."
            )
