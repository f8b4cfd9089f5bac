"""What losses on preferences share. An example is a pair of replies, or one reply with a verdict.

Sources without preferences are trained beside them, on their tokens.
"""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mixtune.config.objective import Format
from mixtune.data import form as forms
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.models.head import ChunkedHead
from mixtune.models.rope import rope_switch
from mixtune.objectives.decoder import DecoderObjective, without_dropout
from mixtune.objectives.micro_batches import MicroBatch, Splitter, as_tensor

_TIE = 1e-3  # In nats. A smaller difference from the reference is rounding error.


class Replies(NamedTuple):
    """[replies] each, in float64. A chosen reply is followed by its rejected one."""

    logprobs: torch.Tensor  # Summed over its tokens.
    tokens: torch.Tensor
    columns: dict[str, torch.Tensor]  # The batch's, with "tag" and whatever the transforms added.


def first_pieces(batch: Batch) -> np.ndarray:
    """The index of the first piece of each example with a preference."""
    return np.flatnonzero(~np.isin(batch.per_piece["tag"], (forms.SUPERVISED, forms.REJECTED)))


def examples_of(batch: Batch) -> Batch:
    """The examples with a preference, one per row."""
    tags = batch.per_piece["tag"]
    firsts = np.flatnonzero(tags != forms.REJECTED)
    sizes, sources = np.diff(firsts, append=len(tags)), batch.piece_sources[firsts]
    apart = dataclasses.replace(batch, pieces_per_row=sizes, sources=sources)
    return apart.select(np.flatnonzero(tags[firsts] != forms.SUPERVISED))


def term_weights(batch: Batch, supervised_weight: float) -> tuple[float, float]:
    """Of an example, and of a token of a source without preferences. Each kind's mean counts by its rows."""
    is_plain = batch.per_piece["tag"] == forms.SUPERVISED
    share = len(np.unique(batch.piece_rows[is_plain])) / len(batch)
    tokens = int(batch.sum_by_piece(batch.supervised)[is_plain].sum())
    return (1 - share) / max(1, len(first_pieces(batch))), supervised_weight * share / max(1, tokens)


@dataclass(kw_only=True)
class PreferenceBatch(MicroBatch):
    """Its terms are the examples, and then the tokens of sources without preferences."""

    target_places: torch.Tensor  # [supervised], the token's piece, counted within this micro-batch
    target_owners: torch.Tensor  # [supervised], and within the whole batch
    replies: torch.Tensor  # which of its pieces have a preference
    plain: torch.Tensor  # which of the supervised tokens are of the others
    shares: tuple[float, float]  # `term_weights`, over the larger of the two.
    pairs: int

    @property
    def examples(self) -> int:
        return len(self.lengths) - self.pairs

    def for_logprobs(self) -> MicroBatch:
        return dataclasses.replace(super().for_logprobs(), owners=self.target_owners)

    def with_one_target(self) -> MicroBatch:
        cut: dict[str, Any] = {name: getattr(self, name)[:1] for name in ("target_places", "plain")}
        return dataclasses.replace(super().with_one_target(), **cut)


@dataclass(frozen=True)
class PairSplitter(Splitter):
    supervised_weight: float = 1.0

    def longest(self, batch: Batch) -> np.ndarray:
        is_chosen = batch.per_piece["tag"] == forms.CHOSEN
        return np.maximum(batch.lengths, np.roll(batch.lengths, -1) * is_chosen)

    def sizes(self, batch: Batch) -> np.ndarray:
        """A pair counts at its first piece, so that it is never split."""
        sizes, tags = super().sizes(batch), batch.per_piece["tag"]
        both = sizes + np.roll(sizes, -1) if self.packed else 2 * self.longest(batch)
        return np.where(tags == forms.CHOSEN, both, sizes) * (tags != forms.REJECTED)

    def sample(self, lengths: list[int]) -> Batch:
        return super().sample(lengths).with_columns(tag=np.full(len(lengths), forms.SUPERVISED))

    def collate(self, batch: Batch, group: np.ndarray) -> MicroBatch:
        tags = batch.per_piece["tag"]
        pieces = np.repeat(group, 1 + (tags[group] == forms.CHOSEN))
        follows = np.append(False, pieces[1:] == pieces[:-1])
        pieces += follows
        micro = self.predicting(batch, pieces, follows)
        places = np.repeat(np.arange(len(pieces)), batch.sum_by_piece(batch.supervised)[pieces])
        is_plain = tags[pieces] == forms.SUPERVISED
        weights = term_weights(batch, self.supervised_weight)
        micro.owners = as_tensor(np.append(pieces[~is_plain & ~follows], pieces[places[is_plain[places]]]))
        return PreferenceBatch(
            **vars(micro),
            target_places=as_tensor(places),
            target_owners=as_tensor(pieces[places]),
            replies=as_tensor(np.flatnonzero(~is_plain)),
            plain=as_tensor(np.flatnonzero(is_plain[places])),
            shares=(weights[0] / max(weights), weights[1] / max(weights)),
            pairs=int(follows.sum()),
        )


class PreferenceObjective(DecoderObjective):
    head_function: Any = staticmethod(ChunkedHead.position_losses)

    @staticmethod
    @abstractmethod
    def loss(replies: Replies, settings: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """[examples] each: the loss, and the margin, which is above 0 where the model has it right."""

    def adapt_model(self) -> None:
        super().adapt_model()
        without_dropout(self.model)  # With it, the model would differ from its reference at the start.

    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        switch = rope_switch(self.model.config.get_text_config())
        return PairSplitter(world, self.paths.packed, tokens, rows, switch, self.settings.supervised_weight)

    def heaviest_batch(self, seq_len: int, rows: int) -> MicroBatch:
        """Each side of a pair may be as long as a row."""
        rows = max(2, rows) if self.settings.examples is Format.PAIRS else rows
        return super().heaviest_batch(seq_len, rows)

    def count(self, batch: Batch) -> np.ndarray:
        tags = batch.per_piece["tag"]
        return np.where(tags == forms.SUPERVISED, super().count(batch), tags != forms.REJECTED)

    def weights(self, batch: Batch) -> np.ndarray:
        of_example, of_token = term_weights(batch, self.settings.supervised_weight)
        return np.where(batch.per_piece["tag"] == forms.SUPERVISED, of_token, of_example)

    def example_numbers(self, batch: Batch) -> np.ndarray:
        return np.cumsum(batch.per_piece["tag"] != forms.REJECTED) - 1

    def summed_loss(self, batch: PreferenceBatch, upstream: float) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = self.token_logprobs(batch).double()  # A margin is a small difference of large sums.
        if batch.wants_logprobs:
            return logprobs.sum().float(), logprobs.detach()
        losses = margins = logprobs[:0]
        if len(batch.replies):
            sums = logprobs.new_zeros(len(batch.lengths), 2).index_add(
                0, batch.target_places, torch.stack([logprobs, torch.ones_like(logprobs)], 1)
            )[batch.replies]
            columns = {name: column[batch.replies] for name, column in batch.per_piece.items()}
            losses, margins = self.loss(Replies(sums[:, 0].contiguous(), sums[:, 1], columns), self.settings)
        plain = -logprobs.index_select(0, batch.plain)
        total = batch.shares[0] * losses.sum() + batch.shares[1] * plain.sum()
        right = (1 + margins.sign() * (margins.abs() > _TIE * self.settings.beta)) / 2
        unmeasured = torch.full_like(plain, torch.nan)
        terms = [torch.stack(x, 1) for x in ((losses, right, margins), (plain, unmeasured, unmeasured))]
        return total.float(), torch.cat(terms).detach()
