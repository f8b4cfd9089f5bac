"""`model.quantize`: keep the layers' frozen matrices in bitsandbytes' formats, and widen each as it is used.

A matrix's scales and codes are one parameter of bytes, which FSDP shards like any other. bitsandbytes' own
layers keep the scales outside their parameter, and in 8 bits also round the inputs, by what else is in the
micro-batch.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from mixtune.errors import UserError
from mixtune.imports import require_extra
from mixtune.models import lazy

Tensor = torch.Tensor

_BLOCK = 64  # Weights to a scale, in 4 bits. In 8 bits a row has one.
_ALIGNMENT = 256
BYTES = {"nf4": 1 / 2 + 4 / _BLOCK, "int8": 1.0}  # For one weight.


class Packing(NamedTuple):
    """How a matrix is stored."""

    kind: str
    shape: tuple[int, ...]  # Its outputs and inputs.

    @property
    def scales(self) -> int:
        return self.shape[0] if self.kind == "int8" else -(-math.prod(self.shape) // _BLOCK)

    @property
    def codes_at(self) -> int:
        return -(-4 * self.scales // _ALIGNMENT) * _ALIGNMENT

    @property
    def size(self) -> int:
        return self.codes_at + -(-math.prod(self.shape) // (1 if self.kind == "int8" else 2))

    def join(self, codes: Tensor, scales: Tensor) -> Tensor:
        front = F.pad(scales.float().flatten().view(torch.uint8), (0, self.codes_at - 4 * self.scales))
        return torch.cat([front, codes.flatten().view(torch.uint8)])

    def pack(self, matrix: Tensor) -> Tensor:
        from bitsandbytes import functional

        if self.kind == "int8":
            return self.join(*functional.int8_vectorwise_quant(matrix.half())[:2])
        codes, state = functional.quantize_4bit(matrix, blocksize=_BLOCK, quant_type=self.kind)
        return self.join(codes, state.absmax)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        scales, codes = packed[: 4 * self.scales].view(torch.float32), packed[self.codes_at :]
        if self.kind == "int8":
            return (codes.view(torch.int8).view(self.shape) * (scales / 127)[:, None]).to(dtype)
        from bitsandbytes import functional

        state = functional.QuantState(scales, self.shape, blocksize=_BLOCK, quant_type=self.kind, dtype=dtype)
        return functional.dequantize_4bit(codes[:, None], state)


class _Codes(NamedTuple):
    """The origin of a matrix that is quantised in its files."""

    kind: str
    packed: Callable[[], Tensor]


def widened(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a checkpoint, with fp32 matrices in place of what bitsandbytes wrote."""
    found = dict(stored)
    for key in stored:
        if ".quant_state.bitsandbytes__" in key:
            require_extra("quantize", "a model that is stored in 4 bits")
            name = key.partition(".quant_state.")[0]
            own = [each for each in found if each.startswith(f"{name}.")]
            parts = {each.removeprefix(f"{name}."): lazy.read(found.pop(each)) for each in own}
            found[name] = _from_4_bits(found[name], parts)
        elif key.endswith(".SCB"):
            name = key.removesuffix("SCB") + "weight"
            found.pop(f"{name}_format", None)
            found[name] = _from_8_bits(found[name], found.pop(key))
    return found


def _from_4_bits(codes: Tensor, parts: dict[str, Tensor]) -> Tensor:
    from bitsandbytes import functional

    state = functional.QuantState.from_dict(parts, torch.device("cpu"))
    state.dtype = torch.float32
    packing = Packing(state.quant_type, tuple(state.shape))

    def packed() -> Tensor:
        nested = state.nested and functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
        return packing.join(lazy.read(codes), nested if state.nested else state.absmax)

    kind = packing.kind + f" in blocks of {state.blocksize}" * (state.blocksize != _BLOCK)
    return lazy.of(
        state.shape, lambda: functional.dequantize_4bit(lazy.read(codes), state), origin=_Codes(kind, packed)
    )


