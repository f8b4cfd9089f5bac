"""Which rows make up each step's global batch, as a pure function of the step."""

import bisect
import dataclasses
import functools
import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from mixtune.mixing.order import Order
from mixtune.mixing.shares import normalised

FORMAT_VERSION = 1
MAX_ROWS = 2**62  # A run's draws are counted in 64 bits.


class Quota:
    """Splits draws down a Huffman tree of the weights, rounding to the nearest at each fork.

    No count ever falls as n grows. Each fork adds at most half a draw of error, which the forks below
    scale down, and a Huffman tree's weights grow at least like the Fibonacci numbers towards the root. So
    a source is always within (1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2 < 1.68 draws of n times its share.
    The arithmetic is on whole numbers of any size, so that no weight is too small and no n too large.
    """

    def __init__(self, names: Sequence[str], weights: Sequence[float]) -> None:
        fractions = [Fraction(weight) for weight in weights]
        scale = math.lcm(*(fraction.denominator for fraction in fractions))
        # Names break ties, so that the order in which sources are listed changes nothing.
        heap = [
            (int(fraction * scale), name, source)
            for source, (name, fraction) in enumerate(zip(names, fractions, strict=True))
            if fraction
        ]
        heapq.heapify(heap)
        # A subtree's draws wait in the slot of one of its sources, so counting needs no other storage.
        self._forks: list[tuple[int, int, int, int]] = []
        while len(heap) > 1:
            (light, _, leaves), (heavy, name, stays) = heapq.heappop(heap), heapq.heappop(heap)
            self._forks.append((stays, leaves, light, light + heavy))
            heapq.heappush(heap, (light + heavy, name, stays))
        self._forks.reverse()
        self._root = heap[0][2]
        self._sources = len(names)

    def counts(self, draws: np.ndarray) -> np.ndarray:
        """A line of each source's count for each number in `draws`."""
        counts = np.zeros((self._sources, len(draws)), object)  # Python's integers, which do not overflow.
        counts[self._root] = draws.astype(object)
        for stays, leaves, light, total in self._forks:
            counts[leaves] = (counts[stays] * (2 * light) + total) // (2 * total)
            counts[stays] -= counts[leaves]
        return counts.T.astype(np.int64)


class _Stage(NamedTuple):
    start: int  # The step before its first.
    drawn: np.ndarray  # Each source's draws by then.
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
    provisional: bool = False  # Whether a pilot is still to choose the weights.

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
        """The epochs that the whole run makes over each source."""
        drawn = self.counts(self.steps)
        return {name: drawn[name] / max(rows, 1) for name, rows in zip(self.names, self.rows, strict=True)}

    def shares_at(self, step: int) -> dict[str, float]:
        return dict(zip(self.names, normalised(self.weights[self._stage_of(step)]), strict=True))

    def counts(self, step: int) -> dict[str, int]:
        """The rows drawn from each source in steps 1 to `step`."""
        return dict(zip(self.names, self.count_table(step, step)[0].tolist(), strict=True))

    def count_table(self, first: int, last: int) -> np.ndarray:
        """`counts` of steps `first` to `last`, as an array of steps by sources."""
        draws, rows = (1, self.batch_size) if self.homogeneous else (self.batch_size, 1)
        parts = []
        for stage in range(self._stage_of(first), self._stage_of(last) + 1):
            start, drawn, quota = self._stages[stage]
            end = min(last, self.ends[stage])
            parts.append(drawn + quota.counts((np.arange(first, end + 1) - start) * draws))
            first = end + 1
        return np.concatenate(parts) * rows

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The source and the row within it of each of the step's rows, grouped by source."""
        sources, rows = self.span(step, step)
        return sources[0], rows[0]

    def span(self, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        """`batch` of steps `first` to `last`, as two arrays of steps by rows."""
        counts = self.count_table(first - 1, last)
        taken = (counts[1:] - counts[:-1]).ravel()
        cells = np.repeat(np.arange(len(taken)), taken)
        draws = np.arange(len(cells)) + (counts[1:].ravel() - taken.cumsum())[cells]
        sources = cells % len(self.names)
        shape = -1, self.batch_size
        return sources.reshape(shape), self._order.rows(sources, draws).reshape(shape)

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
            raise IndexError(f"the run has steps 1 to {self.steps} only")
        return bisect.bisect_left(self.ends, step)

    @functools.cached_property
    def _order(self) -> Order:
        return Order(self.names, self.rows, self.seed)

    @functools.cached_property
    def _stages(self) -> list[_Stage]:
        stages = []
        drawn, due = np.zeros(len(self.names), np.int64), np.zeros(len(self.names))
        for start, end, weights in zip([0, *self.ends], self.ends, self.weights, strict=False):
            draws = (end - start) * (1 if self.homogeneous else self.batch_size)
            due = due + np.array(normalised(weights)) * draws
            quota = Quota(self.names, _catching_up(weights, due, drawn) if start else weights)
            stages.append(_Stage(start, drawn, quota))
            drawn = drawn + quota.counts(np.array([draws]))[0]
        return stages


def _catching_up(weights: Sequence[float], due: np.ndarray, drawn: np.ndarray) -> Sequence[float]:
    """Weights that make up for earlier stages' rounding, which could otherwise starve a small source."""
    behind = np.where(np.array(weights, bool), np.maximum(due - drawn, 0), 0).tolist()
    return behind if any(behind) else weights
