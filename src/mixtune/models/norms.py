"""RMSNorm as one operation.

transformers writes it as six, which keep two fp32 copies of the input for the backward pass, and each linear
layer after it then keeps a narrow copy of its own. This keeps the input alone, and hands on one narrow copy.
"""

import inspect
import types
from typing import Any

import torch


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, offset: int, epsilon: float, dtype: torch.dtype
    ) -> torch.Tensor:
        wide = inputs.float()
        squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
        # An overflow would scale everything to 0, and a diverged run would go on. NaN stops it.
        squares.nan_to_num_(torch.nan, posinf=torch.nan)
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        ctx.offset = offset
        return (wide * scale).mul_(weight.float() + offset).to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        wide, gain = inputs.float(), weight.float() + ctx.offset
        scaled = upstream.to(torch.float32, copy=True).mul_(scale)
        products = (scaled * wide).flatten(0, -2)
        of_weight = products.sum(0) if ctx.needs_input_grad[1] else None
        # Through the scale, each input also moves all the others of its position. This is no matrix
        # product, because torch.compile would run that under the forward pass's autocast.
        shared = products.mul_(gain).sum(-1).view_as(scale).mul_(scale.square()).div_(-len(gain))
        return scaled.mul_(gain).addcmul_(wide, shared), of_weight, None, None, None


def _forward(module: Any, inputs: torch.Tensor) -> Any:
    return _RMSNorm.apply(inputs, module.weight, *module.fused_rule)


@torch.no_grad()
def _recognise(module: Any) -> tuple[int, float] | None:
    """What the module adds to its weight, and its epsilon; None if it computes anything else.

    It is tried with a weight of our own, so ranks that hold no weights yet reach the same answer.
    """
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or not isinstance(epsilon, float):
        return None
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    weight, *rows = torch.randn(3, *shapes["weight"], generator=torch.Generator().manual_seed(0))
    # The second row is small enough to show where epsilon enters.
    inputs = torch.stack([rows[0] + 1, rows[1] * epsilon**0.5])[None]
    try:
        theirs = torch.func.functional_call(module, {"weight": weight}, inputs)
    except (RuntimeError, ValueError, IndexError):  # It wants another layout, or a GPU.
        return None
    for offset in (0, 1):
        ours = _RMSNorm.apply(inputs, weight, offset, epsilon, torch.float32)
        if ours.shape == theirs.shape and torch.allclose(ours, theirs.float(), rtol=1e-4, atol=1e-5):
            return offset, epsilon
    return None


def fuse(model: torch.nn.Module, dtype: torch.dtype) -> int:
    """Replace the forward pass of each RMSNorm with one that gives `dtype`. Returns how many there were."""
    found: dict[Any, tuple[int, float]] = {
        module: rule for module in model.modules() if (rule := _recognise(module))
    }
    for module, rule in found.items():
        # A method, since torch.compile would compile a partial anew for each layer.
        module.forward, module.fused_rule = types.MethodType(_forward, module), (*rule, dtype)
    return len(found)
