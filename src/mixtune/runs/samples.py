"""A record's pass@k. Scoring takes the mean of it, and a report pairs the records of two runs by it."""

import math


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples include a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
