"""Limits on how often a source repeats. The other sources make up for what a limit takes away."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from mixtune.errors import UserError
from mixtune.mixing.samplers import as_typed, listed


class Limit(NamedTuple):
    key: str  # That sets it.
    epochs: float

    def __str__(self) -> str:
        return f"{self.key}={self.epochs:g}"


class CannotFill(UserError):
    """The limits leave too few rows for a part of the run."""


class Caps:
    """The most draws from each source. `trained` has the rows of those among `names` that are drawn."""

    def __init__(
        self,
        limits: Mapping[str, Limit],
        names: Sequence[str],
        trained: Mapping[str, int],
        batch_size: int,
        homogeneous: bool,
    ) -> None:
        self._limits, self._names, self._trained, self._batch_size = limits, names, trained, batch_size
        self._rows_per_draw = batch_size if homogeneous else 1
        self._draws_per_step = batch_size // self._rows_per_draw
        self.draws = {name: self._cap(name, limit) for name, limit in limits.items()}
        is_open = trained.keys() - limits.keys()
        self.most_steps = None if is_open else sum(self.draws.values()) // self._draws_per_step

    def _cap(self, name: str, limit: Limit) -> int:
        draw, rows = self._rows_per_draw, self._trained[name]
        cap = math.floor(as_typed(limit.epochs) * rows / draw)
        if not cap:
            raise UserError(
                f"{limit} allows no draw from source '{name}': it has {rows} rows and a draw takes {draw}. "
                f"Raise {limit.key} to {math.ceil(draw / rows)}"
                + (", lower train.batch_size or use sampler.batching=mixed." if draw > 1 else ".")
            )
        return cap

    def rows(self, name: str) -> float:
        return self.draws.get(name, math.inf) * self._rows_per_draw

    def weights(self, by_end: Mapping[int, Sequence[float]]) -> dict[int, list[float]]:
        """For each stage's last step, the weights nearest to the given ones that keep within the caps.

        A source's draws are spread over the stages as its weights would have spread them."""
        lengths = {end: end - start for start, end in zip([0, *by_end], by_end, strict=False)}
        draws = {end: length * self._draws_per_step for end, length in lengths.items()}
        wanted = {end: _scaled(weights, draws[end]) for end, weights in by_end.items()}
        due = [sum(amounts) for amounts in zip(*wanted.values(), strict=True)]
        left = [self.draws.get(name, sum(draws.values())) for name in self._names]
        capped: dict[int, list[float]] = {}
        # A stage with a source that has no cap can always be filled, so those come last.
        for end in sorted(by_end, key=lambda end: bool(self._drawn(wanted[end]) - self.draws.keys())):
            amounts = wanted[end]
            paced = [
                (cap * amount / total if name in self.draws else cap) if amount else 0
                for name, cap, amount, total in zip(self._names, left, amounts, due, strict=True)
            ]
            if sum(paced) < draws[end]:
                paced = [cap if amount else 0 for cap, amount in zip(left, amounts, strict=True)]
            if sum(paced) < draws[end]:
                drawn = sorted(self._drawn(amounts))
                raise CannotFill(
                    f"{self._named(drawn)} cannot fill the stage that ends at step {end}, which has only "
                    f"{listed(drawn)}. Raise a limit, or add a source to the stage."
                )
            # The quota meets whole numbers that add up to the stage exactly, so no cap is overshot.
            given = rounded(share_out(paced, draws[end], amounts), self._names)
            left = [cap - taken for cap, taken in zip(left, given, strict=True)]
            due = [total - amount for total, amount in zip(due, amounts, strict=True)]
            capped[end] = list(given)
        return {end: capped[end] for end in by_end}

    def shorten(self, asked: str, epochs: float, notes: list[str]) -> int:
        """The steps of a run that asks for more than `most_steps`, if only rounding up made it so."""
        most, limits = self.most_steps, self._named(self._names)
        allowed = sum(as_typed(self._limits[name].epochs) * rows for name, rows in self._trained.items())
        if most and epochs < math.inf and as_typed(epochs) * sum(self._trained.values()) <= allowed:
            notes.append(f"The run ends at step {most}, the last whole batch that {limits} allows.")
            return most
        keys = {limit.key for limit in self._limits.values()}
        shorter = f"set train.steps={most} or less" if most else "lower train.batch_size"
        raise UserError(
            f"{limits} cannot fill {asked}: the sources give at most {most} steps of {self._batch_size} "
            f"rows. Raise {keys.pop() if len(keys) == 1 else 'a limit'}, or {shorter}."
        )

    def _drawn(self, amounts: Sequence[Fraction]) -> set[str]:
        return {name for name, amount in zip(self._names, amounts, strict=True) if amount}

    def _named(self, names: Sequence[str]) -> str:
        first, *others = dict.fromkeys(self._limits[name] for name in names if name in self._limits)
        return f"{first} with {len(others)} more limit(s)" if others else f"{first}"


def _scaled(weights: Sequence[float], total: int) -> list[Fraction]:
    whole = sum(map(Fraction, weights))
    return [Fraction(weight) * total / whole for weight in weights]


def share_out(
    caps: Sequence[float | Fraction], budget: float, weights: Sequence[float | Fraction]
) -> list[Fraction]:
    """Share `budget` by `weights`, giving none more than its cap; the rest share what that leaves.

    With equal weights, and caps of `max_epochs` times the sizes, this is UniMax."""
    given = [Fraction(0)] * len(caps)
    left, weight_left = Fraction(budget), sum((Fraction(weight) for weight in weights), Fraction(0))
    drawn = [source for source, weight in enumerate(weights) if weight]
    for source in sorted(drawn, key=lambda source: Fraction(caps[source]) / Fraction(weights[source])):
        weight = Fraction(weights[source])
        given[source] = min(Fraction(caps[source]), left * weight / weight_left)
        left -= given[source]
        weight_left -= weight
    return given


def rounded(amounts: Sequence[Fraction], names: Sequence[str]) -> list[int]:
    """Whole numbers with the same sum, each next to its amount; the largest remainders go up."""
    whole = [math.floor(amount) for amount in amounts]
    by_remainder = sorted(range(len(whole)), key=lambda at: (whole[at] - amounts[at], names[at]))
    for at in by_remainder[: int(sum(amounts)) - sum(whole)]:
        whole[at] += 1
    return whole
