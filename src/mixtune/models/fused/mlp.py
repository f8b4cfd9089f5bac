"""A gated MLP's `activation(gate) * up` (SwiGLU, GeGLU) as one operation, which keeps only its two inputs."""

import copy
import functools
import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F

from mixtune.models.compiler import Compiler, run
from mixtune.models.fused import trial

Tensor = torch.Tensor

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def _activate(gate: Tensor, activation: str) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


def _glu(gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor]:
    return (_activate(gate, activation).mul_(up),)


def _glu_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")
    return grad_gate.mul_(up), _activate(gate, activation).mul_(grad)


class _GLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str, compiler: Compiler | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation, ctx.compiler = activation, compiler
        return run(compiler, _glu, gate, up, activation)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *run(ctx.compiler, _glu_backward, grad, *ctx.saved_tensors, ctx.activation), None, None


def _forward(module: Any, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    gated = _GLU.apply(module.gate_proj(rows), module.up_proj(rows), *module.fused_rule)
    return module.down_proj(gated).unflatten(0, inputs.shape[:-1])


def is_candidate(module: Any) -> bool:
    children = {name for name, _ in module.named_children()} - {"act_fn"}
    return children == set(_PROJECTIONS) and not list(module.parameters(recurse=False))


def _with_weights(forward: Any, module: Any, inputs: Tensor, *weights: Tensor) -> Tensor:
    """`forward` on a copy of `module` whose projections are these small matrices."""
    stand_in = copy.copy(module)
    stand_in.training = True  # So that any dropout shows.
    projections = [functools.partial(F.linear, weight=weight) for weight in weights]
    vars(stand_in).update(zip(_PROJECTIONS, projections, strict=True))
    return forward(stand_in, inputs)


def fuse(module: Any, compiler: Compiler | None = None) -> bool:
    """Give a candidate the fused forward pass, if that computes the same."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    inputs, *weights = trial.random((1, 3, 8), (16, 8), (16, 8), (8, 16))
    stock = functools.partial(_with_weights, type(module).forward, module)
    fused = functools.partial(_with_weights, _forward, module)
    for activation in ("silu", "gelu_tanh"):
        module.fused_rule = (activation, None)
        # Large inputs reveal a clamp, and small ones the activation's shape.
        if all(trial.agree(fused, stock, [size * inputs, *weights]) for size in (0.5, 100)):
            module.forward, module.fused_rule = types.MethodType(_forward, module), (activation, compiler)
            return True
    del module.fused_rule
    return False