def _from_8_bits(codes: Tensor, scales: Tensor) -> Tensor:
    packing = Packing("int8", tuple(codes.shape))

    def packed() -> Tensor:
        return packing.join(lazy.read(codes), lazy.read(scales))

    return lazy.of(
        codes.shape, lambda: packing.unpack(packed(), torch.float32), origin=_Codes("int8", packed)
    )


def candidates(layers: Iterable[torch.nn.Module]) -> list[Any]:
    """The linear modules in a model's `layers`, less an adapter's. Stacks of experts are none."""
    inner = (each for layer in layers for name, each in layer.named_modules() if "lora_" not in name)
    return [each for each in dict.fromkeys(inner) if type(each) in (torch.nn.Linear, Conv1D)]


def stored_kinds(model: Any) -> set[str]:
    return {codes.kind for codes in map(lazy.origin, model.parameters()) if codes}


def choose(model: Any, layers: Iterable[torch.nn.Module], kind: str) -> list[str]:
    """The names of the modules to quantise. A checkpoint that is quantised has made the choice."""
    if other := (stored := stored_kinds(model)) - {kind}:
        raise UserError(
            f"model.quantize={kind}: this model is stored as {other.pop()}, and would be rounded twice. Name "
            "the model that it was made from, or change model.quantize."
        )
    chosen = {each for each in candidates(layers) if lazy.origin(each.weight) or not stored}
    return [name for name, module in model.named_modules() if module in chosen]


def mark(module: Any, kind: str, device: torch.device, rounds: bool) -> None:
    """Prepare a linear module for `apply`. If it `rounds`, its lazy matrix is the quantised one at once."""
    turned = isinstance(module, Conv1D)
    matrix, codes = module.weight.detach(), lazy.origin(module.weight)
    matrix = matrix.T if turned else matrix
    packing = Packing(kind, tuple(matrix.shape))
    packed = codes.packed if codes else lambda: packing.pack(lazy.read(matrix).to(device).contiguous()).cpu()
    module.marked = packing, turned, lazy.of([packing.size], packed, torch.uint8)
    if rounds:
        rounded = lazy.of(matrix.shape, lambda: packing.unpack(packed(), torch.float32))
        module.weight = torch.nn.Parameter(rounded.T if turned else rounded, module.weight.requires_grad)


class _Product(torch.autograd.Function):
    """Keeps the codes for the backward pass, and not the matrix that it made of them."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, packing: Packing) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.packing = packing
        return F.linear(inputs, packing.unpack(packed, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream @ ctx.packing.unpack(*ctx.saved_tensors, upstream.dtype), None, None


class Linear(torch.nn.Module):
    packed: Tensor
    bias: Tensor | None
    packing: Packing
    turned: bool
    compute_dtype: torch.dtype

    @torch.compiler.disable
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs.to(self.compute_dtype), self.packed, self.packing)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)

    @property
    def weight(self) -> Tensor:
        """For DoRA, and for models that reach past the module."""
        matrix = self.packing.unpack(self.packed, self.compute_dtype)
        return matrix.T if self.turned else matrix


def apply(model: Any, dtype: torch.dtype, empty_init: bool) -> None:
    """Make each module that was marked a `Linear`, in place, as an adapter may hold it by now."""
    for module in model.modules():
        if marked := vars(module).pop("marked", None):
            module.packing, module.turned, packed = marked
            del module.weight
            module.__class__, module.compute_dtype = Linear, dtype
            packed = torch.empty(packed.shape, dtype=packed.dtype) if empty_init else packed
            module.packed = torch.nn.Parameter(packed, requires_grad=False)


def sizes(model: Any) -> dict[Tensor, int]:
    """How many weights each parameter of bytes holds."""
    return {
        each.packed: math.prod(each.packing.shape) for each in model.modules() if isinstance(each, Linear)
    }
