"""Which rows make up each step's global batch, as a pure function of the step."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mixtune.mixing.order import Order
from mixtune.mixing.quota import Quota
from mixtune.mixing.rules import normalised

FORMAT_VERSION = 1
MAX_ROWS = 2**62  # A run's draws are counted in 64 bits.


class _Stage(NamedTuple):
    start: int  # The step before its first.
    drawn: list[int]  # Each source's draws by then.
    quota: Quota


@dataclasses.dataclass
class Schedule:
    """A draw is one row or, when `homogeneous`, one batch. Steps count from 1."""

    names: list[str]
    rows: list[int]  # Held by each source.
    ends: list[int]  # Each stage's last step, rising.
    weights: list[list[float]]  # Per stage and source.
    batch_size: int
    homogeneous: bool = False
    seed: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)  # Sentences for the plan to print.

    @property
    def steps(self) -> int:
        return self.ends[-1]

    @property
    def stages(self) -> list[dict[str, Any]]:
        """Each stage's last step and shares. Fixed weights are one stage."""
        return [{"last_step": end, "shares": self.shares_at(end)} for end in self.ends]

    @property
    def shares(self) -> dict[str, float]:
        """Each source's planned share of the whole run's rows."""
        totals = dict.fromkeys(self.names, 0.0)
        for start, end in zip([0, *self.ends], self.ends, strict=False):
            for name, share in self.shares_at(end).items():
                totals[name] += share * ((end - start) / self.steps)
        return totals

    @property
    def epochs(self) -> dict[str, float]:
        """The passes that the whole run makes over each source."""
        drawn = self.counts(self.steps)
        return {name: drawn[name] / max(rows, 1) for name, rows in zip(self.names, self.rows, strict=True)}

    def shares_at(self, step: int) -> dict[str, float]:
        return dict(zip(self.names, normalised(self.weights[self._stage_of(step)]), strict=True))

    def counts(self, step: int) -> dict[str, int]:
        """The rows drawn from each source in steps 1 to `step`."""
        return dict(zip(self.names, self._counts(step), strict=True))

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The source and the row within it of each of the step's rows, grouped by source."""
        return self.span(step, step)[1:]

    def span(self, first: int, last: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Steps `first` to `last` at once: rows per step and source, then every row's source and index.

        The rows are grouped by source and, within a source, in the order of the steps.
        """
        if not 1 <= first <= last <= self.steps:
            raise IndexError(f"steps {first} to {last} are not among the run's 1 to {self.steps}")
        counts = np.array([self._counts(step) for step in range(first - 1, last + 1)], np.int64)
        taken = counts[-1] - counts[0]
        sources = np.repeat(np.arange(len(self.names)), taken)
        draws = np.arange(len(sources)) + (counts[-1] - taken.cumsum())[sources]
        return counts[1:] - counts[:-1], sources, self._order.rows(sources, draws)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Schedule":
        fields = dict(values)
        if (version := fields.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"schedule format {version} is from another release of mixtune")
        return Schedule(**fields)

    def _stage_of(self, step: int) -> int:
        if not 0 <= step <= self.ends[-1]:
            raise IndexError(f"step {step} is not among the run's 0 to {self.steps}")
        return bisect.bisect_left(self.ends, step)

    def _counts(self, step: int) -> list[int]:
        start, drawn, quota = self._stages[self._stage_of(step)]
        draws, rows = (1, self.batch_size) if self.homogeneous else (self.batch_size, 1)
        # `int`, as a NumPy step would overflow against the quota's large weights.
        new = quota.counts(int(step - start) * draws)
        return [(before + count) * rows for before, count in zip(drawn, new, strict=True)]

    @functools.cached_property
    def _order(self) -> Order:
        return Order(self.names, self.rows, self.seed)

    @functools.cached_property
    def _stages(self) -> list[_Stage]:
        stages = []
        drawn, due = [0] * len(self.names), [0.0] * len(self.names)
        for start, end, weights in zip([0, *self.ends], self.ends, self.weights, strict=False):
            draws = (end - start) * (1 if self.homogeneous else self.batch_size)
            due = [before + share * draws for before, share in zip(due, normalised(weights), strict=True)]
            quota = Quota(self.names, _owed(weights, due, drawn) if start else weights)
            stages.append(_Stage(start, drawn, quota))
            drawn = [before + count for before, count in zip(drawn, quota.counts(draws), strict=True)]
        return stages


def _owed(weights: Sequence[float], due: Sequence[float], drawn: Sequence[int]) -> Sequence[float]:
    """Weights that make up for earlier stages' rounding, which could otherwise starve a small source."""
    owed = [max(d - n, 0.0) if weight else 0.0 for weight, d, n in zip(weights, due, drawn, strict=True)]
    return owed if any(owed) else weights
