"""RMSNorm as one operation.

transformers uses six, which save two fp32 copies of the input for the backward pass, and each linear layer
after it then saves its own 16-bit copy. This saves only the input, and returns one 16-bit copy.
"""

import functools
import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F

from mixtune.models.compiler import Compiler, run
from mixtune.models.fused import trial

Tensor = torch.Tensor


def _rms_norm(inputs: Tensor, gain: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    fp32 = inputs.to(torch.float32, copy=True)
    squares = torch.linalg.vector_norm(fp32, dim=-1, keepdim=True).square_()
    # An overflow would scale everything to 0, and a diverged run would go on. NaN stops it.
    squares.nan_to_num_(torch.nan, posinf=torch.nan)
    scale = squares.div_(len(gain)).add_(epsilon).rsqrt_()
    return fp32.mul_(scale).mul_(gain).to(dtype), scale


def _rms_norm_backward(
    grad_output: Tensor, inputs: Tensor, scale: Tensor, gain: Tensor, trained: bool
) -> tuple[Tensor, Tensor | None]:
    fp32 = inputs.float()
    scaled = grad_output.to(torch.float32, copy=True).mul_(scale)
    products = scaled * fp32
    grad_weight = products.sum(0) if trained else None
    # Through the scale, each input affects all the others at its position. This avoids a matmul, because
    # torch.compile would run that under the forward pass's autocast.
    shared = products.mul_(gain).sum(-1, keepdim=True).mul_(scale.square()).div_(-len(gain))
    return scaled.mul_(gain).addcmul_(fp32, shared).to(inputs.dtype), grad_weight


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        offset: int,
        epsilon: float,
        dtype: torch.dtype,
        compiler: Compiler | None,
    ) -> Tensor:
        gain = weight.float() + offset if offset else weight.float()
        output, scale = run(compiler, _rms_norm, inputs, gain, epsilon, dtype)
        ctx.save_for_backward(inputs, weight, scale)
        ctx.offset, ctx.compiler = offset, compiler
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        gain = weight.float() + ctx.offset if ctx.offset else weight.float()
        trained = ctx.needs_input_grad[1]
        grad_inputs, grad_weight = run(ctx.compiler, _rms_norm_backward, grad, inputs, scale, gain, trained)
        return grad_inputs, grad_weight, None, None, None, None


def _normalise(rule: tuple[Any, ...], inputs: Tensor, weight: Tensor) -> Tensor:
    return _RMSNorm.apply(inputs.reshape(-1, len(weight)), weight, *rule).view(inputs.shape)


def _forward(module: Any, inputs: Tensor) -> Tensor:
    return _normalise(module.fused_rule, inputs, module.weight)


def _native_forward(module: Any, inputs: Tensor) -> Tensor:
    """`F.rms_norm` is one CUDA kernel if the dtypes match. It would round 1 + weight, so not for that."""
    offset, epsilon, dtype, _ = module.fused_rule
    if offset or inputs.dtype is not dtype:
        return _forward(module, inputs)
    with torch.autocast(inputs.device.type, enabled=False):
        return F.rms_norm(inputs, module.weight.shape, module.weight.to(dtype), epsilon)


def is_candidate(module: Any) -> bool:
    if not type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")):
        return False
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    return names == ["weight"] and module.weight.ndim == 1


def _recognise(module: Any) -> tuple[int, float] | None:
    """What the module adds to its weight, and its epsilon; None if it computes anything else."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(epsilon, float) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    weight, large, small = trial.random(*[module.weight.shape] * 3)
    # The second row is small enough to show where epsilon enters.
    inputs = torch.stack([large + 1, small * epsilon**0.5])[None]

    def stock(inputs: Tensor, weight: Tensor) -> Tensor:
        return torch.func.functional_call(module, {"weight": weight}, inputs)

    for offset in (0, 1):
        fused = functools.partial(_normalise, (offset, epsilon, torch.float32, None))
        if trial.agree(fused, stock, [inputs, weight]):
            return offset, epsilon
    return None


def fuse(module: Any, dtype: torch.dtype, compiler: Compiler | None = None, native: bool = False) -> bool:
    """Give a candidate a forward pass that returns `dtype`, if that computes the same."""
    if rule := _recognise(module):
        # A method, since torch.compile would compile a partial anew for each layer.
        module.forward = types.MethodType(_native_forward if native else _forward, module)
        module.fused_rule = (*rule, dtype, compiler)
    return rule is not None
