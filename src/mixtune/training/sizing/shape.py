"""The sizes of a model that its memory and FLOPs follow from."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from mixtune.models import classifier, load, quantize
from mixtune.models.experts import COUNT, PER_TOKEN, number
from mixtune.objectives.micro_batches import MicroBatch
from mixtune.training.optim import adamw_8bit

GB = 2**30


@dataclass(frozen=True)
class Count:
    """Parameters of a part of the model."""

    total: int
    trainable: int
    linear: int = 0  # Those that `model.quantize` would pack.

    @staticmethod
    def of(parameters: Iterable[torch.Tensor], linear: Container[torch.Tensor] = frozenset()) -> "Count":
        values = list(parameters)
        return Count(
            sum(p.numel() for p in values),
            sum(p.numel() for p in values if p.requires_grad),
            sum(p.numel() for p in values if p in linear),
        )


@dataclass(frozen=True)
class Shape:
    parameters: int
    trainable: int
    active: int  # The layers' parameters that one token meets: of the experts, only those chosen for it.
    layers: int
    layer: Count  # The largest one.
    outside_layers: Count
    embedding: Count
    head: Count
    tied: bool  # Whether the two above are one tensor.
    hidden: int
    vocabulary: int
    heads: int
    key_heads: int
    head_size: int
    can_checkpoint: bool
    outputs: int  # The head's: tokens, or classes.
    reading: int  # The part of `active` that is in the encoder of an encoder-decoder.
    is_causal: bool
    linear: int  # As in `Count`.
    largest: int  # The values in one tensor.
    saved_in_8_bits: int  # The bytes of state that `optimizer=adamw_8bit` saves.

    @staticmethod
    def of(model: Any) -> "Shape":
        text, layers = model.config.get_text_config(), load.layers(model)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        vocabulary, hidden = embedding.weight.shape
        outputs = vocabulary
        encoder = set(model.get_encoder().modules()) if model.config.is_encoder_decoder else set()
        if head is None:
            head = classifier.last_layer(model)[1]
            outputs = head.out_features
        heads = number([text], ["num_attention_heads"]) or 0
        linear = {x.weight for x in quantize.candidates(layers)}
        whole = Count.of(model.parameters(), linear)
        narrowed = adamw_8bit.narrowed((x for x in model.parameters() if x.requires_grad), model)
        inside = {value for layer in layers for value in layer.parameters()}
        counts = [Count.of(layer.parameters(), linear) for layer in layers]
        return Shape(
            parameters=whole.total,
            trainable=whole.trainable,
            active=sum(_active(layer, text) for layer in layers),
            layers=len(layers),
            layer=max(counts, key=lambda count: count.total),
            outside_layers=Count.of(value for value in model.parameters() if value not in inside),
            embedding=Count.of(embedding.parameters()),
            head=Count.of(head.parameters()),
            tied=bool({*embedding.parameters()} & {*head.parameters()}),
            hidden=hidden,
            vocabulary=vocabulary,
            heads=heads,
            key_heads=number([text], ["num_key_value_heads"]) or heads,
            head_size=number([text], ["head_dim"]) or hidden // max(1, heads),
            can_checkpoint=model.supports_gradient_checkpointing,
            outputs=outputs,
            linear=whole.linear,
            largest=max(x.numel() for x in model.parameters()),
            saved_in_8_bits=sum(8 * x.numel() - adamw_8bit.state_bytes(x) for x in narrowed),
            reading=sum(_active(layer, text) for layer in layers if layer in encoder),
            is_causal=any([x.is_causal for x in layers[-1].modules() if hasattr(x, "is_causal")] or [True]),
        )

    def flops(self, batch: MicroBatch) -> float:
        """Forward and backward, without padding or what activation checkpointing computes twice."""
        times = 2 + self.trainable / self.parameters  # Frozen weights need no gradient of their own.
        products = (self.active - self.reading) * batch.position_ids.numel()
        products += self.outputs * self.hidden * len(batch.targets)
        pieces = zip(batch.lengths, batch.prefix_lengths, strict=True)
        pairs = sum(length**2 - prefix**2 for length, prefix in pieces) / (1 + self.is_causal)
        if batch.prompts:  # Half of the layers are the encoder's, and the others attend to it too.
            products += self.reading * batch.prompts.position_ids.numel()
            sides = zip(batch.prompts.lengths, batch.lengths, strict=True)
            pairs = (pairs + sum(prompt * (prompt + reply) for prompt, reply in sides)) / 2
        return 2 * times * products + 12 * self.layers * self.heads * self.head_size * pairs


def _active(layer: torch.nn.Module, text: Any) -> int:
    holders = [*layer.modules(), text]
    experts, chosen = number(holders, COUNT), number(holders, PER_TOKEN)
    total = routed = 0
    for name, value in layer.named_parameters():
        total += value.numel()
        # Experts are a list of modules or a stack of matrices. A shared expert is neither.
        if "experts" in name.split(".") or (value.ndim == 3 and len(value) == experts):
            routed += value.numel()
    return total - routed + routed * chosen // experts if experts and chosen else total
