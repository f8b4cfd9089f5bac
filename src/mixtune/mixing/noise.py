"""How far a mean over some examples may be from that over all."""

import math

import numpy as np


def standard_error(losses: np.ndarray, counts: np.ndarray) -> float | None:
    """The standard error of `losses.sum() / counts.sum()`, over examples, as tokens are not independent."""
    losses, counts = losses[counts > 0], counts[counts > 0]
    if (examples := len(counts)) < 2:
        return None
    gaps = losses - counts * losses.sum() / counts.sum()
    return math.sqrt(examples / (examples - 1) * float(gaps @ gaps)) / float(counts.sum())
