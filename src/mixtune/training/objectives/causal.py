"""The model and its loss as one module: what a backend wraps."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from mixtune import console
from mixtune.mixing.batches import Batch
from mixtune.models import attention, fused, precision
from mixtune.models.compiler import Compiler
from mixtune.models.head import LogitRule, head_loss
from mixtune.models.packing import PackedLayout
from mixtune.models.rope import rope_switch
from mixtune.models.trials import FastPaths
from mixtune.training import objectives
from mixtune.training.micro_batches import MicroBatch, Splitter
from mixtune.training.world import World


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """In nats, [tokens], from logits of [tokens, vocabulary]. `head_loss` is its chunked form."""
    return F.cross_entropy(logits.float(), targets, reduction="none")


class Objective(objectives.Objective):
    def __init__(
        self, model: Any, paths: FastPaths, dtype: torch.dtype, compiled_layers: bool = False
    ) -> None:
        """With `compiled_layers`, torch.compile sees whole parts of each layer, and fuses them itself."""
        super().__init__()
        self.model, self.paths, self.compute_dtype = model, paths, dtype
        self._places = _places(model)
        self.compiler = Compiler(console.notice) if paths.kernels == "compiled" else None
        self.fused: list[str] = []
        self.notes: list[str] = []  # On what could not be fused.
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
        if paths.packed:
            model.set_attn_implementation(attention.NAME)
        if paths.chunked_head:
            # Through the head's own call, because that is when ZeRO-3 gathers its weight.
            head = model.get_output_embeddings()
            head.forward = functools.partial(
                head_loss, head, LogitRule.of(model.config), dtype, compiler=self.compiler
            )
        # A loaded model is in eval mode and an empty one is not, and ranks must run the same operations.
        self.train()

    def tie_weights(self) -> None:
        """accelerate calls this after it has moved the weights. The model's own fails on peft's wrappers."""
        for (first, name), *others in self._places:
            for module, other_name in others:
                setattr(module, other_name, getattr(first, name))

    def describe(self, precision: str) -> list[str]:
        kernel = "variable-length FlashAttention" if self.paths.varlen else "attention per example"
        return [
            f"{kernel}, shared prefixes computed once" if self.paths.packed else "unpacked",
            "chunked loss" if self.paths.chunked_head else "loss from full logits",
            *[f"fused {name}" for name in self.fused],
            *[f"residual stream in {precision}"] * self.narrow_residual,
            *["compiled kernels"] * bool(self.compiler),
        ]

    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        switch = rope_switch(self.model.config.get_text_config())
        return Splitter(world, self.paths.packed, tokens, rows, switch)

    def count(self, batch: Batch, sources: int) -> np.ndarray:
        source_of_token = np.repeat(np.repeat(batch.sources, batch.pieces_per_row), batch.lengths)
        return np.bincount(source_of_token[batch.supervised], minlength=sources)

    def forward(
        self, batch: MicroBatch, weight: float = 1.0, loss_scale: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`weight` times the summed loss, and each supervised token's loss."""
        dtype = self.compute_dtype
        with torch.autocast(batch.input_ids.device.type, dtype, enabled=dtype is not torch.float32):
            inputs = _inputs(batch, self.paths)
            if self.paths.chunked_head:
                hidden = self.model.base_model(**inputs)[0].flatten(0, 1).index_select(0, batch.predictors)
                total, losses = self.model.get_output_embeddings()(hidden, batch.targets, weight * loss_scale)
            else:
                logits = self.model(**inputs).logits.flatten(0, 1).index_select(0, batch.predictors)
                losses = token_losses(logits, batch.targets)
                total = losses.sum()
        return total * (0.0 if batch.idle else weight), losses.detach()


def _places(model: Any) -> list[list[tuple[torch.nn.Module, str]]]:
    """For each parameter, the modules that hold it and their names for it."""
    places: dict[int, list[tuple[torch.nn.Module, str]]] = {}
    for module in model.modules():
        for name, value in module.named_parameters(recurse=False):
            places.setdefault(id(value), []).append((module, name))
    return list(places.values())


def _inputs(batch: MicroBatch, paths: FastPaths) -> dict[str, Any]:
    inputs = {"input_ids": batch.input_ids, "use_cache": False}
    if paths.packed:
        layout = PackedLayout(
            batch.position_ids[0], batch.lengths, batch.prefix_lengths, batch.context, paths.varlen
        )
        inputs |= {"position_ids": batch.position_ids, "packed_layout": layout}
    return inputs
