"""The arithmetic of weights and shares, for the samplers and for `mixtune.mix`."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

from mixtune.errors import UserError, suggest


def normalised(weights: Sequence[float]) -> list[float]:
    # Scaling by a power of two is exact, and keeps the sum of huge weights finite.
    shift = -math.frexp(max(weights))[1]
    scaled = [math.ldexp(weight, shift) for weight in weights]
    total = math.fsum(scaled)
    return [weight / total for weight in scaled]


def product(first: Sequence[float], second: Sequence[float]) -> list[float]:
    """Element by element, up to a common factor; all zeros if the two have no source in common."""
    exact = [Fraction(a) * Fraction(b) for a, b in zip(first, second, strict=True)]
    # A power of two keeps the products in range and, unlike any other factor, rounds none of them.
    scale = Fraction(2) ** (max(exact).denominator.bit_length() - max(exact).numerator.bit_length())
    return [float(value * scale) for value in exact]


def temperature(sizes: Sequence[float], alpha: float) -> list[float]:
    """XLM's rule: shares follow size to the power `alpha`. A size of 0 gets no share."""
    largest = max(sizes)
    return normalised([(size / largest) ** alpha if size else 0.0 for size in sizes])


def checked_numbers(given: Any, names: Collection[str], where: str) -> dict[str, float]:
    """What the user's code gave as a number per source, or a refusal that names `where`."""
    if not isinstance(given, Mapping):
        raise UserError(f"{where} must be a dict from a source's name to a number, not {given!r:.80}.")
    for name, value in given.items():
        if name not in names:
            raise UserError(f"{where}: there is no source {name!r}. {suggest(str(name), map(str, names))}")
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise UserError(f"{where}[{name!r}] must be a finite number, 0 or more, not {value!r:.80}.")
    return {name: float(value) for name, value in given.items()}
