"""Settings and measurements of the device that a rank trains on."""

import os
import resource
import sys
import time
from pathlib import Path

import psutil
import torch

from mixtune.models.precision import DTYPES, is_emulated


def allow_for_varying_shapes(seq_len: int) -> None:
    """Tune the allocator and kernel caches for varying shapes. Call it before the first tensor operation."""
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # Else it fragments.
    # A CPU's bf16 products get a kernel per shape, and the 1,024 that are kept by default pin over 1 GB.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(max(128, seq_len // 16)))


def tune(device: torch.device) -> None:
    if device.type == "cuda":
        # transformers 5.17 gets RoPE's angles from a product, in which TF32 rounds positions past 2,048.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.enable_cudnn_sdp(False)  # For the reason in `attention.without_cudnn`.


def total_memory(device: torch.device, local_ranks: int) -> int:
    """Bytes that one rank may use."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        total = min(total, int(limit.read_text()))
    return total // local_ranks


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # ru_maxrss would start from the parent's peak.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matmul_rate(device: torch.device, precision: str) -> float:
    """FLOP/s of a large matmul, which is the denominator of `mfu`."""
    size = 8192 if device.type == "cuda" else 128 if is_emulated(device, precision) else 1024
    matrix = torch.rand(size, size, device=device, dtype=DTYPES[precision])
    seconds: list[float] = []
    # The best of many, as a busy moment would make every later step look efficient.
    while len(seconds) < 3 or (sum(seconds) < 0.08 and len(seconds) < 50):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
