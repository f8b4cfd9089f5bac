"""Nothing is scored."""

from dataclasses import dataclass

from mixtune.config.inference import Inference


@dataclass
class NoInference(Inference):
    ignores = ("precision",)
    is_on = False
