"""The model and its loss as one module: what a backend wraps."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from mixtune.errors import UserError
from mixtune.models import norms
from mixtune.models.head import LogitRule, head_loss, plain_layer
from mixtune.training import attention, micro_batches
from mixtune.training.micro_batches import MicroBatch


@dataclass(frozen=True)
class FastPaths:
    """Which fast paths this model is right on. `probe` finds out."""

    packed: bool  # Pieces share a sequence; else each is a padded sequence of its own.
    chunked_head: bool  # Else the loss is taken from the model's own logits.
    varlen: bool = False  # Variable-length FlashAttention; else SDPA per piece.


class Objective(torch.nn.Module):
    def __init__(self, model: Any, paths: FastPaths, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.paths, self.compute_dtype = model, paths, dtype
        self._places = _places(model)
        self.fused_norms = norms.fuse(model, dtype)
        if paths.packed:
            model.set_attn_implementation(attention.NAME)
        if paths.chunked_head:
            # Through the head's own call, because that is when ZeRO-3 gathers its weight.
            head = model.get_output_embeddings()
            head.forward = functools.partial(head_loss, head, LogitRule.of(model.config), dtype)
        # A loaded model is in eval mode and an empty one is not, and ranks must run the same operations.
        self.train()

    def tie_weights(self) -> None:
        """accelerate calls this after it has moved the weights. The model's own fails on peft's wrappers."""
        for (first, name), *others in self._places:
            for module, other_name in others:
                setattr(module, other_name, getattr(first, name))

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
                losses = F.cross_entropy(logits.float(), batch.targets, reduction="none")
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
        pieces = attention.Pieces(batch, paths.varlen)
        inputs |= {"position_ids": batch.position_ids, "pieces": pieces}
    return inputs


@torch.no_grad()
def probe(model: Any) -> tuple[FastPaths, list[str]]:
    """Try the fast paths against the stock model on a few tokens. Also returns why any was refused."""
    model.eval()
    vocabulary = model.get_input_embeddings().weight.shape[0]
    first, other_first, second = np.random.default_rng(0).integers(vocabulary, size=(3, 12))
    alone = torch.from_numpy(second[None, :-1])
    stock = model(input_ids=alone, use_cache=False).logits[0]
    _check_causal(model, alone, stock)
    notes = []
    if packing := _packing_problem(model, stock, [first, other_first], second):
        notes.append(
            f"{type(model).__name__} cannot keep packed examples apart ({packing}), so it is trained "
            "unpacked: the same batches, with each example as a sequence of its own."
        )
    if head := _head_problem(model, stock, alone):
        notes.append(f"the loss is taken from full logits, which needs more memory, because {head}.")
    return FastPaths(packed=not packing, chunked_head=not head), notes


def _check_causal(model: Any, ids: torch.Tensor, logits: torch.Tensor) -> None:
    """Other tokens in the second half must leave the first half's logits alone."""
    half, other = len(logits) // 2, ids.clone()
    other[0, half:] = (other[0, half:] + 1) % len(model.get_input_embeddings().weight)
    change = model(input_ids=other, use_cache=False).logits[0] - logits
    # Not 0, as experts round differently when they get other tokens.
    if change[:half].norm() > 1e-4 * change[half:].norm():
        raise UserError(
            f"model.name: {type(model).__name__} is not causal: later tokens change what it predicts for "
            "earlier ones, so it would see its own targets and learn nothing. Use a causal language model, "
            "such as Llama, Qwen or GPT-2."
        )


def _differ(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> bool:
    return not (ours - theirs).norm() <= tolerance * theirs.norm()


def _packing_problem(
    model: Any, stock: torch.Tensor, firsts: list[np.ndarray], second: np.ndarray
) -> str | None:
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    if getattr(model.config.get_text_config(), "attention_chunk_size", None):
        return "its attention is chunked"
    before = model.config._attn_implementation
    model.set_attn_implementation(attention.NAME)
    try:
        after = []
        for first in firsts:
            ids, lengths = np.concatenate([first, second]), np.array([len(first), len(second)])
            batch = micro_batches.from_pieces(
                ids, np.ones(len(ids), bool), np.array([0, len(first)]), lengths, lengths * 0, packed=True
            )
            inputs = _inputs(batch, FastPaths(True, False))
            after.append(model(**inputs).logits[0, -len(stock) :])
    except (NotImplementedError, TypeError) as error:
        return str(error)
    finally:
        model.set_attn_implementation(before)
    text = model.config.get_text_config()
    slides = getattr(text, "sliding_window", None) and "sliding_attention" in (
        getattr(text, "layer_types", None) or ["sliding_attention"]
    )
    if slides and not inputs["pieces"].windowed:  # The window is longer than the tokens tried here.
        return "its sliding window exists only in its mask"
    if _differ(after[0], after[1], 2e-6):
        return "one example changes the next one's logits"
    return "packing changes its logits" if _differ(after[0], stock, 1e-4) else None


def _head_problem(model: Any, stock: torch.Tensor, alone: torch.Tensor) -> str | None:
    head = model.get_output_embeddings()
    layer = plain_layer(head)
    if type(layer) is not torch.nn.Linear or model.base_model is model:
        return "the output head is not a plain linear layer"
    hidden = model.base_model(input_ids=alone, use_cache=False)[0][0]
    if hidden.shape[-1] != layer.in_features or _differ(
        LogitRule.of(model.config).apply(head(hidden)), stock, 1e-5
    ):
        return "the model alters its logits in a way of its own"
    return None
