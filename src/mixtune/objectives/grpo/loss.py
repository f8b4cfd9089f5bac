from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mixtune.launch.world import AllRanksFailed, World
from mixtune.mixing.batches import Batch
from mixtune.models.head import ChunkedHead
from mixtune.models.rope import rope_switch
from mixtune.objectives.decoder import DecoderObjective, without_dropout
from mixtune.objectives.grpo import OF_REPLIES, OF_TOKENS
from mixtune.objectives.grpo.groups import Groups, with_usual_columns
from mixtune.objectives.micro_batches import MicroBatch, Splitter
from mixtune.objectives.transforms import Origin, Transform

# The clip leaves a bad reply's ratio unbounded above. This bounds it (Ye et al., 2020).
_MAX_RATIO = 3.0
_MAX_GAP = 1.0  # In nats a token. Rounding to 16 bits makes a few hundredths.
_REPEATED = 8  # So many tokens of a prompt that is read again cost one's memory: only their keys are copied.


@dataclass(frozen=True)
class GroupSplitter(Splitter):
    """Keeps a group's replies in one micro-batch, as far as they fit, so that their prompt is read once."""

    def _parts(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Per piece, whether it follows the one before it; and at each part's first piece, its size."""
        sizes, follows = super().sizes(batch), np.zeros(len(batch.lengths), bool)
        if not self.packed or self.rope_switch:
            return follows, sizes
        rows, replies, first = batch.piece_rows, batch.sum_by_piece(batch.supervised), -1
        for piece in np.flatnonzero(batch.per_token["is_reply"][batch.starts]).tolist():
            more = replies[piece] + 1 + (sizes[piece] - replies[piece]) // _REPEATED
            if first >= 0 and rows[first] == rows[piece] and sizes[first] + more <= self.tokens:
                sizes[first], sizes[piece], follows[piece] = sizes[first] + more, 0, True
            else:
                first = piece
        return follows, sizes

    def sizes(self, batch: Batch) -> np.ndarray:
        return self._parts(batch)[1]

    def size(self, batch: MicroBatch) -> int:
        return super().size(batch) - sum(length - length // _REPEATED for length in batch.prefix_lengths)

    def collate(self, batch: Batch, group: np.ndarray) -> MicroBatch:
        follows = self._parts(batch)[0]
        part = np.cumsum(~follows)
        pieces = np.flatnonzero(np.isin(part, part[group]))
        return self.predicting(batch, pieces, follows[pieces])

    def sample(self, lengths: list[int]) -> Batch:
        return with_usual_columns(super().sample(lengths))


class GrpoObjective(DecoderObjective):
    head_function: Any = staticmethod(ChunkedHead.position_losses)

    def adapt_model(self) -> None:
        super().adapt_model()
        without_dropout(self.model)  # The sampler has none.

    def transforms(self, origin: Origin) -> list[Transform]:
        return [Groups(self.settings, self.setup.seed, origin)]

    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        switch = rope_switch(self.model.config.get_text_config())
        return GroupSplitter(world, self.paths.packed, tokens, None, switch)

    def count(self, batch: Batch) -> np.ndarray:
        """A held-out prompt is one term, unless no reward applied to it."""
        return super().count(batch) + ~np.isnan(batch.per_piece.get("reward", np.nan))

    def weights(self, batch: Batch) -> np.ndarray:
        return batch.per_piece["weight"]

    def held_out(self, batch: Batch, terms: np.ndarray) -> np.ndarray:
        """A prompt's loss is minus its reward, so that whatever goes by eval/loss goes by that."""
        columns = np.stack([batch.per_piece[name] for name in ("reward", *OF_REPLIES)], 1)
        columns[:, 0] *= -1
        is_scored = ~np.isnan(columns[:, 0])
        terms[is_scored] = np.pad(columns[is_scored], [(0, 0), (0, len(OF_TOKENS))], constant_values=np.nan)
        return terms

    def check_first_pass(self, batch: Batch, terms: np.ndarray) -> None:
        gaps = terms[:, 1 + self.settings.measures.index("logprob_gap")]
        if (gap := np.nansum(gaps) / max(1, self.count(batch)[~np.isnan(gaps)].sum())) > _MAX_GAP:
            raise AllRanksFailed(
                f"in step {batch.step} the sampler's log-probabilities are {gap:.2f} a token away from the "
                "trainer's, so it does not sample from this model. Try objective.engine=native, a wider "
                "train.precision, or adapter.dropout=0."
            )

    def summed_loss(self, batch: MicroBatch, upstream: float) -> tuple[torch.Tensor, torch.Tensor]:
        settings, columns = self.settings, batch.per_target
        logprobs = self.token_logprobs(batch, None if settings.temperature == 1 else "temperature")
        if batch.wants_logprobs:
            return logprobs.sum(), logprobs.detach()
        is_reply, advantages = columns["is_reply"], columns["advantage"]
        # Against the sampler's own log-probs, one ratio corrects for its rounding and for later updates.
        gaps = torch.where(is_reply, logprobs - columns["sampled"], 0)
        ratios = gaps.clamp(max=20).exp()
        free = ratios.clamp(max=_MAX_RATIO) * advantages
        bounded = ratios.clamp(1 - settings.clip[0], 1 + settings.clip[-1]) * advantages
        losses, absent = -torch.minimum(free, bounded), torch.full_like(ratios, torch.nan)
        kl = absent
        if settings.kl:
            drift = torch.where(is_reply, columns["reference"] - logprobs, 0).clamp(max=20)
            kl = (drift.expm1() - drift) * ratios  # Schulman's k3. With the ratio, its gradient is the KL's.
            losses = losses + settings.kl * kl
        losses = torch.where(is_reply, losses, -logprobs)
        measures = [torch.where(is_reply, x, absent) for x in (gaps.abs(), (bounded < free).float(), kl)]
        terms = torch.stack([losses, *[absent] * len(OF_REPLIES), *measures], 1)
        return (losses * columns["scale"]).sum(), terms.detach()


create = GrpoObjective
