"""Shared by the objectives of causal (decoder-only) models."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mixtune.launch.world import World
from mixtune.models import attention, mixers, shared_rows, trials, wrappers
from mixtune.models.head import ChunkedHead, Goal, LogitRule
from mixtune.models.packing import PackedLayout
from mixtune.models.rope import rope_switch
from mixtune.models.trials import FastPaths
from mixtune.objectives.base import Objective, Setup
from mixtune.objectives.lessons import Lessons
from mixtune.objectives.micro_batches import MicroBatch, Splitter


def token_losses(logits: torch.Tensor, targets: torch.Tensor | Goal) -> torch.Tensor:
    """In nats, [tokens], from logits of [tokens, vocabulary]. `ChunkedHead` is its chunked form."""
    goal = Goal.of(targets).at(slice(None))
    return goal.losses(goal.log_probabilities(logits.float()))


def teacher_offsets(batch: MicroBatch) -> Any:
    """What turns the cross-entropy to a cached teacher into the KL divergence."""
    return batch.per_target.get("teacher_offset", 0.0)


def inputs_of(batch: MicroBatch, paths: FastPaths, sharers: Any = None) -> dict[str, Any]:
    """`sharers` is the group of ranks that have the other stretches, if `batch` is one."""
    inputs = {"input_ids": batch.input_ids, "use_cache": False}
    if paths.packed:
        device = batch.input_ids.device
        layout: Any = PackedLayout(device, batch.lengths, batch.prefix_lengths, batch.context, paths.varlen)
        if batch.cut:
            layout = shared_rows.SharedLayout(layout, batch.cut[1], batch.input_ids.shape[1], sharers)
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
        self.lessons = Lessons()
        if self.paths.packed:
            pack(self.model)
        if self.paths.chunked_head:
            # Through the head's own call, because that is when ZeRO-3 gathers its weight.
            head, rule = self.model.get_output_embeddings(), LogitRule.of(self.model.config)
            self.head = ChunkedHead(head, rule, self.compute_dtype, self.compiler)
            head.forward = functools.partial(self.head_function, self.head)

    def own_part(self, batch: MicroBatch) -> tuple[MicroBatch, Callable[[torch.Tensor], torch.Tensor]]:
        """What this rank runs of `batch`, and a collective from values at its targets to those at all."""
        if (group := self.sharers) is None:
            return batch, lambda values: values
        own, places = batch.stretch(group.rank(), group.size())
        return own, lambda values: shared_rows.joined(values, places, len(batch.targets), group)

    def goal(self, batch: MicroBatch, temperatures: torch.Tensor | None = None) -> Goal:
        """The next tokens, or for a source with a teacher its distributions; see `teaching`."""
        columns, heat = batch.per_target, None if temperatures is None else temperatures[:, None]
        if "teacher_ids" not in columns:
            return Goal(batch.targets[:, None], None, heat)
        dense = self.lessons.of(columns["lesson"]) if "lesson" in columns else None
        return Goal(columns["teacher_ids"].long(), columns["teacher_weights"], heat, dense)

    def states(self, batch: MicroBatch, **options: Any) -> tuple[torch.Tensor, Any]:
        """[targets, _], what the head takes, or without a chunked head the logits; and all of the outputs."""
        model = self.model.base_model if self.paths.chunked_head else self.model
        outputs = model(**inputs_of(batch, self.paths, self.sharers) | options)
        return predicting(outputs[0] if self.paths.chunked_head else outputs.logits, batch), outputs

    def token_logprobs(self, batch: MicroBatch, temperatures: str | None = None) -> torch.Tensor:
        """[targets], minus each one's loss. The `head_function` must be `position_losses`.

        `temperatures` names a column."""
        batch, joined = self.own_part(batch)
        with self.autocast(batch):
            states, goal = self.states(batch)[0], self.goal(batch, batch.per_target.get(temperatures or ""))
            head = self.model.get_output_embeddings() if self.paths.chunked_head else token_losses
            return joined(-(head(states, goal) + teacher_offsets(batch)))

    def describe(self, precision: str) -> list[str]:
        kernel = "variable-length FlashAttention" if self.paths.varlen else "attention per example"
        packing = f"{kernel}, shared prefixes computed once" if self.paths.packed else "unpacked"
        return [packing, describe_head(self.paths), *super().describe(precision)]

    def splitter(self, world: World, tokens: int, rows: int | None) -> Splitter:
        switch = rope_switch(self.model.config.get_text_config())
        return Splitter(world, self.paths.packed, tokens, rows, switch)
