"""Keys that say how often each source is drawn."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Section, key


@dataclass
class Stage(Section):
    until: float = key(1.0, "The fraction of the run at which this stage ends.", above=0, maximum=1)
    weights: dict[str, float] = key({}, "Weight per source during this stage.", minimum=0)


@dataclass
class Sampler(Section):
    kind: str = key(
        "weights",
        "Set by the `sampler` group.",
        choices=("weights", "proportional", "temperature", "unimax", "staged"),
    )
    batching: str = key("mixed", "Whether a batch mixes sources.", choices=("mixed", "homogeneous"))
    alpha: float = key(0.5, "The exponent on size.", minimum=0, used_by=("temperature",))
    size_by: str = key("tokens", "How a source's size is measured.", choices=("tokens", "examples"))
    max_epochs: float = key(4.0, "The most passes over any source.", above=0, used_by=("unimax",))
    stages: list[Stage] = key([], "Weights that change during the run.", used_by=("staged",))
    _target_: str | None = key(None, "Your own function from sizes to weights.")
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_`.")
