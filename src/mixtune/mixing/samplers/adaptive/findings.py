"""What the pilot measured, and the verdict on each source. The shares and the account both follow from it."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mixtune.mixing.noise import standard_error

LEVEL = 0.99  # Of every interval. A pilot makes many tests, and a harmful source must not pass one by luck.
FILLER = 0.02  # The worth of a sound source that is nothing like the target.
LIKE, _SAME = 0.5, 0.9  # Likenesses.
_RELATED = 0.35  # A closeness.
_BETTER = 1.5  # The most by which a source's fit counts as better than the target's.
# A source is held to the target's fit, up to this many nats: longer replies have more, and are no sounder.
_CLEAR = 9.0  # Prose has 5 to 20, and shuffled words up to 3, as the parts of a word still belong together.


class Estimate(NamedTuple):
    mean: float
    margin: float  # The true mean is within so much of it.

    @staticmethod
    def of(sums: np.ndarray, counts: np.ndarray | float = 1.0) -> "Estimate | None":
        """The ratio of the totals, from independent examples."""
        from scipy.special import stdtrit

        counts = np.broadcast_to(counts, sums.shape)
        sums, counts = sums[counts > 0], counts[counts > 0]
        if (examples := len(sums)) < 3 or (error := standard_error(sums, counts)) is None:
            return None
        mean = float(sums.sum() / counts.sum())
        return Estimate(mean, error * float(stdtrit(examples - 1, (1 + LEVEL) / 2)))

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin


class Verdict(enum.Enum):
    HELPS = enum.auto()
    SOUND = enum.auto()  # Its examples are right, but they are about something else.
    CONTRADICTS = enum.auto()
    UNFIT = enum.auto()
    UNDECIDED = enum.auto()
    UNTRIED = enum.auto()


@dataclasses.dataclass
class Probe:
    """Of one source, once the model has trained on a target."""

    likeness: float = 1.0  # Of its prompts to the target's, from 0 to 1.
    transfer: Estimate | None = None  # The fall of its loss.
    fit: Estimate | None = None  # By how much more its replies are expected under their own prompts.

    @property
    def is_judged_by_transfer(self) -> bool:
        """As where it has no replies to exchange."""
        return self.fit is not None and self.fit == self.transfer


@dataclasses.dataclass
class Finding:
    """What the pilot learnt of one target."""

    curve: list[tuple[float, float]] = dataclasses.field(default_factory=list)  # Its loss by epoch.
    passes: float | None = None  # The epochs before it overfits; None if the run hardly repeats it.
    own: Probe = dataclasses.field(default_factory=Probe)  # Of its examples that the trial left out.
    sources: dict[str, Probe] = dataclasses.field(default_factory=dict)  # Those that are no target.
    planned: float | None = None  # The epochs that the run gives it, counted as `passes` are.

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Finding":
        def probe(likeness: float = 1.0, transfer: Any = None, fit: Any = None) -> Probe:
            return Probe(likeness, transfer and Estimate(*transfer), fit and Estimate(*fit))

        sources = {name: probe(**each) for name, each in values.get("sources", {}).items()}
        return Finding(
            values["curve"], values["passes"], probe(**values.get("own", {})), sources, values.get("planned")
        )

    def closeness(self, name: str) -> float:
        """From 0 to 1, whether it is right or wrong.

        The target lowers a source's loss about as much as that source would lower the target's."""
        probe, own = self.sources[name], self.own.transfer
        if not (probe.transfer and own):
            return 0.75 * probe.likeness
        unrelated = self.unrelated
        transfer = (probe.transfer.mean - unrelated) / max(own.mean - unrelated, own.margin, 1e-9)
        return (probe.likeness + min(1.0, max(0.0, transfer))) / 2

    @property
    def unrelated(self) -> float:
        """The transfer of a source that is nothing like the target. Any training raises its loss."""
        falls = [each.transfer.mean for each in self.sources.values() if each.transfer] or [0.0]
        return min(0.0, float(np.quantile(falls, 0.5 if len(falls) > 8 else 0)))

    def verdict(self, name: str) -> Verdict:
        if not (fit := self.sources[name].fit):
            return Verdict.UNTRIED
        if fit.high < 0:
            return Verdict.CONTRADICTS
        clear = min(self._reference_for(name), _CLEAR)
        if fit.low > 0 and fit.mean > clear / 3:
            return Verdict.HELPS if self.closeness(name) > _RELATED else Verdict.SOUND
        return Verdict.UNFIT if fit.high < clear / 2 else Verdict.UNDECIDED

    def guess(self, name: str, boldly: bool = False) -> float:
        """The worth of a source that has no verdict, for a run that the sound ones cannot fill.

        A wrong source that is like the target does the most harm, so a like one must at least seem right."""
        if self.verdict(name) not in (Verdict.UNDECIDED, Verdict.UNTRIED):
            return 0.0
        probe, least = self.sources[name], min(self._reference_for(name), _CLEAR) / 3
        if (fit := probe.fit) and fit.mean <= 0:
            return 0.0
        if boldly or (fit and fit.mean > max(0.6 * fit.margin, least)):
            return self._worth_if_sound(name)
        return FILLER / 2 * (probe.likeness < LIKE)

    def worth(self, name: str) -> float:
        """Of a row of the source, where one of the target is worth 1."""
        return self._worth_if_sound(name) if self.verdict(name) in (Verdict.HELPS, Verdict.SOUND) else 0.0

    def _worth_if_sound(self, name: str) -> float:
        """Wrong replies among right ones lower a fit. It counts by as much as it clearly differs."""
        fit, own, ratio = self.sources[name].fit, self.own.fit, 1.0
        if fit and own and self._reference_for(name):
            gap, doubt = fit.mean - own.mean, math.hypot(fit.margin, own.margin) / 3
            ratio += math.copysign(max(0.0, abs(gap) - doubt), gap) / own.mean
        # Longer replies have a higher fit too, so it is a merit only in a source just like the target.
        most = _BETTER if self.sources[name].likeness > _SAME else 1.0
        return max(FILLER, self.closeness(name) ** 2 * math.sqrt(min(max(ratio, 0.0), most)))

    def _reference_for(self, name: str) -> float:
        return self.reference * (self.sources[name].is_judged_by_transfer == self.own.is_judged_by_transfer)

    @property
    def reference(self) -> float:
        """The target's own fit, if the trial has shown that it has one."""
        fit = self.own.fit
        return fit.mean if fit and fit.mean > fit.margin / 2 else 0.0
