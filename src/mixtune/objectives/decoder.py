"""Shared by the objectives of causal (decoder-only) models."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from mixtune.launch.world import World
from mixtune.models import attention, mixers, trials, wrappers
from mixtune.models.head import ChunkedHead, LogitRule
from mixtune.models.packing import PackedLayout
from mixtune.models.rope import rope_switch
from mixtune.models.trials import FastPaths
from mixtune.objectives.base import Objective, Setup
from mixtune.objectives.micro_batches import MicroBatch, Splitter


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """In nats, [tokens], from logits of [tokens, vocabulary]. `ChunkedHead` is its chunked form."""
    return F.cross_entropy(logits.float(), targets, reduction="none")


def inputs_of(batch: MicroBatch, paths: FastPaths) -> dict[str, Any]:
    inputs = {"input_ids": batch.input_ids, "use_cache": False}
    if paths.packed:
        device = batch.input_ids.device
        layout = PackedLayout(device, batch.lengths, batch.prefix_lengths, batch.context, paths.varlen)
        inputs |= {"position_ids": batch.position_ids, "packed_layout": layout}
    return inputs


def pack(model: Any) -> None:
    """From now on `model` takes the `packed_layout` of `inputs_of`."""
    wrappers.set_attention(model, attention.NAME)
    mixers.keep_apart(model)


def predicting(outputs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """[targets, width], from a model's [sequences, positions, width]."""
    return outputs.flatten(0, 1).index_select(0, batch.predictors)


def without_dropout(model: Any) -> None:
    """Except LoRA's, which the user asked for."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for key, value in list(vars(module).items()):
            if "dropout" in key and type(value) is float:
                setattr(module, key, 0.0)


def describe_head(paths: FastPaths) -> str:
    return "chunked loss" if paths.chunked_head else "loss from full logits"


class DecoderObjective(Objective):
    head_function: Any = staticmethod(ChunkedHead.summed_loss)

    @classmethod
    def probe(cls, model: Any, setup: Setup) -> tuple[FastPaths, list[str]]:
        return trials.probe(model)

    def adapt_model(self) -> None:
        if self.paths.packed:
            pack(self.model)
        if self.paths.chunked_head:
            # Through the head's own call, because that is when ZeRO-3 gathers its weight.
            head, rule = self.model.get_output_embeddings(), LogitRule.of(self.model.config)
            chunked = ChunkedHead(head, rule, self.compute_dtype, self.compiler)
            head.forward = functools.partial(self.head_function, chunked)

    def token_logprobs(self, batch: MicroBatch, temperatures: torch.Tensor | None = None) -> torch.Tensor:
        """[targets], for an objective whose `head_function` is `position_losses`."""
        with self.autocast(batch):
            inputs = inputs_of(batch, self.paths)
            if self.paths.chunked_head:
                hidden = predicting(self.model.base_model(**inputs)[0], batch)
                return -self.model.get_output_embeddings()(hidden, batch.targets, temperatures)
            logits = predicting(self.model(**inputs).logits, batch)
            return -token_losses(
                logits if temperatures is None else logits / temperatures[:, None], batch.targets
            )

    def describe(self, precision: str) -> list[str]:
        kernel = "variable-length FlashAttention" if self.paths.varlen else "attention per example"
        packing = f"{kernel}, shared prefixes computed once" if self.paths.packed else "unpacked"
        return [packing, describe_head(self.paths), *super().describe(precision)]

    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        switch = rope_switch(self.model.config.get_text_config())
        return Splitter(world, self.paths.packed, tokens, rows, switch)
