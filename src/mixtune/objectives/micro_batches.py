"""Cut a global batch into this rank's micro-batches."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mixtune.data.store.rows import ranges
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch, rank_rows

# Pieces with a common prefix of this many tokens, such as a system prompt, compute it only once.
_MIN_PREFIX = 8
_FIRST_ID, _DUMMY_IDS = 4, 23  # Past most padding tokens, and within the smallest vocabulary.


@dataclass
class MicroBatch:
    """The inputs of one forward pass. A piece is an example, or as much of one as a row holds.

    For a causal model, a piece's last token predicts nothing, so it is not among the inputs.
    """

    input_ids: torch.Tensor  # [1, tokens] when packed, else [pieces, longest], padded on the right
    position_ids: torch.Tensor  # [1, tokens], each counted within its piece
    lengths: list[int]  # inputs per piece
    prefix_lengths: list[int]  # how many of its first inputs are left out, because an earlier piece has them
    context: torch.Tensor  # [sum(lengths)], where each piece's inputs lie in the flattened input_ids
    predictors: torch.Tensor  # [supervised], where in the flattened input_ids the next token is supervised
    targets: torch.Tensor  # [supervised], that next token
    owners: torch.Tensor  # [terms of the loss], the piece of the whole batch that each is counted for
    idle: bool = False  # It only keeps this rank in step with the others' collectives.
    prompts: "MicroBatch | None" = None  # What the encoder of an encoder-decoder reads.
    per_piece: dict[str, torch.Tensor] = field(default_factory=dict)  # The batch's columns, at its pieces
    per_target: dict[str, torch.Tensor] = field(default_factory=dict)  # and at its targets.
    wants_logprobs: bool = False  # The terms are then the targets' log-probabilities, and no loss.
    cut: tuple[int, int] | None = None  # Of a `stretch`: where it starts, and the whole's tokens.

    @property
    def examples(self) -> int:
        """The parts that it could be cut into."""
        return len(self.lengths)

    def for_logprobs(self) -> "MicroBatch":
        return dataclasses.replace(self, wants_logprobs=True)

    def with_one_target(self) -> "MicroBatch":
        names = ("predictors", "targets", "owners")
        return dataclasses.replace(self, **{name: getattr(self, name)[:1] for name in names})

    def stretch(self, index: int, count: int) -> tuple["MicroBatch", torch.Tensor]:
        """One of `count` equal parts of a packed sequence, and which of the targets it predicts.

        The targets were found before the cut, so none is lost at an edge. Its pieces are the whole's."""
        tokens = self.input_ids.shape[1]
        length = -(-tokens // count)
        start = index * length
        at = torch.arange(start, start + length, device=self.input_ids.device).clamp(max=tokens - 1)
        places = torch.nonzero(self.predictors // length == index)[:, 0]
        own = dataclasses.replace(
            self,
            input_ids=self.input_ids[:, at],
            position_ids=self.position_ids[:, at],
            predictors=self.predictors[places] - start,
            targets=self.targets[places],
            per_target={name: column[places] for name, column in self.per_target.items()},
            cut=(start, tokens),
        )
        return own, places

    def _map(self, function: Callable[[torch.Tensor], Any]) -> "MicroBatch":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        changed = {name: function(value) for name, value in tensors.items()}
        for name in ("per_piece", "per_target"):
            changed[name] = {key: function(value) for key, value in getattr(self, name).items()}
        return dataclasses.replace(self, **changed, prompts=self.prompts and self.prompts._map(function))

    def pinned(self) -> "MicroBatch":
        return self._map(torch.Tensor.pin_memory)

    def to(self, device: torch.device) -> "MicroBatch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.int64))


def from_pieces(
    ids: np.ndarray,
    supervised: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    owners: np.ndarray,
    packed: bool,
    follows: np.ndarray | None = None,
) -> MicroBatch:
    """The micro-batch of the pieces `ids[start : start + length]`.

    A piece that `follows` begins like the last one that does not, as the second of a pair does."""
    inputs = lengths - 1
    piece = np.repeat(np.arange(len(inputs)), inputs)
    position = np.arange(len(piece)) - (np.cumsum(inputs) - inputs)[piece]
    at, first = starts[piece] + position, np.cumsum(inputs) - inputs
    if packed:
        prefix_owner, prefix_lengths = _shared_prefixes(ids, starts, inputs, follows)
        unshared = position >= prefix_lengths[piece]
        input_ids = ids[at[unshared]][None]
        holder = np.where(unshared, first[piece], first[prefix_owner[piece]]) + position
        # The first of a pair may itself share another piece's prefix.
        context = (np.cumsum(unshared) - 1)[holder[holder]]
    else:
        # Padding on the right needs no mask: nothing real comes after it.
        prefix_lengths, unshared = np.zeros_like(inputs), position >= 0
        input_ids = np.zeros((len(inputs), inputs.max()), np.int64)
        input_ids[piece, position] = ids[at]
        context = piece * inputs.max() + position
    predicts = supervised[at + 1]
    return MicroBatch(
        input_ids=as_tensor(input_ids),
        position_ids=as_tensor(position[unshared][None]),
        lengths=inputs.tolist(),
        prefix_lengths=prefix_lengths.tolist(),
        context=as_tensor(context),
        predictors=as_tensor(context[predicts]),
        targets=as_tensor(ids[at[predicts] + 1]),
        owners=as_tensor(owners[piece[predicts]]),
    )


def _shared_prefixes(
    ids: np.ndarray, starts: np.ndarray, inputs: np.ndarray, follows: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Per piece, the first piece that begins like it, and how many inputs it can take from that one."""
    prefix_owner, prefix_lengths = np.arange(len(starts)), np.zeros_like(inputs)
    first_with: dict[bytes, int] = {}
    leaders = np.maximum.accumulate(prefix_owner * (True if follows is None else ~follows))
    for piece in np.flatnonzero(inputs > _MIN_PREFIX).tolist():
        start, other = starts[piece], leaders[piece]
        if follows is None or not follows[piece]:
            other = first_with.setdefault(ids[start : start + _MIN_PREFIX].tobytes(), piece)
        prefix_owner[piece] = other
        if other != piece:
            most = min(inputs[piece] - 1, inputs[other])
            same = ids[start : start + most] == ids[starts[other] : starts[other] + most]
            prefix_lengths[piece] = most if same.all() else same.argmin()
    return prefix_owner, prefix_lengths


@dataclass(frozen=True)
class Splitter:
    """For a decoder. Subclasses change what a piece's size is, and how pieces are collated."""

    world: World
    packed: bool
    tokens: int  # The most positions in one micro-batch,
    rows: int | None  # unless the user has fixed its rows.
    # Longer pieces get other rotary frequencies, and so would their neighbours.
    rope_switch: int | None = None

    def split(self, batch: Batch) -> list[MicroBatch]:
        """This rank's micro-batches. Every rank gets the same number, as FSDP and ZeRO-3 need."""
        sizes, row_of_piece = self.sizes(batch), batch.piece_rows
        is_long = self.longest(batch) > (self.rope_switch or np.inf)
        by_rank = []
        for rows in rank_rows(batch, self.world.size):
            is_taken = np.isin(row_of_piece, rows) & (sizes > 0)
            sides = [np.flatnonzero(is_taken & side) for side in (is_long, ~is_long)]
            by_rank.append([group for pieces in sides for group in self._group(pieces, row_of_piece, sizes)])
        micro_batches = [self.collate(batch, group) for group in by_rank[self.world.rank]]
        micro_batches += [self.idle() for _ in range(max(1, *map(len, by_rank)) - len(micro_batches))]
        return [micro.pinned() for micro in micro_batches] if self.world.on_gpu else micro_batches

    def sizes(self, batch: Batch) -> np.ndarray:
        """Each piece's tokens, as the limit counts them; 0 leaves it out of the groups."""
        return batch.lengths * (batch.sum_by_piece(batch.supervised) > 0)

    def longest(self, batch: Batch) -> np.ndarray:
        """Per piece, the longest that must be in its micro-batch."""
        return batch.lengths

    def collate(self, batch: Batch, group: np.ndarray) -> MicroBatch:
        return self.predicting(batch, group)

    def predicting(self, batch: Batch, pieces: np.ndarray, follows: np.ndarray | None = None) -> MicroBatch:
        ids, supervised, lengths = batch.ids, batch.supervised, batch.lengths[pieces].astype(np.int64)
        if self.rope_switch:
            # transformers counts an example's last token too, so where that decides, it is made an input.
            lengths = lengths + (lengths == self.rope_switch + 1)
            ids, supervised = np.append(ids, ids[:1]), np.append(supervised, False)
        micro = from_pieces(ids, supervised, batch.starts[pieces], lengths, pieces, self.packed, follows)
        numeric = {name: column for name, column in batch.per_piece.items() if column.dtype != object}
        micro.per_piece = {name: torch.from_numpy(column[pieces]) for name, column in numeric.items()}
        for name, column in batch.per_token.items():
            tokens = ranges(batch.starts[pieces], batch.lengths[pieces])
            micro.per_target[name] = torch.from_numpy(column[tokens[batch.supervised[tokens]]])
        return micro

    def sample(self, lengths: list[int]) -> Batch:
        """Dummy pieces, one per row, with no common prefix."""
        sizes, ones = np.array(lengths), np.ones(len(lengths), np.int64)
        positions = ranges(ones * 0, sizes)
        ids = _FIRST_ID + (positions + np.repeat(np.arange(len(sizes)), sizes)) % _DUMMY_IDS
        return Batch(ids, positions > 0, sizes, ones, ones * 0)

    def idle(self) -> MicroBatch:
        return dataclasses.replace(self.collate(self.sample([3]), np.zeros(1, np.int64)), idle=True)

    def size(self, batch: MicroBatch) -> int:
        """In tokens, as the limit counts them: with each piece's last one, and with any padding."""
        pieces = len(batch.lengths)
        return (sum(batch.lengths) if self.packed else pieces * max(batch.lengths)) + pieces

    def limited_to(self, tokens: int) -> "Splitter":
        """Rows are then cut between their pieces. A piece is never cut, even if it is longer."""
        return dataclasses.replace(self, tokens=tokens, rows=None)

    def _group(self, pieces: np.ndarray, row_of_piece: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        if not len(pieces):
            return []
        if not self.packed:
            return _by_padded_size(pieces, lengths, self.tokens)
        if self.rows:
            group = np.unique(row_of_piece[pieces], return_inverse=True)[1] // self.rows
            return [pieces[group == index] for index in range(group[-1] + 1)]
        return _by_tokens(pieces, lengths, self.tokens)


def _by_tokens(pieces: np.ndarray, lengths: np.ndarray, limit: int) -> list[np.ndarray]:
    """As few groups as hold the pieces within `limit`, of about equal size."""
    totals = [0] * -(-int(lengths[pieces].sum()) // limit)
    groups: list[list[int]] = [[] for _ in totals]
    for piece in pieces[np.argsort(-lengths[pieces], kind="stable")].tolist():
        lightest = totals.index(min(totals))
        if totals[lightest] and totals[lightest] + lengths[piece] > limit:
            lightest = len(totals)
            totals.append(0)
            groups.append([])
        totals[lightest] += int(lengths[piece])
        groups[lightest].append(piece)
    return [np.array(group) for group in groups if group]


def _by_padded_size(pieces: np.ndarray, lengths: np.ndarray, limit: int) -> list[np.ndarray]:
    """Longest first, so that each group's pieces need little padding."""
    left = pieces[np.argsort(-lengths[pieces], kind="stable")]
    groups = []
    while len(left):
        count = max(1, limit // lengths[left[0]])
        groups.append(left[:count])
        left = left[count:]
    return groups
