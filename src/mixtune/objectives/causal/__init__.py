"""Predict each supervised token from those before it."""

from dataclasses import dataclass

from mixtune.config.keys import key
from mixtune.config.objective import SamplingConfig


@dataclass
class CausalConfig(SamplingConfig):
    is_default = True

    router_loss: float = key(
        0.0, "A factor on the loss that evens the load of a mixture of experts.", minimum=0
    )
