"""Rotary position embedding as one operation, whose result is laid out as attention reads it."""

import functools
import inspect
import types
from typing import Any

import torch

from mixtune.models.compiler import Compiler, run
from mixtune.models.fused import trial

Tensor = torch.Tensor

_STOCK = "apply_rotary_pos_emb"


def _rope(states: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor]:
    """`states` is [tokens, heads, 2, half], and the angles are [tokens, 1, 2, half]."""
    signed = sin * torch.arange(-1, 2, 2, device=sin.device)[:, None]
    return (states.flip(2).mul_(signed.flip(2) if backward else signed).addcmul_(states, cos),)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler | None) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.compiler = compiler
        return run(compiler, _rope, states, cos, sin, False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return run(ctx.compiler, _rope, grad, *ctx.saved_tensors, True)[0], None, None, None


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler | None) -> Tensor:
    """`states` is [batch, heads, tokens, dim], and the angles are [batch or 1, tokens, dim]."""
    batch, heads, tokens, dim = states.shape
    if cos.shape[2] < dim:  # Partial rotary: only the start of each head is rotated.
        rotated, rest = states.split([cos.shape[2], dim - cos.shape[2]], -1)
        return torch.cat([_rotate(rotated, cos, sin, compiler), rest], -1)
    rows = states.transpose(1, 2).reshape(-1, heads, 2, dim // 2)
    cos, sin = (x.expand(batch, -1, -1).reshape(-1, 1, 2, dim // 2) for x in (cos, sin))
    return _Rope.apply(rows, cos, sin, compiler).view(batch, tokens, heads, dim).transpose(1, 2)


def _apply(stock: Any, compiler: Compiler | None, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    if len(arguments) == 4 and not options:
        query, key, cos, sin = arguments
        usual = query.ndim == key.ndim == cos.ndim + 1 == 4 and query.shape[2:] == key.shape[2:]
        if usual and not cos.requires_grad and _agrees(stock, whole=cos.shape[2] == query.shape[3]):
            return _rotate(query, cos, sin, compiler), _rotate(key, cos, sin, compiler)
    return stock(*arguments, **options)  # This case was not checked against the stock function.


def _forward_of(module: Any) -> Any:
    return inspect.unwrap(type(module).forward)


def is_candidate(module: Any) -> bool:
    forward = _forward_of(module)
    called = inspect.isfunction(forward) and _STOCK in forward.__code__.co_names
    return called and _STOCK in forward.__globals__


@functools.cache
def _agrees(stock: Any, whole: bool) -> bool:
    """For angles as wide as a `whole` head, or narrower."""
    query, key, cos, sin = trial.random((2, 4, 3, 8), (2, 2, 3, 8), *[(1, 3, 8 if whole else 4)] * 2)
    return trial.agree(
        lambda query, key: torch.cat([_rotate(x, cos, sin, None) for x in (query, key)], 1),
        lambda query, key: torch.cat(stock(query, key, cos, sin), 1),
        [query, key],
    )


def fuse(module: Any, compiler: Compiler | None = None) -> bool:
    """Have a candidate attention layer call the fused function, if that computes the same."""
    forward = _forward_of(module)
    stock = forward.__globals__[_STOCK]
    # Both are tried now, as a forward pass may be on fake tensors or under autocast.
    if not any([_agrees(stock, whole=True), _agrees(stock, whole=False)]):
        return False
    # transformers has no hook for this, and patching its module would change every model in the process. So
    # this layer gets a copy of its own code, in which that one name means ours.
    names = forward.__globals__ | {_STOCK: functools.partial(_apply, stock, compiler)}
    copy = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    module.forward = types.MethodType(copy, module)
    return True
