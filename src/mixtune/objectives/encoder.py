"""Shared by the objectives of bidirectional models."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from mixtune.data.form import Frame
from mixtune.data.store.rows import ranges
from mixtune.errors import UserError
from mixtune.launch.world import World
from mixtune.models import classifier, spans, trials
from mixtune.models.attention import Unsupported
from mixtune.models.compiler import differ, first_line
from mixtune.models.head import ChunkedHead, LogitRule, plain_layer
from mixtune.models.trials import FastPaths
from mixtune.objectives.base import Objective, Setup
from mixtune.objectives.decoder import predicting, token_losses
from mixtune.objectives.micro_batches import MicroBatch, as_tensor

_LENGTHS = [9, 14, 6]  # The lengths of the pieces of a trial.
_WINDOWS = ("sliding_window", "local_attention", "attention_window", "local_radius")


def laid_out(ids: np.ndarray, lengths: np.ndarray, packed: bool, pad: int) -> MicroBatch:
    """A micro-batch of the pieces concatenated in `ids`. Every token is an input. It has no targets yet."""
    positions, context = ranges(np.zeros_like(lengths), lengths), np.arange(len(ids))
    inputs = ids[None]
    if not packed:
        context = ranges(np.arange(len(lengths)) * lengths.max(), lengths)
        inputs = np.full((len(lengths), lengths.max()), pad)
        inputs.flat[context] = ids
    none, shared = as_tensor(context[:0]), [0] * len(lengths)
    input_ids, position_ids = as_tensor(inputs), as_tensor(positions[None])
    return MicroBatch(input_ids, position_ids, lengths.tolist(), shared, as_tensor(context), none, none, none)


def aimed(batch: MicroBatch, at: np.ndarray, targets: np.ndarray, owners: np.ndarray) -> MicroBatch:
    """`batch` with `targets` predicted at the positions `at`, which do not count padding."""
    predictors, labels = batch.context[as_tensor(at)], as_tensor(targets)
    return dataclasses.replace(batch, predictors=predictors, targets=labels, owners=as_tensor(owners))


def padding_mask(batch: MicroBatch) -> torch.Tensor:
    mask = torch.zeros_like(batch.input_ids).flatten().index_fill(0, batch.context, 1)
    return mask.view_as(batch.input_ids)


def layout_of(batch: MicroBatch) -> spans.Layout:
    return spans.Layout(spans.Spans(batch.lengths, batch.lengths, False, batch.input_ids.device))


def inputs_of(model: Any, batch: MicroBatch, packed: bool, frame: Frame) -> dict[str, Any]:
    """For BERT and its relatives."""
    inputs = {"input_ids": batch.input_ids}
    if frame.has_types:
        positions = batch.position_ids if packed else None
        inputs |= classifier.token_types(model, batch.input_ids, frame.end[0], positions)
    if not packed:
        return inputs | {"attention_mask": padding_mask(batch)}
    # RoBERTa counts positions from the one after its padding token's id.
    first = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1) + 1
    return inputs | {"position_ids": batch.position_ids + first, "spans": layout_of(batch)}


def narrowed(trunk: Any, select: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Hook `trunk` so that the head sees only the hidden states that `select` gives. Returns the handle."""

    def hook(module: Any, inputs: Any, output: Any) -> None:
        output.last_hidden_state = select(output.last_hidden_state)

    return trunk.register_forward_hook(hook)


class EncoderObjective(Objective):
    has_vocabulary_head = True

    @classmethod
    @torch.no_grad()
    def probe(cls, model: Any, setup: Setup) -> tuple[FastPaths, list[str]]:
        def losses(packed: bool, chunked: bool, tokens: int = sum(_LENGTHS) * 2) -> torch.Tensor:
            objective = cls(model, FastPaths(packed, chunked, kernels="stock"), torch.float32, setup=setup)
            with objective.adapted:
                splitter = objective.eval().splitter(World(), tokens, None)
                terms = torch.cat(
                    [objective(micro)[1] for micro in splitter.split(splitter.sample(_LENGTHS))]
                )
            return terms.view(len(terms), -1)[:, 0].sort().values

        def problem(packed: bool, chunked: bool) -> str | None:
            try:
                return "that changes its loss" if differ(losses(packed, chunked), alone, 1e-4) else None
            except (Unsupported, RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
                return first_line(error)

        alone, notes = losses(False, False, tokens=1), []
        # A window would be longer than the pieces that are tried here.
        has_window = any(getattr(model.config, name, None) for name in _WINDOWS)
        if packing := "its attention has a window" if has_window else problem(True, False):
            notes.append(trials.unpacked(model, packing))
            if padding := problem(False, False):
                raise UserError(
                    f"model.name: {type(model).__name__} can be neither packed nor padded: {padding}."
                )
        chunked = cls.has_vocabulary_head
        if chunked and problem(not packing, True):
            chunked = False
            notes.append(trials.full_logits("the model makes its logits in a way of its own"))
        return FastPaths(not packing, chunked), notes

    def adapt_model(self) -> None:
        self.adapted = ExitStack()  # Closing it gives the model its own attention back.
        if self.paths.packed:
            self.adapted.enter_context(spans.selected(self.model))
        skipping = [module for module in self.model.modules() if getattr(module, "layerdrop", 0)]
        if skipping:
            self.notes.append("LayerDrop is off, as all ranks must run the same layers.")
        for module in skipping:
            self.adapted.callback(setattr, module, "layerdrop", module.layerdrop)
            module.layerdrop = 0.0

    def describe(self, precision: str) -> list[str]:
        return ["attention per example" if self.paths.packed else "unpacked", *super().describe(precision)]

    def token_loss(
        self, batch: MicroBatch, inputs: dict[str, Any], upstream: float, narrow: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed loss, and each target's. With `narrow`, all of the head sees only the predictors."""
        if not self.paths.chunked_head:
            losses = token_losses(predicting(self.model(**inputs).logits, batch), batch.targets)
            return losses.sum(), losses.detach()
        head, captured = self.model.get_output_embeddings(), []
        if type(plain_layer(head)) is not torch.nn.Linear:
            raise Unsupported("the output head is not a plain linear layer")
        added = getattr(self.model, "final_logits_bias", None)
        chunked = ChunkedHead(head, LogitRule(), self.compute_dtype, self.compiler)

        def forward(hidden: torch.Tensor) -> torch.Tensor:
            hidden = hidden[0] if narrow else predicting(hidden, batch)
            bias = None if added is None else added[0]
            total, losses = chunked.summed_loss(hidden, batch.targets, upstream, bias)
            captured.append(losses)
            # Sharded backends hook what a module returns, so the sum goes out in the logits' place.
            return total.view(1, 1, 1)

        with ExitStack() as hooks:
            head.forward = forward
            hooks.callback(delattr, head, "forward")
            if narrow:
                trunk = self.model.base_model
                hooks.enter_context(narrowed(trunk, lambda states: predicting(states, batch)[None]))
            total = self.model(**inputs).logits[0, 0, 0]
        return total if added is None else total - added[0, 0], captured[0]
