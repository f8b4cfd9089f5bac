"""`torch.compile` for small functions over rows of tokens, each checked against eager mode at first use.

They are the forward and backward passes of custom autograd functions. So the saved tensors do not depend on
compiling, and activation checkpointing, FSDP and ZeRO-3 are unaffected.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from mixtune import errors

Formula = Callable[..., tuple[Any, ...]]

# Below this, calls cost more than they save, and a kernel would be tuned to a size that is not typical.
_MIN_ROWS = 128
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Compiler:
    """Runs formulas compiled. One that fails or disagrees runs eagerly from then on, after a `notice`."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self.agrees: dict[tuple[Any, ...], bool] = {}  # By formula, and all of its arguments but their rows.

    def run(self, formula: Formula, *arguments: Any) -> tuple[Any, ...]:
        arguments = tuple(arg.detach().contiguous() if torch.is_tensor(arg) else arg for arg in arguments)
        first, key = arguments[0], (formula, *map(_signature, arguments))
        real = type(first) is torch.Tensor and not first.is_meta  # Memory is estimated on fake tensors.
        if len(first) < _MIN_ROWS or not real or self.agrees.get(key) is False:
            return formula(*arguments)
        for arg in arguments:
            if torch.is_tensor(arg) and arg.ndim > 1:
                # `dynamic=True` would leave the widths open too, and kernels could then not vectorise.
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        try:
            with torch.autocast(first.device.type, enabled=False):
                results = _compiled(key)(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each have their own.
            self._refuse(key, first_line(error))
            return formula(*arguments)
        return results if key in self.agrees else self._checked(key, results, formula(*arguments))

    def _checked(
        self, key: tuple[Any, ...], ours: tuple[Any, ...], eager: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        pairs = [(a, b) for a, b in zip(ours, eager, strict=True) if b is not None]
        if not all(b.isfinite().all() for _, b in pairs):  # As when fp16 overflows: the next call decides.
            return eager
        if any(differ(a, b, _TOLERANCE[b.dtype]) for a, b in pairs):
            self._refuse(key, "its result differs")
            return eager
        self.agrees[key] = True
        return ours

    def _refuse(self, key: tuple[Any, ...], reason: str) -> None:
        self.agrees[key] = False
        self._notice(f"the kernel {key[0].__name__.strip('_')} runs uncompiled, and slower: {reason}")


def run(compiler: Compiler | None, formula: Formula, *arguments: Any) -> tuple[Any, ...]:
    """`formula(*arguments)`. Tensors of two or more dimensions have a row per token, as the first must."""
    if torch.compiler.is_compiling():
        # Tracing a whole layer, torch 2.11 gives a zero gradient to an autograd function's result that is
        # also one of its intermediates, as after an in-place operation. Inductor drops the copy again.
        return tuple(None if out is None else out.clone() for out in formula(*arguments))
    return formula(*arguments) if compiler is None else compiler.run(formula, *arguments)


def _signature(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return value.device, value.dtype, value.shape[1:] if value.ndim > 1 else value.shape


@functools.cache
def _compiled(key: tuple[Any, ...]) -> Formula:
    # A code object of its own, since Dynamo compiles any one only eight times.
    formula = types.FunctionType(key[0].__code__.replace(), key[0].__globals__)
    return torch.compile(formula, dynamic=False, fullgraph=True)


def problem(device: torch.device) -> str | None:
    """Why `torch.compile` fails on `device`, as when Triton or a C compiler is missing; else None."""
    try:
        torch.compile(lambda values: values + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:
        return first_line(error)
    return None


def differ(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> bool:
    """Whether the relative error exceeds `tolerance`. NaN differs from everything."""
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    # Subnormal numbers have few digits, and scaled fp16 gradients can be subnormal.
    floor = torch.finfo(theirs.dtype).tiny * torch.finfo(theirs.dtype).eps * theirs.numel() ** 0.5
    return ours.shape != theirs.shape or not norm(ours - theirs) <= tolerance * norm(theirs) + floor


def first_line(error: Exception) -> str:
    return errors.first_line(getattr(error, "inner_exception", error))  # Dynamo wraps the compiler's own.
