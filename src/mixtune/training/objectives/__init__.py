"""What is minimised. An objective is the module here of its name, with a subclass of `Objective`."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mixtune import console
from mixtune.config import objective as sections
from mixtune.data.form import Frame
from mixtune.data.labels import Head
from mixtune.mixing.batches import Batch
from mixtune.models import fused, load, precision
from mixtune.models.compiler import Compiler
from mixtune.models.trials import FastPaths
from mixtune.training.micro_batches import MicroBatch, Splitter
from mixtune.training.objectives.routing import Routing
from mixtune.training.world import World


@dataclass(frozen=True)
class Setup:
    """What an objective may need to know beside its model."""

    settings: sections.Objective = field(default_factory=sections.Objective)
    seed: int = 0
    frame: Frame = field(default_factory=Frame)
    heads: tuple[Head, ...] = ()
    seq_len: int = 2**31

    @staticmethod
    def of(spec: load.Spec, embeddings: load.Embeddings) -> "Setup":
        return Setup(spec.objective, spec.seed, embeddings.frame, spec.heads, spec.seq_len)


class Objective(torch.nn.Module, ABC):
    """The model and its loss as one module: all that the loop and the backends know of either.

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
        self.compiler = Compiler(console.notice) if paths.kernels == "compiled" else None
        self.fused: list[str] = []
        self.notes: list[str] = []  # For the start of the run.
        self.routing: Routing | None = None
        if paths.kernels != "stock":
            in_layers = None if compiled_layers else self.compiler
            self.fused, self.notes = fused.apply(model, dtype, in_layers, paths.native_norm, compiled_layers)
        # Autocast would widen the stream again for a LayerNorm.
        self.narrow_residual = (
            paths.narrow_residual and "RMSNorm" in self.fused and dtype is not torch.float32
        )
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
        """Give the model what `paths` need."""

    @abstractmethod
    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        """What collates a batch into micro-batches of at most `tokens` tokens, or of `rows` rows."""

    @abstractmethod
    def count(self, batch: Batch, sources: int) -> np.ndarray:
        """[sources], how many terms of the loss each source has in the batch of all ranks."""

    def weights(self, batch: Batch, sources: int) -> np.ndarray:
        """[sources], what a term of each counts for. `forward` is given the largest as its `weight`."""
        return np.full(sources, 1 / max(1, int(self.count(batch, sources).sum())))

    @abstractmethod
    def forward(
        self, batch: Any, weight: float = 1.0, loss_scale: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`weight` times the sum of the terms, and the terms themselves, detached and as `batch.sources`.

        With `measures`, a term is a row: its loss and then those, or NaN where its source has none.
        `loss_scale` is what the backend will multiply that sum by. Every micro-batch must call the same
        modules in the same order, as sharded backends communicate around each call.
        """

    @property
    def measures(self) -> tuple[str, ...]:
        return self.setup.settings.measures

    def begin_step(self, batch: Batch, evaluate: Callable[[Batch], np.ndarray]) -> None:
        """A collective, before the batch's gradient is taken. `evaluate` gives each source's sums."""

    def describe(self, precision: str) -> list[str]:
        """A few words on each fast path that it takes, for the line that starts a run."""
        return [
            *[f"fused {name}" for name in self.fused],
            *[f"residual stream in {precision}"] * self.narrow_residual,
            *["compiled kernels"] * bool(self.compiler),
        ]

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


def find(kind: str) -> type[Objective]:
    return importlib.import_module(f"{__name__}.{kind}").Objective
