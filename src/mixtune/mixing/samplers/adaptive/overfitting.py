"""After how many epochs a target overfits. One at half the peak learning rate counts as half."""

import math

import numpy as np

DEFAULT_EPOCHS = 3.0  # distilgpt2 overfits after 2.3 to 5.5, on reviews, Spanish, chats and sums.
_HALF_TRUSTED = 400  # Measured on this many tokens, the estimate is often off by a half.
_BEYOND = 2


def epochs(curve: list[tuple[float, float]], tokens: int) -> float:
    """From the loss curve. An estimate from few `tokens` is shrunk towards the default."""
    trust = tokens / (tokens + _HALF_TRUSTED)
    return best_passes(curve) ** trust * DEFAULT_EPOCHS ** (1 - trust) if curve else DEFAULT_EPOCHS


def best_passes(curve: list[tuple[float, float]]) -> float:
    """Where the loss is lowest, by a parabola in the logarithm of the passes. The curve starts at 0."""
    at = min(range(1, len(curve)), key=lambda index: curve[index][1])
    if at == 1:
        # 0 has no logarithm, so this parabola is in the passes themselves.
        passes, losses = zip(*curve[:3], strict=True)
        bend, slope, _ = np.polyfit(passes, losses, 2)
        return float(np.clip(-slope / (2 * bend), 1, 2)) if bend > 0 else 1.0
    # If the loss was still falling when the trial ended, the parabola is followed only so far.
    latest = curve[at + 1][0] if at + 1 < len(curve) else _BEYOND * curve[at][0]
    passes, losses = zip(*curve[1 : at + 2][-3:], strict=True)
    if len(passes) < 3:
        return latest
    bend, slope, _ = np.polyfit(np.log(passes), losses, 2)
    return math.exp(min(-slope / (2 * bend), math.log(latest))) if bend > 0 else latest
