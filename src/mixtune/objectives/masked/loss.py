from dataclasses import dataclass, field

import numpy as np
import torch
import xxhash

from mixtune.data.examples.records import sample_keys
from mixtune.data.store.rows import ranges
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.objectives import decoder, encoder
from mixtune.objectives.base import Setup
from mixtune.objectives.micro_batches import MicroBatch, Splitter

_EVAL_MASK_RATE = 0.15  # Whatever the run's, so that runs compare.
_MASKED, _RANDOM = 0.8, 0.1  # Of the targets. The rest are shown as they are.


@dataclass(frozen=True)
class MaskingSplitter(Splitter):
    setup: Setup = field(default_factory=Setup)
    vocabulary: int = 1
    mask_rate: float = _EVAL_MASK_RATE

    def _choice(self, ids: np.ndarray, lengths: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Which tokens of these pieces may be targets, and how many targets each piece has."""
        eligible, starts = ~np.isin(ids, self.setup.frame.specials), np.cumsum(lengths) - lengths
        eligible[starts] = eligible[starts + lengths - 1] = False  # These hold the start and end tokens.
        most = np.add.reduceat(eligible, starts, dtype=np.int64)
        rate = self.mask_rate if step else _EVAL_MASK_RATE
        return eligible, np.clip(np.rint(rate * most).astype(np.int64), np.minimum(1, most), most)

    def targets(self, batch: Batch) -> np.ndarray:
        return self._choice(batch.ids, batch.lengths, batch.step)[1]

    def sizes(self, batch: Batch) -> np.ndarray:
        return batch.lengths * (self.targets(batch) > 0)

    def size(self, batch: MicroBatch) -> int:
        return batch.input_ids.numel()

    def sample(self, lengths: list[int]) -> Batch:
        batch = super().sample(lengths)
        ordinary = np.setdiff1d(np.arange(min(self.vocabulary, 1024)), self.setup.frame.specials)
        batch.ids[:] = np.resize(ordinary, len(batch.ids))
        return batch

    def _draws(self, batch: Batch, group: np.ndarray) -> np.ndarray:
        """A random number for each of their tokens. In an evaluation it follows from the piece alone."""
        keys, starts, lengths, rows = [], batch.starts, batch.lengths[group], batch.piece_rows
        for piece in group.tolist():
            place = f"{self.setup.seed} {batch.step} {rows[piece]}" if batch.step else ""
            ids = batch.ids[starts[piece] : starts[piece] + batch.lengths[piece]]
            keys.append(xxhash.xxh3_64_intdigest(place.encode() + ids.astype("<u4").tobytes()))
        positions = ranges(np.zeros_like(lengths), lengths).astype(np.uint64)
        return sample_keys(np.repeat(np.array(keys, np.uint64), lengths) + positions)

    def collate(self, batch: Batch, group: np.ndarray) -> MicroBatch:
        frame, lengths = self.setup.frame, batch.lengths[group]
        tokens, firsts = ranges(batch.starts[group], lengths), np.cumsum(lengths) - lengths
        ids, draws = batch.ids[tokens].astype(np.int64), self._draws(batch, group)
        eligible, wanted = self._choice(ids, lengths, batch.step)
        ids[firsts], ids[firsts + lengths - 1] = frame.start[0], frame.end[0]
        # Within each piece, the eligible tokens in the order of their draws.
        order = np.lexsort((draws, ~eligible, np.repeat(firsts, lengths)))
        at = np.sort(order[ranges(firsts, wanted)])
        targets, fates, mask = ids[at], sample_keys(draws[at]), np.full(len(at), frame.mask)
        others = (sample_keys(fates) % np.uint64(self.vocabulary)).astype(np.int64)
        others[np.isin(others, frame.specials)] = frame.mask
        cases = [fates < _MASKED * 2.0**64, fates < (_MASKED + _RANDOM) * 2.0**64]
        ids[at] = np.select(cases, [mask, others], targets)
        owners = np.repeat(group, wanted)
        return encoder.aimed(encoder.laid_out(ids, lengths, self.packed, frame.pad), at, targets, owners)


class MaskedObjective(encoder.EncoderObjective):
    def adapt_model(self) -> None:
        super().adapt_model()
        self._vocabulary = len(self.model.get_input_embeddings().weight)  # ZeRO-3 will empty it.

    def splitter(self, world: World, tokens: int, rows: int | None) -> MaskingSplitter:
        masking = self.setup, self._vocabulary, self.settings.mask_rate
        return MaskingSplitter(world, self.paths.packed, tokens, rows, None, *masking)

    def count(self, batch: Batch) -> np.ndarray:
        return self.splitter(World(), 1, None).targets(batch)

    def describe(self, precision: str) -> list[str]:
        head = decoder.describe_head(self.paths)
        if self.paths.chunked_head:
            head = "chunked loss at the masked tokens alone"
        return [*super().describe(precision), head]

    def summed_loss(self, batch: MicroBatch, upstream: float) -> tuple[torch.Tensor, torch.Tensor]:
        with self.autocast(batch):
            inputs = encoder.inputs_of(self.model, batch, self.paths.packed, self.setup.frame)
            return self.token_loss(batch, inputs, upstream, narrow=True)


create = MaskedObjective
