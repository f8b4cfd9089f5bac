"""`model.quantize`: store frozen matrices in bitsandbytes' formats, and dequantise each on use.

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
    state = dict(stored)
    for key in stored:
        if ".quant_state.bitsandbytes__" in key:
            require_extra("quantize", "a model that is stored in 4 bits")
            name = key.partition(".quant_state.")[0]
            keys = [part for part in state if part.startswith(f"{name}.")]
            parts = {part.removeprefix(f"{name}."): lazy.read(state.pop(part)) for part in keys}
            state[name] = _from_4_bits(state[name], parts)
        elif key.endswith(".SCB"):
            name = key.removesuffix("SCB") + "weight"
            state.pop(f"{name}_format", None)
            state[name] = _from_8_bits(state[name], state.pop(key))
    return state


def _from_4_bits(codes: Tensor, parts: dict[str, Tensor]) -> Tensor:
    from bitsandbytes import functional

    state = functional.QuantState.from_dict(parts, torch.device("cpu"))
    state.dtype = torch.float32
    packing = Packing(state.quant_type, tuple(state.shape))

    def packed() -> Tensor:
        nested = state.nested and functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
        return packing.join(lazy.read(codes), nested if state.nested else state.absmax)

    kind = packing.kind if state.blocksize == _BLOCK else f"{packing.kind} in blocks of {state.blocksize}"
    return lazy.of(
        state.shape, lambda: functional.dequantize_4bit(lazy.read(codes), state), origin=_Codes(kind, packed)
    )


def _from_8_bits(codes: Tensor, scales: Tensor) -> Tensor:
    packing = Packing("int8", tuple(codes.shape))

    def packed() -> Tensor:
        return packing.join(lazy.read(codes), lazy.read(scales))

    origin = _Codes("int8", packed)
    return lazy.of(codes.shape, lambda: packing.unpack(packed(), torch.float32), origin=origin)


def candidates(layers: Iterable[torch.nn.Module]) -> list[Any]:
    """The linear modules in a model's `layers`, except an adapter's. Stacked experts are not included."""
    inner = (module for layer in layers for name, module in layer.named_modules() if "lora_" not in name)
    return [module for module in dict.fromkeys(inner) if type(module) in (torch.nn.Linear, Conv1D)]


def stored_kinds(model: Any) -> set[str]:
    return {codes.kind for codes in map(lazy.origin, model.parameters()) if codes}


def choose(model: Any, layers: Iterable[torch.nn.Module], kind: str) -> list[str]:
    """The names of the modules to quantise. A checkpoint that is quantised has made the choice."""
    if other := (stored := stored_kinds(model)) - {kind}:
        raise UserError(
            f"model.quantize={kind}: this model is stored as {other.pop()}, and would be rounded twice. Name "
            "the model that it was made from, or change model.quantize."
        )
    chosen = {module for module in candidates(layers) if lazy.origin(module.weight) or not stored}
    return [name for name, module in model.named_modules() if module in chosen]


def mark(module: Any, kind: str, device: torch.device, rounds: bool) -> None:
    """Prepare a linear module for `apply`. With `rounds`, its lazy matrix has the rounded values at once."""
    transposed = isinstance(module, Conv1D)
    matrix, codes = module.weight.detach(), lazy.origin(module.weight)
    matrix = matrix.T if transposed else matrix
    packing = Packing(kind, tuple(matrix.shape))
    packed = codes.packed if codes else lambda: packing.pack(lazy.read(matrix).to(device).contiguous()).cpu()
    module.marked = packing, transposed, lazy.of([packing.size], packed, torch.uint8)
    if rounds:
        rounded = lazy.of(matrix.shape, lambda: packing.unpack(packed(), torch.float32))
        module.weight = torch.nn.Parameter(rounded.T if transposed else rounded, module.weight.requires_grad)


class _Product(torch.autograd.Function):
    """Saves the quantised weight for the backward pass, and not the dequantised one."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, packing: Packing) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.packing = packing
        return F.linear(inputs, packing.unpack(packed, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ ctx.packing.unpack(*ctx.saved_tensors, grad.dtype), None, None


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
    linears = (module for module in model.modules() if isinstance(module, Linear))
    return {linear.packed: math.prod(linear.packing.shape) for linear in linears}
