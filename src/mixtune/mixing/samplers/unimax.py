"""UniMax (arXiv 2304.09151): shares as even as they can be while no source passes `sampler.max_epochs`."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from mixtune.config.sampler import Sampler
from mixtune.errors import UserError
from mixtune.mixing.samplers import Sources, Stage, as_typed, note_unused_size


def stages(sampler: Sampler, sources: Sources, notes: list[str]) -> list[Stage]:
    note_unused_size(sampler, notes)
    return [Stage(sources.weights)]


class Caps:
    """The most draws from each source. `trained` has the rows of those among `names` that are drawn."""

    def __init__(
        self, sampler: Sampler, names: Sequence[str], trained: Mapping[str, int], batch_size: int
    ) -> None:
        self._max_epochs, self._names, self._batch_size = sampler.max_epochs, names, batch_size
        self._rows_per_draw = batch_size if sampler.batching == "homogeneous" else 1
        self._draws_per_step = batch_size // self._rows_per_draw
        self._caps = [self._cap(name, trained[name]) if name in trained else 0 for name in names]
        self.most_steps = sum(self._caps) // self._draws_per_step

    def _cap(self, name: str, rows: int) -> int:
        draw = self._rows_per_draw
        cap = math.floor(as_typed(self._max_epochs) * rows / draw)
        if not cap:
            raise UserError(
                f"sampler.max_epochs={self._max_epochs:g} allows no draw from source '{name}': it has {rows} "
                f"rows and a draw takes {draw}. Raise sampler.max_epochs to {math.ceil(draw / rows)}"
                + (", lower train.batch_size or use sampler.batching=mixed." if draw > 1 else ".")
            )
        return cap

    def weights(self, wanted: Sequence[float], steps: int) -> list[float]:
        """The weights nearest to `wanted` that keep a run of `steps` within the caps."""
        # The quota meets whole numbers that add up to the run exactly, so no cap is overshot.
        return list(_rounded(_share_out(self._caps, steps * self._draws_per_step, wanted), self._names))

    def shorten(self, asked: str, epochs: float, notes: list[str]) -> int:
        """The steps of a run that asks for more than `most_steps`, if only rounding up made it so."""
        most, limit = self.most_steps, f"sampler.max_epochs={self._max_epochs:g}"
        if most and epochs <= self._max_epochs:
            notes.append(f"The run ends at step {most}, the last whole batch that {limit} allows.")
            return most
        shorter = f"set train.steps={most} or less" if most else "lower train.batch_size"
        raise UserError(
            f"{limit} cannot fill {asked}: the sources give at most {most} steps of {self._batch_size} rows. "
            f"Raise sampler.max_epochs, or {shorter}."
        )


def _share_out(caps: Sequence[float], budget: float, weights: Sequence[float]) -> list[Fraction]:
    """Share `budget` by `weights`, giving none more than its cap; the rest share what that leaves.

    With equal weights, and caps of `max_epochs` times the sizes, this is UniMax. The caps must cover it.
    """
    given = [Fraction(0)] * len(caps)
    left, weight_left = Fraction(budget), sum(map(Fraction, weights))
    drawn = [source for source, weight in enumerate(weights) if weight]
    for source in sorted(drawn, key=lambda source: Fraction(caps[source]) / Fraction(weights[source])):
        weight = Fraction(weights[source])
        given[source] = min(Fraction(caps[source]), left * weight / weight_left)
        left -= given[source]
        weight_left -= weight
    return given


def _rounded(amounts: Sequence[Fraction], names: Sequence[str]) -> list[int]:
    """Whole numbers with the same sum, each next to its amount; the largest remainders go up."""
    whole = [math.floor(amount) for amount in amounts]
    by_remainder = sorted(range(len(whole)), key=lambda at: (whole[at] - amounts[at], names[at]))
    for at in by_remainder[: int(sum(amounts)) - sum(whole)]:
        whole[at] += 1
    return whole
