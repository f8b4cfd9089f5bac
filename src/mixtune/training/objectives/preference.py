"""What DPO and KTO share.

An example is a pair, or one reply with a verdict. Its score is the log-probability of what is preferred, less
that of what is not. Its margin is beta times what training has added to that score.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash

from mixtune.data import form as forms
from mixtune.mixing.batches import Batch
from mixtune.models.head import position_losses
from mixtune.models.rope import rope_switch
from mixtune.training.micro_batches import MicroBatch, Splitter, as_tensor
from mixtune.training.objectives import causal
from mixtune.training.world import World

MARGIN = 2  # Its column among the terms.
_TIE = 1e-3  # In nats. Below it, rounding alone tells a score from its reference.


class Unreferenced(Batch):
    """Examples whose margins are taken from 0, and so give their scores."""


def tags_of(batch: Batch) -> np.ndarray:
    assert batch.tags is not None
    return batch.tags


def examples_of(batch: Batch) -> Batch:
    """Those with a preference, each as a row."""
    tags = tags_of(batch)
    firsts = np.flatnonzero(tags != forms.REJECTED)
    sizes, sources = np.diff(firsts, append=len(tags)), batch.piece_sources[firsts]
    apart = dataclasses.replace(batch, pieces_per_row=sizes, sources=sources)
    return apart.select(np.flatnonzero(tags[firsts] != forms.SUPERVISED))


def keys_of(batch: Batch, firsts: np.ndarray) -> list[int]:
    """For the examples that start at these pieces, a hash of all that decides their scores."""
    tags, starts = tags_of(batch)[firsts], batch.starts
    lasts = firsts + (tags == forms.CHOSEN)
    spans = np.stack([starts[firsts], starts[lasts] + batch.lengths[lasts], batch.lengths[firsts] * 8 + tags])
    return [
        xxhash.xxh3_64_intdigest(
            batch.ids[start:end].astype("<u4").tobytes() + batch.supervised[start:end].tobytes(), seed
        )
        for start, end, seed in spans.T.tolist()
    ]


def term_weights(batch: Batch, supervised_weight: float) -> tuple[float, float]:
    """Of an example, and of a token of a source without preferences. Each kind's mean counts by its rows."""
    tags = tags_of(batch)
    plain = tags == forms.SUPERVISED
    share = len(np.unique(batch.piece_rows[plain])) / len(batch)
    examples = np.count_nonzero(~plain & (tags != forms.REJECTED))
    tokens = np.count_nonzero(batch.supervised & np.repeat(plain, batch.lengths))
    return (1 - share) / max(1, int(examples)), supervised_weight * share / max(1, int(tokens))


@dataclass(kw_only=True)
class Compared(MicroBatch):
    """Its terms are the examples, and then the tokens of sources without preferences."""

    owners: torch.Tensor  # [supervised], the token's example, or the number of examples if it has none
    signs: torch.Tensor  # [supervised], 1 in what is preferred and -1 in what is not
    plain: torch.Tensor  # which of the supervised tokens have no example
    tags: torch.Tensor  # [examples], of each one's first piece
    references: torch.Tensor  # [examples], the scores before training, in float64
    shares: tuple[float, float]  # `term_weights`, over the larger of the two.
    pairs: int

    @property
    def examples(self) -> int:
        return len(self.lengths) - self.pairs

    def with_one_target(self) -> MicroBatch:
        cut: dict[str, Any] = {name: getattr(self, name)[:1] for name in ("owners", "signs", "plain")}
        return dataclasses.replace(super().with_one_target(), **cut)


