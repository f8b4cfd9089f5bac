"""What a micro-batch of a model allocates: traced where that matters and works, else by a formula."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import UserError
from mixtune.models import attention, load, lora, shared_rows
from mixtune.models.head import plain_layer
from mixtune.models.precision import DTYPES
from mixtune.models.trials import FastPaths, takes_our_attention
from mixtune.objectives import base as objectives
from mixtune.training.sizing import tracing
from mixtune.training.sizing.beside import Beside
from mixtune.training.sizing.shape import Shape
from mixtune.training.sizing.tracing import Peaks

# Tracing takes a second, which a toy job would notice. Below this, the formula's error is of no account.
_WORTH_TRACING = 2**27


class Conditions(NamedTuple):
    """All that a micro-batch's memory depends on, beside the model."""

    on_gpu: bool
    has_flash_attention: bool
    precision: str
    checkpointing: bool
    fused: bool  # Whether the layers get mixtune's kernels.
    cast_weights: bool  # Whether the layers see their trained weights in `precision`, as under FSDP.
    most_rows: int
    tokens: int  # Of a row, on one rank.


@dataclass(frozen=True)
class Usage:
    """Peaks at two numbers of rows. They are convex, so the line between them errs on the safe side."""

    rows: tuple[int, int]
    peaks: tuple[Peaks, Peaks]
    paths: FastPaths
    caveat: str | None = None  # For the user, if it could not be traced.

    def at(self, rows: int) -> Peaks:
        share = (rows - self.rows[0]) / (self.rows[1] - self.rows[0])
        return Peaks(*(max(0, low + share * (high - low)) for low, high in zip(*self.peaks, strict=True)))


