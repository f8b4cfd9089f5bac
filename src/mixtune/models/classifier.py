"""A classifier's last layer. It has a column for every class of every task, so the tasks share all else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from mixtune.config.objective import Format
from mixtune.data.labels import Head


def column_names(heads: Sequence[Head]) -> list[str]:
    return [f"{head.name}/{name}" if len(heads) > 1 else name for head in heads for name in head.classes]


def name_columns(architecture: Any, names: Sequence[str]) -> None:
    architecture.id2label = dict(enumerate(names))
    architecture.label2id = {name: index for index, name in enumerate(names)}
    architecture.problem_type = "single_label_classification"


def is_decoder(model: Any) -> bool:
    """transformers gives every decoder this one layer, on the last token."""
    return hasattr(model, "score")


def token_types(
    model: Any, ids: torch.Tensor, separator: int, positions: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    """The input that marks a pair's second text, if the model has one. `positions` are of packed texts."""
    if getattr(model.config, "type_vocab_size", 0) < 2:
        return {}
    before = (ids == separator).cumsum(1) - (ids == separator).long()
    if positions is not None:
        before = before - before.gather(1, torch.arange(ids.shape[1], device=ids.device) - positions)
    return {"token_type_ids": before.clamp(max=1)}


def last_layer(model: Any) -> tuple[str, torch.nn.Linear]:
    """The last linear layer outside the trunk, with its name."""
    trunk = set(model.base_model.modules())
    outside = [(name, module) for name, module in model.named_modules() if module not in trunk]
    return [(name, module) for name, module in outside if isinstance(module, torch.nn.Linear)][-1]


@torch.no_grad()
def fit(model: Any, heads: Sequence[Head], known: Sequence[str]) -> None:
    """Give `model` a last layer for `heads`. A class that was `known` keeps its weights."""
    place, old = last_layer(model)
    names = column_names(heads)
    new = torch.nn.Linear(old.in_features, len(names), bias=old.bias is not None)
    new.weight.normal_(0, getattr(model.config.get_text_config(), "initializer_range", None) or 0.02)
    if new.bias is not None:
        new.bias.zero_()
    for column, earlier in kept_columns(heads, known).items():
        for ours, theirs in zip(new.parameters(), old.parameters(), strict=True):
            ours[column] = theirs[earlier]
    model.set_submodule(place, new)
    model.num_labels = len(names)
    name_columns(model.config, names)


def kept_columns(heads: Sequence[Head], known: Sequence[str]) -> dict[int, int]:
    """Map each column whose class the checkpoint knows by name to the checkpoint's column."""
    earlier = {name.casefold(): index for index, name in enumerate(known)}
    spellings = [(f"{head.name}/{name}", name) for head in heads for name in head.classes]
    return {
        column: earlier[name.casefold()]
        for column, names in enumerate(spellings)
        for name in reversed(names)
        if name.casefold() in earlier
    }


def describe(heads: Sequence[Head], known: Sequence[str]) -> str:
    tasks = "; ".join(f"'{head.name}', of {len(head.classes):,} classes" for head in heads)
    kept = len(kept_columns(heads, known))
    start = "All classes start from new weights"
    if kept:
        start = f"{kept:,} classes start from the model's own head"
    return f"the classifier's head(s): {tasks}. {start}."


@contextmanager
def first_head(model: Any, heads: Sequence[Head], tokenizer: Any) -> Iterator[None]:
    """Within this, a classifier that is being trained answers as its export would."""
    if not heads:
        yield
        return

    def narrow(module: Any, inputs: Any, output: Any) -> None:
        output.logits = output.logits[:, : len(heads[0].classes)]

    if is_decoder(model):  # It finds each text's last token by this id.
        pad = tokenizer.form(Format.CLASSES).frame.pad
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = pad
    with model.register_forward_hook(narrow):
        yield
