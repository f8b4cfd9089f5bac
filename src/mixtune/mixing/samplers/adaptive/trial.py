"""A short training on one target. It shows when that overfits, and its result judges the other sources."""

import dataclasses
import math

import numpy as np

from mixtune.mixing.batches import Batch
from mixtune.mixing.samplers.adaptive import overfitting, probes
from mixtune.mixing.samplers.adaptive.aim import Pool
from mixtune.mixing.samplers.adaptive.findings import LIKE, Estimate, Finding, Verdict
from mixtune.mixing.samplers.adaptive.probes import FORWARD, Meter

# Of the budget, at most, if there are sources to probe. The rest goes to their fits.
_FOR_TRAINING, _FOR_TRANSFER, _FOR_OWN_FIT = 0.42, 0.12, 0.06
_MAX_FITTED = 512
_MIN_ROWS, _MAX_ROWS = 4, 64  # That are evaluated of one source.
_MAX_STEPS = 50  # On a target that the run does not repeat.
_LR_GROWTH = 0.6  # A trial reaches 1, 2, 3.2, 5.1, 8.2, ... epochs, weighted by the learning rate.
_EPOCHS = 3  # Before the sources are probed. By then the model has the format, and some of the task.


class Trial:
    """It trains on the target's first rows, and evaluates its last."""

    def __init__(
        self, meter: Meter, target: Pool, others: dict[str, Pool], repeats: bool, budget: float
    ) -> None:
        self._meter, self._others, self._repeats = meter, others, repeats
        self._budget, self._end, size = budget, meter.spent + budget, meter.brief.schedule.batch_size
        for_training = budget * (_FOR_TRAINING if others else 1)
        if repeats:
            count, self._epochs = int(for_training / (_EPOCHS + (_EPOCHS + 1) * FORWARD / 2)), _EPOCHS
            count = min(2 * target.size // 3, max(count, _MIN_ROWS))
        else:
            for_training = min(for_training, _MAX_STEPS * size)
            count = min(3 * target.size // 4, int(for_training))
            self._epochs = min(_EPOCHS, round(for_training / max(1, count)))
        held = np.clip(count // (2 if repeats else 3), _MIN_ROWS, _MAX_ROWS)
        self._held = target.last(min(target.size - count, int(held)))
        fitted = max(len(self._held), min(int(_FOR_OWN_FIT * budget / (2 * FORWARD)), _MAX_FITTED))
        self._fitted = target.last(min(target.size - count, fitted))
        self._epoch_cost = count + len(self._held) * FORWARD
        # The same batch again and again is learnt more slowly than the run's changing ones. So a lone
        # batch is halved, and the rate lowered as suits Adam.
        is_lone = 1 < count <= size < target.size
        steps, self._gentler = 2 if is_lone else -(-count // size), math.sqrt(0.5) if is_lone else 1.0
        chunks = np.array_split(np.arange(count), steps) if count else []
        self._parts = [dataclasses.replace(target.read(chunk), step=-1) for chunk in chunks]
        self._curve: list[tuple[float, float]] = []

    def run(self, finding: Finding, trains: bool) -> None:
        """Fill in `finding`. Without training, the sources' fits are those under the first weights."""
        meter, tokens = self._meter, 0
        if trains and self._parts and 1.5 * self._epoch_cost <= self._budget:
            samples = self._samples(finding)
            meter.trainer.start([self._held, *samples.values(), *self._parts])
            first, counts = self._evaluate(0.0)
            if self._others:
                self._probe(finding, samples, first, counts)
            while self._repeats and not self._has_turned and self._can_afford(self._end):
                self._epoch()
            tokens = int(counts.sum())
        else:
            probes.measure_fits(meter, finding, self._others, self._end)
        if self._repeats:
            finding.curve = self._curve if len(self._curve) > 2 else []
            finding.passes = overfitting.epochs(finding.curve, tokens)

    def _probe(
        self, finding: Finding, samples: dict[str, Batch], first: np.ndarray, counts: np.ndarray
    ) -> None:
        meter, has_contrast = self._meter, self._meter.has_contrast(self._held)
        before = {name: meter.losses(batch) for name, batch in samples.items()}
        reserved = FORWARD * sum(map(len, samples.values())) + 0.25 * self._budget * has_contrast
        last = self._epoch()
        while len(self._curve) <= self._epochs and self._can_afford(self._end - reserved):
            last = self._epoch()
        own = finding.own
        own.transfer = Estimate.of(first - last, counts)
        own.fit = Estimate.of(meter.fits(self._fitted)) if has_contrast else own.transfer
        for name, (losses, terms) in before.items():
            finding.sources[name].transfer = Estimate.of(losses - meter.losses(samples[name])[0], terms)
        probes.measure_fits(meter, finding, self._others, self._end)
        for name, batch in samples.items():
            if not (fall := (probe := finding.sources[name]).transfer):
                continue
            if not meter.has_contrast(batch):  # The fall itself judges it. That of an unlike one says little.
                probe.fit = fall if fall.low > 0 or probe.likeness > LIKE else None
            elif finding.verdict(name) in (Verdict.UNDECIDED, Verdict.UNTRIED) and not finding.reference:
                # The model finds no sense in the target either. Plain text has no labels to be wrong.
                probe.fit = (
                    fall if fall.low > 0 and (~batch.supervised).sum() == len(batch.lengths) else probe.fit
                )

    def _samples(self, finding: Finding) -> dict[str, Batch]:
        """Rows of as many sources as the budget allows, those most like the target first."""
        part = _FOR_TRANSFER if self._meter.has_contrast(self._held) else 0.9 - _FOR_TRAINING
        rows = int(min(part * self._budget, self._budget - 1.5 * self._epoch_cost) / (2 * FORWARD))
        ranked = sorted(self._others, key=lambda name: -finding.sources[name].likeness)[: rows // _MIN_ROWS]
        return {name: self._others[name].last(min(_MAX_ROWS, rows // len(ranked))) for name in ranked}

    def _can_afford(self, end: float) -> bool:
        return self._meter.spent + self._epoch_cost <= end

    @property
    def _has_turned(self) -> bool:
        return len(self._curve) > 2 and self._curve[-1][1] > self._curve[-2][1]

    def _epoch(self) -> np.ndarray:
        """Returns the losses of the held rows after it."""
        done, made = self._curve[-1][0], (len(self._curve) - 1) * len(self._parts)
        # At a low learning rate overfitting is many epochs away, so later epochs use a higher one.
        speed = max(1.0, _LR_GROWTH * done)
        for step, part in enumerate(self._parts, made + 1):
            self._meter.train(dataclasses.replace(part, step=-step), speed * self._gentler)
        return self._evaluate(done + speed)[0]

    def _evaluate(self, epochs: float) -> tuple[np.ndarray, np.ndarray]:
        losses, counts = self._meter.losses(self._held)
        self._curve.append((epochs, float(losses.sum() / max(1, counts.sum()))))
        return losses, counts
