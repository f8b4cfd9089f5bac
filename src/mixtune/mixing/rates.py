"""The learning rate of each step."""

import dataclasses
import math
from collections.abc import Callable

from mixtune.config.training import Train


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


# From the share of the decay that has passed, to what is left of the rate above `train.min_lr`.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": _cosine,
    "linear": lambda progress: 1 - progress,
    "wsd": _cosine,
}


def learning_rate(train: Train, step: int, steps: int) -> float:
    """A linear warm-up, then a decay that would end just after the last step. Steps count from 1."""
    warmup = train.warmup_steps(steps)
    if step <= warmup:
        return train.lr * step / warmup
    if step <= (steady := train.steady_steps(steps)):
        return train.lr
    left = DECAYS[train.schedule]((step - 1 - steady) / (steps - steady))
    return train.min_lr + (train.lr - train.min_lr) * left


def peak_share(train: Train, steps: int) -> Callable[[int], float]:
    """A function from a step to its learning rate, as a fraction of the peak."""
    unit = dataclasses.replace(train, lr=1.0, min_lr=train.min_lr and train.min_lr / train.lr)
    return lambda step: learning_rate(unit, step, steps)
