"""Measure sources on a model that has trained on a target, within a budget of rows."""

import numpy as np

from mixtune.config.objective import Format
from mixtune.mixing.batches import Batch
from mixtune.mixing.calibration import Brief, Trainer
from mixtune.mixing.samplers.adaptive import contrast
from mixtune.mixing.samplers.adaptive.aim import Pool
from mixtune.mixing.samplers.adaptive.findings import Estimate, Finding, Verdict

FORWARD = 1 / 3  # What evaluating a row costs, beside training on it.
_WHAT = "the sampler's pilot"
_PAIRS = 4  # The fewest that are added at a time.
_MOST_PAIRS = 256


class Meter:
    """Trains and takes losses, and counts what the pilot has cost in rows."""

    def __init__(self, trainer: Trainer, brief: Brief) -> None:
        self.trainer, self.brief, self.spent = trainer, brief, 0.0

    def train(self, batch: Batch, speed: float) -> None:
        self.spent += len(batch)
        self.trainer.train_on(batch, self.brief.train.lr * speed)

    def losses(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each piece's summed loss, and its number of terms."""
        self.spent += len(batch) * FORWARD
        annotated, terms = self.trainer.measure(batch, _WHAT)
        return terms[:, 0], self.trainer.count(annotated)

    def has_contrast(self, batch: Batch) -> bool:
        """A preference is one in itself, and masked text and bare prompts have none."""
        form = self.brief.form
        return form in (Format.CLASSES, Format.CHATS, Format.EXCHANGES) and "details" not in batch.per_piece

    def fits(self, batch: Batch) -> np.ndarray:
        """For each pair of its examples, by how much exchanging their replies raises the loss of each."""
        if not (versions := contrast.exchanged(batch, self.brief.form, self.brief.train.seq_len)):
            self.spent += 0.1 * len(batch) * FORWARD  # So that looking for pairs comes to an end.
            return np.zeros(0)
        self.spent += 2 * FORWARD * len(batch) * len(versions[0].ids) / len(batch.ids)
        own, exchanged = (self.trainer.plain_losses(version, _WHAT) for version in versions)
        return (exchanged - own).reshape(-1, 2).mean(1)


def measure_fits(meter: Meter, finding: Finding, pools: dict[str, Pool], end: float) -> None:
    """A little at a time, for the source whose verdict matters most and is least sure, until `end`."""
    pools = {name: pool for name, pool in pools.items() if meter.has_contrast(pool.rows(0, 1))}
    fits, read = {name: np.zeros(0) for name in pools}, dict.fromkeys(pools, 0)
    closeness = {name: finding.closeness(name) + 0.2 for name in pools}
    pieces = {
        name: len(sample.lengths) / len(sample) for name in pools if len(sample := pools[name].rows(0, 8))
    }

    def urgency(name: str) -> float:
        fit, pairs = finding.sources[name].fit, len(fits[name])
        if read[name] >= pools[name].size or read[name] * pieces[name] >= 2 * _MOST_PAIRS:
            return 0
        is_clear = fit and pairs >= 2 * _PAIRS and abs(fit.mean) > 1.5 * fit.margin
        is_settled = is_clear or (pairs >= 4 * _PAIRS and finding.verdict(name) is Verdict.UNFIT)
        return closeness[name] ** 2 / (read[name] * pieces[name] + 8 * _PAIRS) * (0.02 if is_settled else 1)

    while pools and urgency(name := max(pools, key=urgency)):
        wanted = max(2 * _PAIRS / pieces[name], read[name] / 3)
        if (count := int(min(wanted + 0.99, (end - meter.spent) / (2 * FORWARD)))) * pieces[name] < 2:
            return
        fits[name] = np.append(fits[name], meter.fits(pools[name].rows(read[name], count)))
        read[name] += count
        finding.sources[name].fit = Estimate.of(fits[name])
