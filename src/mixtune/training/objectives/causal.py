"""Predict each supervised token from those before it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from mixtune.errors import UserError
from mixtune.mixing.batches import Batch
from mixtune.models import attention, mixers, trials, wrappers
from mixtune.models.head import LogitRule, head_loss
from mixtune.models.packing import PackedLayout
from mixtune.models.rope import rope_switch
from mixtune.models.trials import FastPaths
from mixtune.training import objectives
from mixtune.training.micro_batches import MicroBatch, Splitter
from mixtune.training.objectives.routing import Routing
from mixtune.training.world import World


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """In nats, [tokens], from logits of [tokens, vocabulary]. `head_loss` is its chunked form."""
    return F.cross_entropy(logits.float(), targets, reduction="none")


def count_tokens(batch: Batch, sources: int) -> np.ndarray:
    return np.bincount(np.repeat(batch.piece_sources, batch.lengths)[batch.supervised], minlength=sources)


def inputs_of(batch: MicroBatch, paths: FastPaths) -> dict[str, Any]:
    inputs = {"input_ids": batch.input_ids, "use_cache": False}
    if paths.packed:
        layout = PackedLayout(
            batch.position_ids[0], batch.lengths, batch.prefix_lengths, batch.context, paths.varlen
        )
        inputs |= {"position_ids": batch.position_ids, "packed_layout": layout}
    return inputs


def pack(model: Any) -> None:
    """From now on `model` takes the `packed_layout` of `inputs_of`."""
    wrappers.set_attention(model, attention.NAME)
    mixers.keep_apart(model)


def predicting(outputs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """[targets, width], from a model's [sequences, positions, width]."""
    return outputs.flatten(0, 1).index_select(0, batch.predictors)


def describe_attention(paths: FastPaths) -> str:
    kernel = "variable-length FlashAttention" if paths.varlen else "attention per example"
    return f"{kernel}, shared prefixes computed once" if paths.packed else "unpacked"


def describe_head(paths: FastPaths) -> str:
    return "chunked loss" if paths.chunked_head else "loss from full logits"


class Objective(objectives.Objective):
    head_function: Any = staticmethod(head_loss)

    @classmethod
    def probe(cls, model: Any, setup: objectives.Setup) -> tuple[FastPaths, list[str]]:
        return trials.probe(model)

    def adapt_model(self) -> None:
        if self.paths.packed:
            pack(self.model)
        if self.paths.chunked_head:
            # Through the head's own call, because that is when ZeRO-3 gathers its weight.
            head, rule = self.model.get_output_embeddings(), LogitRule.of(self.model.config)
            head.forward = functools.partial(
                self.head_function, head, rule, self.compute_dtype, compiler=self.compiler
            )
        if self.setup.settings.kind == "causal":
            self._follow_routers()

    def _follow_routers(self) -> None:
        coefficient = self.setup.settings.router_loss
        self.routing = Routing.of(self.model, coefficient)
        if coefficient and not self.routing:
            raise UserError(
                f"objective.router_loss: {type(self.model).__name__} has no router that transformers gives "
                "such a loss. Set it to 0."
            )
        usual = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", None)
        if self.routing and usual and not coefficient:
            self.notes.append(
                f"the router's auxiliary loss is off. The model's own is objective.router_loss={usual:g}."
            )

    def begin_step(self, batch: Batch, evaluate: Callable[[Batch], np.ndarray]) -> None:
        if self.routing and self.routing.coefficient:
            evaluate(batch)
            self.routing.aim(float(batch.supervised.sum()))  # `forward` divides by this again.

    def describe(self, precision: str) -> list[str]:
        return [describe_attention(self.paths), describe_head(self.paths), *super().describe(precision)]

    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        switch = rope_switch(self.model.config.get_text_config())
        return Splitter(world, self.paths.packed, tokens, rows, switch)

    def count(self, batch: Batch, sources: int) -> np.ndarray:
        return count_tokens(batch, sources)

    def forward(
        self, batch: Any, weight: float = 1.0, loss_scale: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`weight` times the summed loss, and each supervised token's loss."""
        with self.autocast(batch):
            inputs = inputs_of(batch, self.paths) | ({"output_router_logits": True} if self.routing else {})
            outputs = (self.model.base_model if self.paths.chunked_head else self.model)(**inputs)
            if self.paths.chunked_head:
                hidden = predicting(outputs[0], batch)
                total, losses = self.model.get_output_embeddings()(hidden, batch.targets, weight * loss_scale)
            else:
                losses = token_losses(predicting(outputs.logits, batch), batch.targets)
                total = losses.sum()
        if self.routing:
            total = total + self.routing.add(outputs.router_logits, batch)
        return total * (0.0 if batch.idle else weight), losses.detach()
