"""Cut a global batch into this rank's micro-batches."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mixtune.mixing.batches import Batch, rank_rows
from mixtune.training.world import World

# Pieces that begin alike for this many tokens, as under one system prompt, share the work on them.
_SHORTEST_PREFIX = 8


@dataclass
class MicroBatch:
    """The inputs of one forward pass. A piece is an example, or as much of one as a row holds.

    A piece's last token predicts nothing, so it is not among the inputs. All tensors are int64.
    """

    input_ids: torch.Tensor  # [1, tokens] when packed, else [pieces, longest], padded on the right
    position_ids: torch.Tensor  # [1, tokens], each counted within its piece
    lengths: list[int]  # inputs per piece
    prefix_lengths: list[int]  # how many of its first inputs are left out, because an earlier piece has them
    context: torch.Tensor  # [sum(lengths)], where each piece's inputs lie in the flattened input_ids
    predictors: torch.Tensor  # [supervised], where in the flattened input_ids the next token is supervised
    targets: torch.Tensor  # [supervised], that next token
    sources: torch.Tensor  # [supervised], the index of its source
    idle: bool = False  # It only keeps this rank in step with the others' collectives.

    def _map(self, function: Callable[[torch.Tensor], Any]) -> "MicroBatch":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return dataclasses.replace(self, **{name: function(value) for name, value in tensors.items()})

    def pinned(self) -> "MicroBatch":
        return self._map(torch.Tensor.pin_memory)

    def to(self, device: torch.device) -> "MicroBatch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))


def from_pieces(
    ids: np.ndarray,
    supervised: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    sources: np.ndarray,
    packed: bool,
) -> MicroBatch:
    """The micro-batch of the pieces `ids[start : start + length]`."""
    inputs = lengths - 1
    piece = np.repeat(np.arange(len(inputs)), inputs)
    position = np.arange(len(piece)) - (np.cumsum(inputs) - inputs)[piece]
    at, first = starts[piece] + position, np.cumsum(inputs) - inputs
    if packed:
        prefix_owner, prefix_lengths = _shared_prefixes(ids, starts, inputs)
        own = position >= prefix_lengths[piece]
        input_ids = ids[at[own]][None]
        context = (np.cumsum(own) - 1)[np.where(own, first[piece], first[prefix_owner[piece]]) + position]
    else:
        # Padding on the right needs no mask: nothing real comes after it.
        prefix_lengths, own = np.zeros_like(inputs), position >= 0
        input_ids = np.zeros((len(inputs), inputs.max()), np.int64)
        input_ids[piece, position] = ids[at]
        context = piece * inputs.max() + position
    predicts = supervised[at + 1]

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64))

    return MicroBatch(
        input_ids=tensor(input_ids),
        position_ids=tensor(position[own][None]),
        lengths=inputs.tolist(),
        prefix_lengths=prefix_lengths.tolist(),
        context=tensor(context),
        predictors=tensor(context[predicts]),
        targets=tensor(ids[at[predicts] + 1]),
        sources=tensor(sources[piece[predicts]]),
    )


def _shared_prefixes(
    ids: np.ndarray, starts: np.ndarray, inputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Per piece, the first piece that begins like it, and how many inputs it can take from that one."""
    prefix_owner, prefix_lengths = np.arange(len(starts)), np.zeros_like(inputs)
    first_with: dict[bytes, int] = {}
    for piece in np.flatnonzero(inputs > _SHORTEST_PREFIX).tolist():
        start = starts[piece]
        prefix_owner[piece] = other = first_with.setdefault(
            ids[start : start + _SHORTEST_PREFIX].tobytes(), piece
        )
        if other != piece:
            most = min(inputs[piece] - 1, inputs[other])
            same = ids[start : start + most] == ids[starts[other] : starts[other] + most]
            prefix_lengths[piece] = most if same.all() else same.argmin()
    return prefix_owner, prefix_lengths


def idle() -> MicroBatch:
    one = np.ones(1, np.int64)
    made = from_pieces(np.zeros(3), np.ones(3, bool), one * 0, one * 3, one * 0, packed=True)
    return dataclasses.replace(made, idle=True)


@dataclass(frozen=True)
class Splitter:
    world: World
    packed: bool
    tokens: int  # The most positions in one micro-batch,
    rows: int | None  # unless the user has fixed its rows.
    rope_switch: int | None = (
        None  # Longer pieces get other rotary frequencies, and so would their neighbours.
    )

    def split(self, batch: Batch) -> list[MicroBatch]:
        """This rank's micro-batches. Every rank gets the same number, as FSDP and ZeRO-3 need."""
        lengths = batch.lengths.astype(np.int64)
        starts = np.cumsum(lengths) - lengths
        row_of_piece = np.repeat(np.arange(len(batch.pieces_per_row)), batch.pieces_per_row)
        useful = np.add.reduceat(batch.supervised, starts, dtype=np.int64) > 0
        by_rank = [
            self._group(np.flatnonzero(np.isin(row_of_piece, rows) & useful), row_of_piece, lengths)
            for rows in rank_rows(batch, self.world.size)
        ]
        sources = batch.sources[row_of_piece]
        ids, supervised = batch.ids, batch.supervised
        if self.rope_switch:
            # transformers counts an example's last token too, so where that decides, it is made an input.
            lengths = lengths + (lengths == self.rope_switch + 1)
            ids, supervised = np.append(ids, ids[:1]), np.append(supervised, False)
        micro_batches = [
            from_pieces(ids, supervised, starts[group], lengths[group], sources[group], self.packed)
            for group in by_rank[self.world.rank]
        ]
        micro_batches += [idle() for _ in range(max(1, *map(len, by_rank)) - len(micro_batches))]
        return [each.pinned() for each in micro_batches] if self.world.on_gpu else micro_batches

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
        if self.rope_switch and (long := lengths[pieces] > self.rope_switch).any() and not long.all():
            return [
                each for side in (long, ~long) for each in self._group(pieces[side], row_of_piece, lengths)
            ]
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
