from dataclasses import dataclass

import numpy as np
import torch

from mixtune.data import form as forms
from mixtune.data.store.rows import ranges
from mixtune.mixing.batches import Batch
from mixtune.objectives.kto import KtoConfig
from mixtune.objectives.preference import PreferenceObjective, Replies, examples_of
from mixtune.objectives.reference import Reference
from mixtune.objectives.transforms import Origin, Policy, Transform


def mismatched(batch: Batch, seq_len: int) -> Batch:
    """Each prompt with the reply of the example before it. There are none unless there are two."""
    if len(examples := examples_of(batch)) < 2 or not batch.step:
        return examples.select([])
    starts, targets = examples.starts, np.flatnonzero(examples.supervised)
    replies = targets[np.searchsorted(targets, starts)]
    prompts = replies - starts
    borrowed = np.minimum(np.roll(examples.lengths - prompts, 1), seq_len - prompts)
    at = ranges(np.stack([starts, np.roll(replies, 1)], 1).ravel(), np.stack([prompts, borrowed], 1).ravel())
    rows, tags = examples.pieces_per_row, {"tag": np.full(len(examples), forms.DESIRABLE)}
    return Batch(examples.ids[at], examples.supervised[at], prompts + borrowed, rows, examples.sources, tags)


@dataclass
class KlEstimate(Transform):
    """Adds "kl", the KL divergence from the reference model, estimated on the batch of all ranks.

    It is 0 in an evaluation, where a reply's loss must not depend on its neighbours."""

    reference: Reference
    seq_len: int

    def __call__(self, batch: Batch, policy: Policy) -> Batch:
        kl = 0.0
        if len(others := mismatched(batch, self.seq_len)):
            before = self.reference(others, policy).per_piece["reference"]
            kl = max(0.0, float((policy.logprobs(others, f"step {batch.step}") - before).mean()))
        return batch.with_columns(kl=np.full(len(batch.lengths), kl))


class KtoObjective(PreferenceObjective):
    def transforms(self, origin: Origin) -> list[Transform]:
        reference = Reference(origin, also=lambda batch: mismatched(batch, self.setup.seq_len))
        return [reference, KlEstimate(reference, self.setup.seq_len)]

    @staticmethod
    def loss(replies: Replies, settings: KtoConfig) -> tuple[torch.Tensor, torch.Tensor]:
        is_good, columns = replies.columns["tag"] == forms.DESIRABLE, replies.columns
        signs = torch.where(is_good, 1, -1)
        margins = settings.beta * (signs * (replies.logprobs - columns["kl"]) - columns["reference"])
        weights = torch.where(is_good, settings.desirable_weight, settings.undesirable_weight)
        return weights * torch.sigmoid(-margins), margins


create = KtoObjective
