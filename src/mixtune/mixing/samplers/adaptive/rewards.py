"""How much a rewarded source has to teach now, from the groups that the run has sampled anyway."""

import dataclasses
import math
from statistics import NormalDist

import numpy as np

_RECENT, _LASTING = 24, 400  # So many of a source's groups later, one counts 1/e as much.


@dataclasses.dataclass
class History:
    teaching: float = 0.0  # Recent groups whose rewards differed,
    groups: float = 0.0  # and all.
    # For a line through its rewards by step, the sums of 1, x, y, x², xy and y², by group. Then the steps.
    sums: list[float] = dataclasses.field(default_factory=lambda: [0.0] * 7)

    def add(self, step: int, groups: int, equal: float, reward: float | None) -> None:
        fading = math.exp(-groups / _RECENT)
        self.teaching, self.groups = (
            self.teaching * fading + groups * (1 - equal),
            self.groups * fading + groups,
        )
        if reward is not None:
            terms = [*(groups * np.array([1, step, reward, step**2, step * reward, reward**2])), 1]
            self.sums = (np.array(self.sums) * math.exp(-groups / _LASTING) + terms).tolist()

    def trend(self) -> tuple[float, float]:
        """The rise of its reward in a step, and the standard error of that."""
        count, x, y, xx, xy, yy, steps = self.sums
        if steps < 4 or (spread := xx - x * x / count) <= 0:
            return 0.0, math.inf
        slope = (xy - x * y / count) / spread
        return slope, math.sqrt(max(0.0, yy - y * y / count - slope**2 * spread) / (steps - 2) / spread)

    @property
    def promise(self) -> float:
        """A group teaches only if its rewards differ. But so do those of guesses, which never improve."""
        slope, error = self.trend()
        return (self.teaching + 1) / (self.groups + 2) * NormalDist().cdf(slope / error if error else 0)
