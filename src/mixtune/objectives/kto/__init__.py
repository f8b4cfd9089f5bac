"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024)."""

from dataclasses import dataclass

from mixtune.config.keys import key
from mixtune.config.objective import Format
from mixtune.objectives import PreferenceConfig


@dataclass
class KtoConfig(PreferenceConfig):
    examples = Format.VERDICTS
    needs_reference = True
    compares_neighbours = True

    desirable_weight: float = key(1.0, "A factor on the loss of good replies.", above=0)
    undesirable_weight: float = key(1.0, "A factor on the loss of bad replies.", above=0)
