"""The model and its loss as one module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mixtune import console
from mixtune.config.objective import ObjectiveConfig
from mixtune.data.form import Frame
from mixtune.data.labels import Head
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.models import fused, load, precision
from mixtune.models.compiler import Compiler
from mixtune.models.trials import FastPaths
from mixtune.objectives.micro_batches import MicroBatch, Splitter
from mixtune.objectives.transforms import Origin, Transform


@dataclass(frozen=True)
class Setup:
    """What an objective may need to know beside its model."""

    settings: ObjectiveConfig = field(default_factory=ObjectiveConfig.of)
    seed: int = 0
    frame: Frame = field(default_factory=Frame)
    heads: tuple[Head, ...] = ()
    seq_len: int = 2**31

    @staticmethod
    def of(spec: load.Spec, embeddings: load.Embeddings) -> "Setup":
        return Setup(spec.objective, spec.seed, embeddings.frame, spec.heads, spec.seq_len)


class Objective(torch.nn.Module, ABC):
    """All that the loop and the backends know of the model and of the loss.

    The loss of a step is a weighted sum of terms, such as one per supervised token.
    """

    def __init__(
        self,
        model: Any,
        paths: FastPaths,
        dtype: torch.dtype,
        compiled_layers: bool = False,
        setup: Setup | None = None,
    ) -> None:
        """With `compiled_layers`, torch.compile sees whole parts of each layer, and fuses them itself."""
        super().__init__()
        self.model, self.paths, self.compute_dtype, self.setup = model, paths, dtype, setup or Setup()
        self.settings: Any = self.setup.settings  # The subclass that its folder declares.
        self.compiler = Compiler(console.notice) if paths.kernels == "compiled" else None
        # The group of ranks that run each micro-batch together, if a backend has one.
        self.sharers: Any = None
        self.fused: list[str] = []
        self.notes: list[str] = []  # For the start of the run.
        if paths.kernels != "stock":
            in_layers = None if compiled_layers else self.compiler
            self.fused, self.notes = fused.apply(model, dtype, in_layers, paths.native_norm, compiled_layers)
        # Autocast would upcast the residual stream again for a LayerNorm.
        is_half = dtype is not torch.float32
        self.narrow_residual = paths.narrow_residual and "RMSNorm" in self.fused and is_half
        if self.narrow_residual:
            precision.cast_residual(model, dtype)
        precision.cast_experts(model, dtype)
        self.adapt_model()
        # A loaded model is in eval mode and an empty one is not, and ranks must run the same operations.
        self.train()

    @classmethod
    @abstractmethod
    def probe(cls, model: Any, setup: Setup) -> tuple[FastPaths, list[str]]:
        """The paths that suit `model`, which is in fp32 on the host, and why any was refused."""

    @abstractmethod
    def adapt_model(self) -> None:
        """Patch the model for the fast `paths`."""

    @abstractmethod
    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        """What collates a batch into micro-batches of at most `tokens` tokens, or of `rows` rows."""

    def transforms(self, origin: Origin) -> list[Transform]:
        """What annotates each batch before its loss is taken, in order."""
        return []

    def count(self, batch: Batch) -> np.ndarray:
        """[pieces], how many terms of the loss each has."""
        return batch.sum_by_piece(batch.supervised)

    def weights(self, batch: Batch) -> np.ndarray:
        """[pieces], the weight of each one's terms. `forward` is given the largest as its `weight`."""
        return np.full(len(batch.lengths), 1 / max(1, int(self.count(batch).sum())))

    def example_numbers(self, batch: Batch) -> np.ndarray:
        """[pieces], counted from 0. The pieces of one example are not independent."""
        return np.arange(len(batch.lengths))

    @abstractmethod
    def summed_loss(self, batch: Any, upstream: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The sum of the terms, and the terms themselves, detached and as `batch.owners`.

        With `measures`, a term is a row: its loss and then those, or NaN where its source has none.
        `upstream` is what the sum will be multiplied by. Every micro-batch must call the same modules in
        the same order, as sharded backends communicate around each call.
        """

    def forward(
        self, batch: MicroBatch, weight: float = 1.0, loss_scale: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`summed_loss`, with the sum times `weight`. The backend will multiply that by `loss_scale`."""
        total, terms = self.summed_loss(batch, weight * loss_scale)
        return total * (0.0 if batch.idle else weight), terms

    def held_out(self, batch: Batch, terms: np.ndarray) -> np.ndarray:
        """An evaluation's `terms` by piece, with any that need no pass of the model."""
        return terms

    def check_first_pass(self, batch: Batch, terms: np.ndarray) -> None:
        """Before a step's first update. May raise `AllRanksFailed`."""

    def begin_pass(self) -> None:
        """Before the first micro-batch of a batch, also when that is run again."""

    def end_pass(self, world: World) -> None:
        """A collective, after the last."""

    def metrics(self) -> dict[str, float]:
        """Of the last pass, beside the losses."""
        return {}

    def describe(self, precision: str) -> list[str]:
        """A few words on each fast path that it takes, for the line that starts a run."""
        words = [f"fused {name}" for name in self.fused]
        if self.narrow_residual:
            words.append(f"residual stream in {precision}")
        return [*words, "compiled kernels"] if self.compiler else words

    def idle_batch(self) -> MicroBatch:
        """The smallest micro-batch. It has no gradient, and keeps a rank in step with the others."""
        return self.splitter(World(), 1, None).idle()

    def heaviest_batch(self, seq_len: int, rows: int) -> MicroBatch:
        """Each row is one example, which is the most that attention can cost."""
        splitter = self.splitter(World(), 1, None)
        return splitter.collate(splitter.sample([seq_len] * rows), np.arange(rows))

    def autocast(self, batch: MicroBatch) -> torch.autocast:
        dtype = self.compute_dtype
        return torch.autocast(batch.input_ids.device.type, dtype, enabled=dtype is not torch.float32)


def find(settings: ObjectiveConfig) -> type[Objective]:
    return settings.implementation("loss").create
