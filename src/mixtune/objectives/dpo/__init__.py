"""Direct preference optimisation (Rafailov et al., 2023)."""

from dataclasses import dataclass

from mixtune.objectives import PreferenceConfig


@dataclass
class DpoConfig(PreferenceConfig):
    needs_reference = True
