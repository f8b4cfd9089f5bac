"""Start-up checks: each fast path is compared with the stock model on a few tokens before it is used."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mixtune.config.ranks import BackendConfig
from mixtune.config.training import Train
from mixtune.errors import UserError
from mixtune.models import attention, compiler, load, mixers, precision
from mixtune.models.compiler import differ
from mixtune.models.fused import norms
from mixtune.models.head import LogitRule, plain_layer
from mixtune.models.packing import PackedLayout, flash_takes

Tensor = torch.Tensor
Heads = tuple[int, int, int, int]  # Of a layer: its query heads, key heads, query size and value size.


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that give correct results for this model. `on_host` and `on_device` find them."""

    packed: bool  # Pieces share a sequence; else each is a padded sequence of its own.
    chunked_head: bool  # Else the loss is taken from the model's own logits.
    varlen: bool = False  # Variable-length FlashAttention; else SDPA per piece.
    kernels: str = "eager"  # One of `train.kernels`, but not auto.
    native_norm: bool = False  # torch's own RMSNorm, for a GPU for which nothing is compiled.
    narrow_residual: bool = True  # The residual stream is in the compute precision, if the norms are fused.
    # Recorded from the layers' attention calls, as a config may not say: Gemma 4's differ by layer.
    heads: frozenset[Heads] = dataclasses.field(default=frozenset(), compare=False)


class _RecordingLayout(PackedLayout):
    """Records the head shapes and the windows with which the layers call attention."""

    def __init__(self, lengths: list[int]) -> None:
        super().__init__(torch.device("cpu"), lengths)
        self.heads: set[Heads] = set()
        self.windowed = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: attention.Scoring) -> Tensor:
        if scoring.can_fuse:  # Other layers never use FlashAttention.
            self.heads.add((query.shape[1], key.shape[1], query.shape[2], value.shape[2]))
        self.windowed |= scoring.window is not None
        return super().attend(query, key, value, scoring)


Probe = Callable[[Any], tuple[FastPaths, list[str]]]


def on_host(
    model: Any, ids: Tensor, train: Train, device: torch.device, objective_probe: Probe
) -> tuple[str, FastPaths, list[str]]:
    """The precision and paths for `model` on `device`, and notices. `ids` are some tokens of the data."""
    name, precision_notes = precision.choose(train.precision, device, model, ids)
    paths, notes = objective_probe(model)
    # On a CPU, compiling takes longer than it saves in a short run.
    default = "compiled" if device.type == "cuda" else "eager"
    paths = dataclasses.replace(paths, kernels=default if train.kernels == "auto" else train.kernels)
    paths, residual_notes = try_residual(paths, model, ids, name)
    return name, paths, precision_notes + notes + residual_notes


@torch.no_grad()
def probe(model: Any) -> tuple[FastPaths, list[str]]:
    """The paths that suit `model`, which is in fp32 on the host, and why any was refused.

    It is a causal language model, or the trunk of one."""
    model.eval()
    vocabulary = model.get_input_embeddings().weight.shape[0]
    *firsts, second = torch.from_numpy(np.random.default_rng(0).integers(vocabulary, size=(3, 12))[:, :-1])
    alone = second[None]
    stock = model(input_ids=alone, use_cache=False)[0][0]
    _check_causal(model, alone, stock)
    notes, layout = [], _RecordingLayout([len(second)] * 2)
    if packing := _packing_problem(model, stock, [torch.cat([first, second]) for first in firsts], layout):
        notes.append(unpacked(model, packing))
    chunked = model.get_output_embeddings() is not None
    if chunked and (head := _head_problem(model, stock, alone)):
        chunked, notes = False, [*notes, full_logits(head)]
    return FastPaths(packed=not packing, chunked_head=chunked, heads=frozenset(layout.heads)), notes


def for_backend(paths: FastPaths, model: Any, backend: BackendConfig) -> tuple[FastPaths, list[str]]:
    if paths.packed and (problem := backend.why_not_packed_hybrids) and mixers.of(model):
        return dataclasses.replace(paths, packed=False), [unpacked(model, problem)]
    return paths, []


def unpacked(model: Any, problem: str) -> str:
    return (
        f"{type(model).__name__} cannot keep packed examples apart ({problem}), so it is trained "
        "unpacked: the same batches, with each example as a sequence of its own."
    )


def full_logits(problem: str) -> str:
    return f"the loss is taken from full logits, which needs more memory, because {problem}."


def try_residual(paths: FastPaths, model: Any, ids: Tensor, name: str) -> tuple[FastPaths, list[str]]:
    """`paths` with an fp32 residual stream, if rounding it to the precision `name` harms `model` on `ids`."""
    if paths.kernels == "stock" or not any(map(norms.is_candidate, model.modules())):
        return paths, []
    if model.config.is_encoder_decoder:  # T5's residual streams grow too large for half precision.
        return dataclasses.replace(paths, narrow_residual=False), []
    stream = [model.get_input_embeddings(), *load.layers(model)]
    if precision.rounding_error(model, ids, name, stream) <= precision.HARMLESS:
        return paths, []
    note = f"the residual stream stays in fp32 where the backend allows, as {name} would harm this model."
    return dataclasses.replace(paths, narrow_residual=False), [note]


