"""The moves by which the search varies a mixture, the most promising first."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from mixtune.mixing.samplers.adaptive import steering

_FACTOR = 1.5  # By which one move changes a source's number of epochs.
_TRIED_HELPERS = 2
_MIN_SHARE = 0.2  # The share that a helper is tried with where the targets had the whole run.


@dataclasses.dataclass(frozen=True)
class Mix:
    amounts: Mapping[str, float]  # Shares of the rows, each row weighted by its step's learning rate.
    targets_last: bool


Move = Callable[[Mix], Mix]


def moves(
    findings: Mapping[str, steering.Finding], run: steering.Run, concentration: float, seed: int
) -> Iterator[tuple[str, Move]]:
    """Each move's name and function, without end. None brings in a source that did not help in the pilot."""
    targets = [name for name in findings if name in run.rows]
    helpers = steering.helpers(findings, run)
    factor = _FACTOR ** (1 / math.sqrt(concentration))

    def both_ways(names: list[str], label: str) -> Iterator[tuple[str, Move]]:
        yield f"more of {label}", functools.partial(_scale, names, factor, helpers)
        yield f"less of {label}", functools.partial(_scale, names, 1 / factor, helpers)

    yield "targets last", functools.partial(_refill, targets, helpers, 0.0)
    if repeated := [name for name in targets if findings[name].passes]:
        yield from both_ways(repeated, repeated[0] if len(repeated) == 1 else "the small targets")
    for name in list(helpers)[:_TRIED_HELPERS]:
        yield (f"{name} as the only helper", functools.partial(_refill, targets, {name: 1.0}, _MIN_SHARE))
    yield "the other order", lambda mix: Mix(mix.amounts, not mix.targets_last)
    for name in sorted(targets, key=run.rows.__getitem__):
        yield from both_ways([name], name)
    for number in itertools.count():
        factors = factor ** np.random.default_rng([seed, number]).standard_normal(len(run.rows))
        by_source = dict(zip(run.rows, factors.tolist(), strict=True))
        yield "a random change", functools.partial(_multiply, by_source)


def _scale(names: Collection[str], factor: float, helpers: Mapping[str, float], mix: Mix) -> Mix:
    """The other sources make up the difference, and keep at least half of what they had."""
    scaled = {name: mix.amounts.get(name, 0) for name in names}
    rest = {name: amount for name, amount in mix.amounts.items() if amount and name not in names}
    share = min(sum(scaled.values()) * factor, (1 + sum(scaled.values())) / 2)
    rest = rest or {name: weight for name, weight in helpers.items() if name not in names}
    return Mix(_joined(scaled, share, rest), mix.targets_last)


def _refill(targets: Collection[str], helpers: Mapping[str, float], least: float, mix: Mix) -> Mix:
    """The targets come last, and `helpers` take the place of all other sources."""
    amounts = {name: mix.amounts.get(name, 0) for name in targets}
    return Mix(_joined(amounts, min(sum(amounts.values()), 1 - least), helpers), True)


def _multiply(factors: Mapping[str, float], mix: Mix) -> Mix:
    amounts = {name: amount * factors[name] for name, amount in mix.amounts.items() if amount}
    return Mix(steering.shares(amounts), mix.targets_last)


def _joined(first: Mapping[str, float], share: float, second: Mapping[str, float]) -> dict[str, float]:
    """`first` with that share and `second` with the rest, or the one that is not empty."""
    if not (any(first.values()) and second):
        return steering.shares(second or first)
    parts = (first, share), (second, 1 - share)
    return {name: part * x for weights, part in parts for name, x in steering.shares(weights).items()}