@dataclass
class Blueprint:
    """A model as sizing knows it. It builds copies on the meta device, and never reads a weight."""

    spec: load.Spec
    shape: Shape
    paths: FastPaths
    embeddings: load.Embeddings
    optimizer: str = "adamw"
    tried: bool = True  # Whether start-up trials on the weights found `paths`. If not, they are predicted.
    beside: Beside = field(default_factory=Beside)
    unshareable: str | None = None  # Why ranks cannot share one of its rows.
    _usages: dict[Conditions, Usage] = field(default_factory=dict)

    @staticmethod
    def of(spec: load.Spec, tokenizer: Tokenizer | None = None, optimizer: str = "adamw") -> "Blueprint":
        """From the model's config. A `tokenizer` may add rows to the embedding."""
        with torch.device("meta"):
            base = load.build(spec, tokenizer.vocab_size if tokenizer else 0, empty_init=True)
        shape = Shape.of(base)
        embeddings = load.Embeddings(shape.vocabulary, shape.tied, [])
        if tokenizer:
            embeddings = load.embeddings_of(base, spec, tokenizer)
        model = _on_meta(spec, embeddings) if spec.adapter.kind == "lora" else base
        paths = _predicted_paths(model)
        why = shared_rows.why_not(model, paths.packed)
        return Blueprint(spec, Shape.of(model), paths, embeddings, optimizer, False, unshareable=why)

    def check_shared_rows(self, ranks: int, processes: int) -> None:
        if ranks == 1:
            return
        key, heads = f"backend.context_parallel={ranks}", self.shape.heads
        if why := self.unshareable or (heads < ranks and f"it has only {heads} attention heads"):
            raise UserError(f"{key} cannot serve {self.spec.model.name}, as {why}.")
        if processes % ranks:
            raise UserError(f"{key} does not divide the {processes} process(es). Set backend.processes.")

    def having(self, **changes: Any) -> "Blueprint":
        """With other fields of its `spec`."""
        spec = dataclasses.replace(self.spec, **changes)
        shape = self.shape if spec.adapter == self.spec.adapter else Shape.of(_on_meta(spec, self.embeddings))
        return dataclasses.replace(self, spec=spec, shape=shape, _usages={})

    @property
    def moments(self) -> int:
        """The bytes of the optimizer's state."""
        saved = self.shape.saved_in_8_bits if self.optimizer == "adamw_8bit" else 0
        return 8 * self.shape.trainable - saved

    @property
    def loading(self) -> int:
        """Host bytes that rank 0 needs to load and export: one tensor and a converted copy."""
        return 4 * (self.shape.parameters if self.spec.model.init == "random" else 2 * self.shape.largest)

    def usage(self, conditions: Conditions) -> Usage:
        if conditions not in self._usages:
            rows = (1, max(2, conditions.most_rows))
            peaks = (self._formula(conditions, 1), self._formula(conditions, rows[1]))
            usage = Usage(rows, peaks, self.paths)
            is_small = max(usage.peaks[1]) < _WORTH_TRACING
            self._usages[conditions] = usage if is_small else self._traced(conditions, self.paths, usage)
        return self._usages[conditions]

    def _traced(self, conditions: Conditions, paths: FastPaths, rough: Usage) -> Usage:
        if not self.tried:
            paths = dataclasses.replace(paths, varlen=paths.packed and conditions.has_flash_attention)
        objective = self._objective(conditions, paths)
        try:
            low, high = tracing.trace(objective, conditions.tokens, rough.rows, conditions.on_gpu)
        except Exception as error:  # A model's code may need its tensors' values in any way.
            if paths.packed and not self.tried and isinstance(error, attention.Unsupported | TypeError):
                # The trials would meet this too.
                return self._traced(conditions, dataclasses.replace(paths, packed=False), rough)
            problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            caveat = f"the memory estimate is rough, as this model does not run on fake tensors ({problem})."
            return dataclasses.replace(rough, caveat=caveat)
        return Usage(rough.rows, (low, high), paths)

    def _objective(self, conditions: Conditions, paths: FastPaths) -> objectives.Objective:
        model, dtype = _on_meta(self.spec, self.embeddings), DTYPES[conditions.precision]
        if conditions.on_gpu and dtype is torch.bfloat16:
            dtype = torch.float16  # As wide, and it avoids what attention does for a CPU's bf16.
        for value in model.parameters():
            if conditions.cast_weights or not value.requires_grad:
                value.data = value.data.to(dtype)
        if conditions.checkpointing:
            load.enable_activation_checkpointing(model)
        # These keep the same for the backward pass as compiled kernels and as CUDA's RMSNorm.
        kernels = "eager" if conditions.fused else "stock"
        paths = dataclasses.replace(paths, kernels=kernels, native_norm=False)
        setup = objectives.Setup.of(self.spec, self.embeddings)
        return objectives.find(self.spec.objective)(model, paths, dtype, setup=setup)

    def _formula(self, conditions: Conditions, rows: int) -> Peaks:
        shape, seq_len, width = self.shape, conditions.tokens, DTYPES[conditions.precision].itemsize
        tokens = rows * seq_len
        inner = max(shape.active / shape.layers / shape.hidden - 3 * shape.hidden, 0) / 3  # The MLP's width.
        layer = tokens * (16 * shape.hidden + width * (10 * shape.hidden + 4 * inner))
        if not self.paths.packed:  # Attention may not be fused, and then keeps scores and probabilities.
            layer += tokens * seq_len * shape.heads * (4 + 2 * width)
        if conditions.checkpointing:
            body = 4 * tokens * shape.hidden * shape.layers + 2 * layer
        else:
            copies = width * shape.trainable if width < 4 and not conditions.cast_weights else 0
            body = layer * (shape.layers + 1) + copies
        head = 6 * shape.head.trainable if self.paths.chunked_head else 12 * tokens * shape.outputs
        end = 2 * layer + 4 * shape.embedding.trainable * (2 if shape.tied else 1)
        return Peaks(body + head, body + head, body, end)


def _on_meta(spec: load.Spec, embeddings: load.Embeddings) -> Any:
    with torch.device("meta"):
        model = load.build(spec, embeddings.rows, empty_init=True, tied=embeddings.tied)
        if spec.adapter.kind == "lora":
            lora.add(model, spec, embeddings.new_ids, empty_init=True)
    return model


def _predicted_paths(model: Any) -> FastPaths:
    """Predict from a model's structure what the start-up trials will find."""
    chunk_size = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    packed = (takes_our_attention(model) or model.config.is_encoder_decoder) and not chunk_size
    head = plain_layer(model.get_output_embeddings())
    has_trunk = model.base_model is not model or model.config.is_encoder_decoder
    return FastPaths(packed=packed, chunked_head=type(head) is torch.nn.Linear and has_trunk)
