"""Compare a fused function with the stock one, in fp32 on the host.

The inputs are random, so ranks that hold no weights yet reach the same answer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mixtune.models.compiler import differ


def random(*shapes: Sequence[int]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator) for shape in shapes]


def agree(fused: Callable[..., Any], stock: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> bool:
    """Whether both give the same tensor for `inputs`, and the same gradients of all of them."""
    results, inputs = [], [tensor.detach().requires_grad_() for tensor in inputs]
    try:
        with torch.enable_grad():
            for function in (stock, fused):
                output = function(*inputs)
                # Reduce to a scalar: given `grad_outputs`, autograd would import sympy to check their shape.
                total = (output * random(output.shape)[0].flip(-1)).sum()
                results.append([output, *torch.autograd.grad(total, inputs)])
    except (RuntimeError, ValueError, IndexError, TypeError, AttributeError):  # It wants other inputs.
        return False
    return not any(differ(ours, theirs, 1e-4) for theirs, ours in zip(*results, strict=True))