@dataclass(frozen=True)
class PairSplitter(Splitter):
    references: Mapping[int, float] = field(default_factory=dict)
    supervised_weight: float = 1.0

    def longest(self, batch: Batch) -> np.ndarray:
        chosen = tags_of(batch) == forms.CHOSEN
        return np.maximum(batch.lengths, np.roll(batch.lengths, -1) * chosen)

    def sizes(self, batch: Batch) -> np.ndarray:
        """A pair counts at its first piece, so that nothing parts it."""
        sizes, tags = super().sizes(batch), tags_of(batch)
        both = sizes + np.roll(sizes, -1) if self.packed else 2 * self.longest(batch)
        return np.where(tags == forms.CHOSEN, both, sizes) * (tags != forms.REJECTED)

    def sample(self, lengths: list[int]) -> Batch:
        return dataclasses.replace(super().sample(lengths), tags=np.full(len(lengths), forms.SUPERVISED))

    def collate(self, batch: Batch, group: np.ndarray) -> MicroBatch:
        all_tags = tags_of(batch)
        pieces = np.repeat(group, 1 + (all_tags[group] == forms.CHOSEN))
        follows = np.append(False, pieces[1:] == pieces[:-1])
        pieces += follows
        # With each piece as its own source, `sources` says which piece a target is of.
        made = self.predicting(batch, pieces, np.arange(len(pieces)), follows)
        piece, tags, sources = made.sources.numpy(), all_tags[pieces], batch.piece_sources[pieces]
        is_plain = tags == forms.SUPERVISED
        is_first = ~is_plain & ~follows
        references = [0.0] * int(is_first.sum())
        if not isinstance(batch, Unreferenced):
            references = [self.references[key] for key in keys_of(batch, pieces[is_first])]
        weights = term_weights(batch, self.supervised_weight)
        made.sources = as_tensor(np.append(sources[is_first], sources[piece[is_plain[piece]]]))
        return Compared(
            **vars(made),
            owners=as_tensor(np.where(is_plain, is_first.sum(), is_first.cumsum() - 1)[piece]),
            signs=as_tensor(np.where(np.isin(tags, (forms.REJECTED, forms.UNDESIRABLE)), -1, 1)[piece]),
            plain=as_tensor(np.flatnonzero(is_plain[piece])),
            tags=as_tensor(tags[is_first]),
            references=torch.tensor(references, dtype=torch.float64),
            shares=(weights[0] / max(weights), weights[1] / max(weights)),
            pairs=int(follows.sum()),
        )


class Objective(causal.Objective):
    head_function: Any = staticmethod(position_losses)

    def adapt_model(self) -> None:
        super().adapt_model()
        self.references: dict[int, float] = {}  # By `keys_of`. `training/references.py` fills it.
        # With dropout, the model would differ from its reference before the first step.
        for name, module in self.model.named_modules():
            if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            for key in [
                key for key, value in vars(module).items() if "dropout" in key and type(value) is float
            ]:
                setattr(module, key, 0.0)

    @abstractmethod
    def judge(self, gains: torch.Tensor, tags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each example's loss and margin, from how far its score is above its reference."""

    def referenced(self, batch: Batch, trained: bool) -> Iterator[Batch]:
        """The examples whose references `batch` needs, each as a row."""
        yield examples_of(batch)

    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        switch, weight = (
            rope_switch(self.model.config.get_text_config()),
            self.setup.settings.supervised_weight,
        )
        return PairSplitter(world, self.paths.packed, tokens, rows, switch, self.references, weight)

    def count(self, batch: Batch, sources: int) -> np.ndarray:
        examples = self._examples(batch, sources)
        return np.where(examples > 0, examples, causal.count_tokens(batch, sources))

    def weights(self, batch: Batch, sources: int) -> np.ndarray:
        of_example, of_token = term_weights(batch, self.setup.settings.supervised_weight)
        return np.where(self._examples(batch, sources) > 0, of_example, of_token)

    @staticmethod
    def _examples(batch: Batch, sources: int) -> np.ndarray:
        firsts = ~np.isin(tags_of(batch), (forms.SUPERVISED, forms.REJECTED))
        return np.bincount(batch.piece_sources[firsts], minlength=sources)

    def forward(
        self, batch: Compared, weight: float = 1.0, loss_scale: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        with self.autocast(batch):
            inputs = causal.inputs_of(batch, self.paths)
            if self.paths.chunked_head:
                hidden = causal.predicting(self.model.base_model(**inputs)[0], batch)
                tokens = self.model.get_output_embeddings()(hidden, batch.targets)
            else:
                logits = causal.predicting(self.model(**inputs).logits, batch)
                tokens = causal.token_losses(logits, batch.targets)
        # A margin is a small difference of large sums.
        tokens, scores = tokens.double(), batch.references.new_zeros(len(batch.references) + 1)
        scores = scores.index_add(0, batch.owners, -tokens * batch.signs)[:-1]
        losses, margins = self.judge(scores - batch.references, batch.tags)
        plain = tokens.index_select(0, batch.plain)
        total = batch.shares[0] * losses.sum() + batch.shares[1] * plain.sum()
        right = (1 + margins.sign() * (margins.abs() > _TIE * self.setup.settings.beta)) / 2
        unmeasured = torch.full_like(plain, torch.nan)
        terms = [torch.stack(each, 1) for each in ((losses, right, margins), (plain, unmeasured, unmeasured))]
        return total.float() * (0.0 if batch.idle else weight), torch.cat(terms).detach()