def on_device(paths: FastPaths, device: torch.device, dtype: torch.dtype) -> tuple[FastPaths, list[str]]:
    """`paths` with the kernels that work on this rank's device, and why any does not."""
    notes: list[str] = []
    on_gpu = device.type == "cuda"
    if paths.packed and on_gpu and dtype is not torch.float32:
        paths, notes = try_flash_attention(paths, device, dtype)
    if paths.kernels == "compiled" and (problem := compiler.problem(device)):
        notes.append(f"the fused kernels run uncompiled, and slower, as torch.compile fails here: {problem}")
        paths = dataclasses.replace(paths, kernels="eager")
    return dataclasses.replace(paths, native_norm=on_gpu and paths.kernels == "eager"), notes


def try_flash_attention(
    paths: FastPaths, device: torch.device, dtype: torch.dtype
) -> tuple[FastPaths, list[str]]:
    supported = sorted(heads for heads in paths.heads if flash_takes(*heads[2:]))
    for heads in supported:
        if problem := varlen_problem(device, dtype, heads):
            return paths, [f"attention uses SDPA, as FlashAttention is not usable here: {problem}"]
    notes = [
        f"layers with heads of size {size} use SDPA, as FlashAttention has no kernel for them."
        for size in sorted({heads[2] for heads in paths.heads.difference(supported)})
    ]
    return dataclasses.replace(paths, varlen=bool(supported)), notes


def _check_causal(model: Any, ids: Tensor, logits: Tensor) -> None:
    """Changing the tokens of the second half must not change the logits of the first."""
    half, other = len(logits) // 2, ids.clone()
    other[0, half:] = (other[0, half:] + 1) % len(model.get_input_embeddings().weight)
    change = model(input_ids=other, use_cache=False)[0][0] - logits
    # Not 0, as experts round differently when they get other tokens.
    if change[:half].norm() > 1e-4 * change[half:].norm():
        raise UserError(
            f"model.name: {type(model).__name__} is not causal: later tokens change what it predicts for "
            "earlier ones, so it would see its own targets and learn nothing. Use a causal language model, "
            "such as Llama, Qwen or GPT-2."
        )


def takes_our_attention(model: Any) -> bool:
    """Hybrids do not declare this, as serving backends need more from them than replaceable attention."""
    is_hybrid = mixers.of(model) and any(hasattr(module, "is_causal") for module in model.modules())
    return model.is_backend_compatible() or bool(is_hybrid and model._can_set_attn_implementation())


def _packing_problem(model: Any, stock: Tensor, rows: list[Tensor], layout: _RecordingLayout) -> str | None:
    """Each of `rows` is two examples, of which the second has the logits `stock` when it is alone."""
    text = model.config.get_text_config()
    if not takes_our_attention(model):
        return "its attention cannot be replaced"
    if getattr(text, "attention_chunk_size", None):
        return "its attention is chunked"
    positions = torch.arange(len(stock)).repeat(1, 2)
    inputs = {"position_ids": positions, "packed_layout": layout, "use_cache": False}
    try:
        with attention.selected(model), mixers.keep_apart(model):
            after = [model(input_ids=row[None], **inputs)[0][0, -len(stock) :] for row in rows]
    except (attention.Unsupported, NotImplementedError, TypeError) as error:
        return str(error)
    if attention.has_window(text) and not layout.windowed:  # The window is longer than the tokens tried here.
        return "its sliding window exists only in its mask"
    if differ(after[0], after[1], 1e-5):  # Rounding errors exceed 1e-6 in deep mixtures of experts.
        return "one example changes the next one's logits"
    return "packing changes its logits" if differ(after[0], stock, 1e-4) else None


def _head_problem(model: Any, stock: Tensor, alone: Tensor) -> str | None:
    head = model.get_output_embeddings()
    layer = plain_layer(head)
    if type(layer) is not torch.nn.Linear or model.base_model is model:
        return "the output head is not a plain linear layer"
    hidden = model.base_model(input_ids=alone, use_cache=False)[0][0]
    rule = LogitRule.of(model.config)
    if hidden.shape[-1] != layer.in_features or differ(rule.apply(head(hidden)), stock, 1e-5):
        return "the model alters its logits in a way of its own"
    return None


@attention.without_cudnn()
def varlen_problem(device: torch.device, dtype: torch.dtype, heads: Heads) -> str | None:
    """Why variable-length FlashAttention cannot be used, or None if outputs and gradients match SDPA's."""
    # Three pieces, of which the last shares its first 10 tokens with the first.
    lengths, shared = [13, 1, 18], [0, 0, 10]
    key_index = torch.tensor([*range(14), *range(10), *range(14, 22)], device=device)
    query_heads, key_heads, size, _ = heads
    tokens = sum(lengths) - sum(shared)
    draw, results = torch.Generator().manual_seed(0), []
    query, key, value = inputs = [
        torch.randn(tokens, count, size, generator=draw).to(device, dtype).requires_grad_()
        for count in (query_heads, key_heads, key_heads)
    ]
    try:
        for varlen in (True, False):
            layout = PackedLayout(device, lengths, shared, key_index, varlen)
            output = layout.attend(query, key, value, attention.Scoring(size**-0.5))
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    except (RuntimeError, ValueError, TypeError, ImportError) as error:
        return compiler.first_line(error)
    wrong = any(differ(ours.float(), theirs.float(), 0.05) for ours, theirs in zip(*results, strict=True))
    return "it disagrees with SDPA" if wrong else None
