"""Products of 16-bit matrices that come out in fp32, without an fp32 copy of either.

This file is shipped to SageMaker, so it must run on torch 2.6.
"""

import functools

import torch


@functools.cache
def has_wide_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `bmm` and `addmm` take `out_dtype=torch.float32` here. Only recent GPUs and versions do."""
    if device.type != "cuda" or dtype is torch.float32:
        return False
    ones, total = torch.ones(8, 8, device=device, dtype=dtype), torch.ones(8, 8, device=device)
    try:
        torch.addmm(total, ones, ones, out_dtype=torch.float32, out=total)
        total += torch.bmm(ones[None], ones[None], out_dtype=torch.float32)[0]
    except (RuntimeError, TypeError):
        return False
    return bool((total == 17).all())
