"""Odds ratio preference optimisation (Hong et al., 2024): fine-tuning and preferences in one run."""

from dataclasses import dataclass

from mixtune.objectives import PreferenceConfig


@dataclass
class OrpoConfig(PreferenceConfig):
    base_rate = 4e-5  # The paper's 8e-6, for a model of width 4,096.
