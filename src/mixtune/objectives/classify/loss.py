import dataclasses
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mixtune.data.form import class_tag
from mixtune.data.store.rows import ranges
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.models import classifier, trials
from mixtune.models.rope import rope_switch
from mixtune.models.trials import FastPaths
from mixtune.objectives import decoder, encoder
from mixtune.objectives.base import Setup
from mixtune.objectives.micro_batches import MicroBatch, Splitter, as_tensor, from_pieces


@dataclass(frozen=True)
class LabelSplitter(Splitter):
    setup: Setup = field(default_factory=Setup)
    for_decoder: bool = False
    columns: dict[tuple[int, int], int] = field(default_factory=dict)  # By source and tag.

    def sizes(self, batch: Batch) -> np.ndarray:
        return batch.lengths.astype(np.int64)

    def size(self, batch: MicroBatch) -> int:
        return sum(batch.lengths) if self.packed else batch.input_ids.numel()

    def sample(self, lengths: list[int]) -> Batch:
        source, tag = next(iter(self.columns))
        sources, tags = np.full(len(lengths), source), np.full(len(lengths), tag)
        return dataclasses.replace(super().sample(lengths), sources=sources).with_columns(tag=tags)

    def collate(self, batch: Batch, group: np.ndarray) -> MicroBatch:
        frame, lengths = self.setup.frame, batch.lengths[group]
        ids, ends = batch.ids[ranges(batch.starts[group], lengths)].astype(np.int64), np.cumsum(lengths)
        for back, id in enumerate(reversed(frame.end), 1):  # A text that was truncated has lost these.
            ids[(ends - back)[lengths > back]] = id
        keys = zip(batch.piece_sources[group].tolist(), batch.per_piece["tag"][group].tolist(), strict=True)
        targets = np.array([self.columns[key] for key in keys])
        if not self.for_decoder:
            micro = encoder.laid_out(ids, lengths, self.packed, frame.pad)
            return encoder.aimed(micro, ends - lengths, targets, group)
        # As a token after the text, which is the only one that is supervised.
        ids, ends = np.insert(ids, ends, 0), ends + np.arange(1, len(ends) + 1)
        starts = ends - lengths - 1
        # transformers reads the last token that is no padding.
        lengths = lengths - ((ids[ends - 2] == frame.pad) & (lengths > 1))
        supervised = np.zeros(len(ids), bool)
        supervised[starts + lengths] = True
        micro = from_pieces(ids, supervised, starts, lengths + 1, group, self.packed)
        return dataclasses.replace(micro, targets=as_tensor(targets))


class ClassifyObjective(encoder.EncoderObjective):
    has_vocabulary_head = False

    @classmethod
    def probe(cls, model: Any, setup: Setup) -> tuple[FastPaths, list[str]]:
        return trials.probe(model.base_model) if classifier.is_decoder(model) else super().probe(model, setup)

    def adapt_model(self) -> None:
        if not classifier.is_decoder(self.model):
            super().adapt_model()
        elif self.paths.packed:
            decoder.pack(self.model)
        heads = self.setup.heads
        classes = [(index, head, name) for index, head in enumerate(heads) for name in head.classes]
        self._tasks = [index for index, _, _ in classes]
        self._columns = {
            (place, class_tag(name)): column
            for column, (_, head, name) in enumerate(classes)
            for place in head.places
        }

    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        switch = rope_switch(self.model.config.get_text_config())
        is_decoder = classifier.is_decoder(self.model)
        packed = self.paths.packed
        return LabelSplitter(world, packed, tokens, rows, switch, self.setup, is_decoder, self._columns)

    def count(self, batch: Batch) -> np.ndarray:
        return np.ones_like(batch.lengths)

    def _logits(self, batch: MicroBatch) -> torch.Tensor:
        model, trunk = self.model, self.model.base_model
        if classifier.is_decoder(model):
            return model.score(decoder.predicting(trunk(**decoder.inputs_of(batch, self.paths))[0], batch))

        def firsts(states: torch.Tensor) -> torch.Tensor:
            return decoder.predicting(states, batch)[:, None]

        with ExitStack() as hooks:
            if self.paths.packed:  # Heads read the first token of each sequence.
                hooks.enter_context(encoder.narrowed(trunk, firsts))
                if (pooler := getattr(trunk, "pooler", None)) is not None:
                    hooks.enter_context(pooler.register_forward_pre_hook(lambda _, inputs: firsts(inputs[0])))
            return model(**encoder.inputs_of(model, batch, self.paths.packed, self.setup.frame)).logits

    def summed_loss(self, batch: MicroBatch, upstream: float) -> tuple[torch.Tensor, torch.Tensor]:
        with self.autocast(batch):
            logits = self._logits(batch).float()
        tasks = torch.tensor(self._tasks).to(logits.device, non_blocking=True)
        logits = logits.masked_fill(tasks != tasks[batch.targets, None], -torch.inf)
        losses = decoder.token_losses(logits, batch.targets)
        terms = torch.stack([losses.detach(), (logits.argmax(1) == batch.targets).float()], 1)
        return losses.sum(), terms


create = ClassifyObjective
