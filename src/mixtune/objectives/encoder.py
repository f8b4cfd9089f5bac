"""What the objectives share whose models read a whole text at once."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
from mixtune.models.head import LogitRule, head_loss, plain_layer
from mixtune.models.trials import FastPaths
from mixtune.objectives.base import Objective, Setup
from mixtune.objectives.decoder import predicting, token_losses
from mixtune.objectives.micro_batches import MicroBatch, as_tensor

_TRIED = [9, 14, 6]  # The lengths of the pieces of a trial.
_WINDOWS = ("sliding_window", "local_attention", "attention_window", "local_radius")


def laid_out(ids: np.ndarray, lengths: np.ndarray, packed: bool, pad: int) -> MicroBatch:
    """The pieces that lie end to end in `ids`, each token an input. It has no targets yet."""
    positions, context = ranges(np.zeros_like(lengths), lengths), np.arange(len(ids))
    inputs = ids[None]
    if not packed:
        context = ranges(np.arange(len(lengths)) * lengths.max(), lengths)
        inputs = np.full((len(lengths), lengths.max()), pad)
        inputs.flat[context] = ids
    none, shared = as_tensor(context[:0]), [0] * len(lengths)
    return MicroBatch(
        as_tensor(inputs),
        as_tensor(positions[None]),
        lengths.tolist(),
        shared,
        as_tensor(context),
        none,
        none,
        none,
    )


def aimed(batch: MicroBatch, at: np.ndarray, targets: np.ndarray, owners: np.ndarray) -> MicroBatch:
    """`at` counts the real tokens."""
    predictors = batch.context[as_tensor(at)]
    return dataclasses.replace(
        batch, predictors=predictors, targets=as_tensor(targets), owners=as_tensor(owners)
    )


def padding_mask(batch: MicroBatch) -> torch.Tensor:
    return (
        torch.zeros_like(batch.input_ids).flatten().index_fill(0, batch.context, 1).view_as(batch.input_ids)
    )


def layout_of(batch: MicroBatch) -> spans.Layout:
    return spans.Layout(spans.Spans(batch.lengths, batch.lengths, False, batch.input_ids.device))


def inputs_of(model: Any, batch: MicroBatch, packed: bool, frame: Frame) -> dict[str, Any]:
    """For BERT and its relatives."""
    inputs = {"input_ids": batch.input_ids}
    if frame.has_types:
        inputs |= classifier.token_types(
            model, batch.input_ids, frame.end[0], batch.position_ids if packed else None
        )
    if not packed:
        return inputs | {"attention_mask": padding_mask(batch)}
    # RoBERTa counts positions from the one after its padding token's id.
    first = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1) + 1
    return inputs | {"position_ids": batch.position_ids + first, "spans": layout_of(batch)}


def narrowed(trunk: Any, select: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Within this, what comes after `trunk` sees only the states that `select` gives."""

    def hook(module: Any, inputs: Any, output: Any) -> None:
        output.last_hidden_state = select(output.last_hidden_state)

    return trunk.register_forward_hook(hook)


@contextmanager
def _replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


class EncoderObjective(Objective):
    has_vocabulary_head = True

    @classmethod
    @torch.no_grad()
    def probe(cls, model: Any, setup: Setup) -> tuple[FastPaths, list[str]]:
        def losses(packed: bool, chunked: bool, tokens: int = sum(_TRIED) * 2) -> torch.Tensor:
            objective = cls(model, FastPaths(packed, chunked, kernels="stock"), torch.float32, setup=setup)
            with objective.adapted:
                splitter = objective.eval().splitter(World(), tokens, None)
                terms = torch.cat([objective(each)[1] for each in splitter.split(splitter.sample(_TRIED))])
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
            chunked, notes = (
                False,
                [*notes, trials.full_logits("the model makes its logits in a way of its own")],
            )
        return FastPaths(not packing, chunked), notes

    def adapt_model(self) -> None:
        self.adapted = ExitStack()  # Closing it gives the model its own attention back.
        if self.paths.packed:
            self.adapted.enter_context(spans.selected(self.model))
        skipping = [each for each in self.model.modules() if getattr(each, "layerdrop", 0)]
        self.notes += ["LayerDrop is off, as all ranks must run the same layers."] * bool(skipping)
        for each in skipping:
            self.adapted.callback(setattr, each, "layerdrop", each.layerdrop)
            each.layerdrop = 0.0

    def describe(self, precision: str) -> list[str]:
        return ["attention per example" if self.paths.packed else "unpacked", *super().describe(precision)]

    def token_loss(
        self, batch: MicroBatch, inputs: dict[str, Any], upstream: float, narrow: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed loss, and each target's. With `narrow`, all of the head sees only the predictors."""
        if not self.paths.chunked_head:
            losses = token_losses(predicting(self.model(**inputs).logits, batch), batch.targets)
            return losses.sum(), losses.detach()
        head, found = self.model.get_output_embeddings(), []
        if type(plain_layer(head)) is not torch.nn.Linear:
            raise Unsupported("the output head is not a plain linear layer")
        added = getattr(self.model, "final_logits_bias", None)

        def forward(hidden: torch.Tensor) -> torch.Tensor:
            hidden, bias = (
                hidden[0] if narrow else predicting(hidden, batch),
                None if added is None else added[0],
            )
            arguments = (
                LogitRule(),
                self.compute_dtype,
                hidden,
                batch.targets,
                upstream,
                self.compiler,
                bias,
            )
            total, losses = head_loss(head, *arguments)
            found.append(losses)
            # Sharded backends hook what a module returns, so the sum goes out in the logits' place.
            return total.view(1, 1, 1)

        with _replaced(head, forward), ExitStack() as hooks:
            if narrow:
                hooks.enter_context(
                    narrowed(self.model.base_model, lambda states: predicting(states, batch)[None])
                )
            total = self.model(**inputs).logits[0, 0, 0]
        return total if added is None else total - added[0, 0], found[0]
