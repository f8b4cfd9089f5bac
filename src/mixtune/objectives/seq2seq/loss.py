from dataclasses import dataclass

import numpy as np
import torch

from mixtune.data.store.rows import ranges
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.models import spans
from mixtune.objectives import decoder, encoder
from mixtune.objectives.micro_batches import MicroBatch, Splitter


@dataclass(frozen=True)
class ExchangeSplitter(Splitter):
    start: int = 0  # The decoder's first input.
    pad: int = 0

    def size(self, batch: MicroBatch) -> int:
        assert batch.prompts
        return batch.input_ids.numel() + batch.prompts.input_ids.numel()

    def sample(self, lengths: list[int]) -> Batch:
        batch = super().sample(lengths)
        batch.supervised[ranges(batch.starts, batch.lengths // 2)] = False
        return batch

    def collate(self, batch: Batch, group: np.ndarray) -> MicroBatch:
        replies = batch.sum_by_piece(batch.supervised)[group]
        starts, prompts = batch.starts[group], batch.lengths[group] - replies
        targets = batch.ids[ranges(starts + prompts, replies)].astype(np.int64)
        inputs = np.roll(targets, 1)
        inputs[np.cumsum(replies) - replies] = self.start
        micro = encoder.laid_out(inputs, replies, self.packed, self.pad)
        micro.prompts = encoder.laid_out(batch.ids[ranges(starts, prompts)], prompts, self.packed, self.pad)
        return encoder.aimed(micro, np.arange(len(targets)), targets, np.repeat(group, replies))


class Seq2SeqObjective(encoder.EncoderObjective):
    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        start = self.model.config.decoder_start_token_id
        return ExchangeSplitter(world, self.paths.packed, tokens, rows, None, start, self.setup.frame.pad)

    def describe(self, precision: str) -> list[str]:
        return [*super().describe(precision), decoder.describe_head(self.paths)]

    def summed_loss(self, batch: MicroBatch, upstream: float) -> tuple[torch.Tensor, torch.Tensor]:
        prompts = batch.prompts
        assert prompts
        inputs = {"decoder_input_ids": batch.input_ids, "use_cache": False}
        with self.autocast(batch):
            if not self.paths.packed:
                inputs |= {"input_ids": prompts.input_ids, "attention_mask": encoder.padding_mask(prompts)}
                return self.token_loss(batch, inputs, upstream)
            reader, device = self.model.get_encoder(), batch.input_ids.device
            with spans.positioned(reader, prompts.position_ids[0]):
                inputs["encoder_outputs"] = reader(prompts.input_ids, spans=encoder.layout_of(prompts))
            inputs["spans"] = spans.Layout(
                spans.Spans(batch.lengths, prompts.lengths, False, device),
                spans.Spans(batch.lengths, batch.lengths, True, device),
            )
            with spans.positioned(self.model.get_decoder(), batch.position_ids[0]):
                return self.token_loss(batch, inputs, upstream)


create = Seq2SeqObjective
