"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024)."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from mixtune.data import form as forms
from mixtune.data.store.rows import ranges
from mixtune.mixing.batches import Batch
from mixtune.training.objectives import preference


def mismatched(examples: Batch, seq_len: int) -> Batch:
    """Each prompt with the reply of the example before it. There are none unless there are two."""
    if len(examples) < 2:
        return examples.select([])
    starts, targets = examples.starts, np.flatnonzero(examples.supervised)
    replies = targets[np.searchsorted(targets, starts)]
    prompts = replies - starts
    borrowed = np.minimum(np.roll(examples.lengths - prompts, 1), seq_len - prompts)
    at = ranges(np.stack([starts, np.roll(replies, 1)], 1).ravel(), np.stack([prompts, borrowed], 1).ravel())
    rows, tags = examples.pieces_per_row, np.full(len(examples), forms.DESIRABLE)
    return Batch(examples.ids[at], examples.supervised[at], prompts + borrowed, rows, examples.sources, tags)


class Objective(preference.Objective):
    drift = 0.0  # The step's estimate of the KL divergence from the first model.

    def _mismatched(self, batch: Batch) -> Batch:
        return mismatched(preference.examples_of(batch), self.setup.seq_len)

    def referenced(self, batch: Batch, trained: bool) -> Iterator[Batch]:
        yield from super().referenced(batch, trained)
        if trained:
            yield self._mismatched(batch)

    def begin_step(self, batch: Batch, evaluate: Callable[[Batch], np.ndarray]) -> None:
        """From the batch of all ranks, so that their number changes nothing."""
        self.drift = 0.0
        if len(others := self._mismatched(batch)):
            margins = evaluate(others)[:, preference.MARGIN].sum()
            self.drift = max(0.0, float(margins) / self.setup.settings.beta / len(others))

    def judge(self, gains: torch.Tensor, tags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        settings, signs = self.setup.settings, torch.where(tags == forms.DESIRABLE, 1.0, -1.0).double()
        # A held-out reply's loss must not depend on its neighbours.
        margins = settings.beta * (gains - signs * self.drift * self.training)
        weights = torch.where(signs > 0, settings.desirable_weight, settings.undesirable_weight)
        return weights * torch.sigmoid(-margins), margins
