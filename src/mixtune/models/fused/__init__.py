"""Fused forward passes for a model's modules, each installed only where a trial shows the same result.

They replace `forward` on single modules, so parameters, names and other models stay as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mixtune.models.compiler import Compiler
from mixtune.models.fused import lora, mlp, norms, rotary


def apply(
    model: torch.nn.Module,
    dtype: torch.dtype,
    compiler: Compiler | None = None,
    native_norm: bool = False,
    norms_only: bool = False,
) -> tuple[list[str], list[str]]:
    """Fuse what can be fused, with matmuls in `dtype`. Returns what was fused, and notes on what was not."""
    kinds: list[tuple[str, Callable[[Any], bool], Callable[[Any], bool]]] = [
        ("RMSNorm", norms.is_candidate, lambda module: norms.fuse(module, dtype, compiler, native_norm)),
        ("RoPE", rotary.is_candidate, functools.partial(rotary.fuse, compiler=compiler)),
        ("gated MLP", mlp.is_candidate, functools.partial(mlp.fuse, compiler=compiler)),
        ("LoRA", lora.is_candidate, functools.partial(lora.fuse, dtype=dtype)),
    ]
    fused, notes = [], []
    for name, is_candidate, fuse in kinds[:1] if norms_only else kinds:
        outcomes = [(type(module), fuse(module)) for module in model.modules() if is_candidate(module)]
        if any(done for _, done in outcomes):
            fused.append(name)
        if refused := sorted({kind.__name__ for kind, done in outcomes if not done}):
            notes.append(
                f"{name} is not fused in {', '.join(refused)}, which computes it in a way of its own."
            )
    return fused, notes
