"""The learning rate of each step."""

import dataclasses
import math
from collections.abc import Callable

from mixtune.config.training import Train


def learning_rate(train: Train, step: int, steps: int) -> float:
    """A linear warm-up, then a decay that would end just after the last step. Steps count from 1."""
    warmup = train.warmup_steps(steps)
    if step <= warmup:
        return train.lr * step / warmup
    if step <= (steady := train.steady_steps(steps)):
        return train.lr
    progress = (step - 1 - steady) / (steps - steady)
    # Of the rate above `train.min_lr`. `wsd` decays by the cosine, and `constant` is steady to its end.
    left = 1 - progress if train.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return train.min_lr + (train.lr - train.min_lr) * left


def peak_share(train: Train, steps: int) -> Callable[[int], float]:
    """A function from a step to its learning rate, as a fraction of the peak."""
    unit = dataclasses.replace(train, lr=1.0, min_lr=train.min_lr and train.min_lr / train.lr)
    return lambda step: learning_rate(unit, step, steps)
