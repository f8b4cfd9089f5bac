"""The learning rate of each step."""

import dataclasses
import math
from collections.abc import Callable

from mixtune.config.training import Train

# From the share of the decay that has passed, to the share of the peak learning rate.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1,
}


def learning_rate(train: Train, step: int, steps: int) -> float:
    """A linear warm-up, then a decay that would reach 0 just after the last step. Steps count from 1."""
    warmup = math.ceil(round(train.warmup * steps, 9) if train.warmup < 1 else train.warmup)
    if step <= warmup:
        return train.lr * step / warmup
    return train.lr * DECAYS[train.schedule]((step - 1 - warmup) / (steps - warmup))


def peak_share(train: Train, steps: int) -> Callable[[int], float]:
    """From a step to its learning rate, over the peak."""
    unit = dataclasses.replace(train, lr=1.0)
    return lambda step: learning_rate(unit, step, steps)
