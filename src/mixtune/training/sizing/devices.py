"""The device that an estimate is for: this machine's, or a GPU that the user names."""

from dataclasses import dataclass

import torch

from mixtune.config.gpus import Gpu
from mixtune.models import precision as precisions
from mixtune.training.device import total_memory
from mixtune.training.sizing.shape import GB


@dataclass(frozen=True)
class Device:
    name: str
    memory: int  # Bytes, for one rank.
    is_gpu: bool
    fastest: str  # The precision that `train.precision=auto` tries first.
    has_bf16: bool  # Of a GPU.

    @staticmethod
    def named(gpu: Gpu) -> "Device":
        fastest = "bf16" if gpu.has_bf16 else "fp16"
        return Device(gpu.name, int(gpu.gigabytes * GB), True, fastest, gpu.has_bf16)

    @staticmethod
    def of(device: torch.device, local_ranks: int) -> "Device":
        is_gpu = device.type == "cuda"
        name = torch.cuda.get_device_name(device) if is_gpu else "cpu"
        fastest = precisions.fastest_first("auto", device)[0]
        return Device(name, total_memory(device, local_ranks), is_gpu, fastest, is_gpu and fastest == "bf16")

    @property
    def usable(self) -> float:
        """The rest is for fragmentation, the estimate's own error and, on a GPU, CUDA and NCCL."""
        return max(0.0, 0.9 * self.memory - GB) if self.is_gpu else 0.85 * self.memory
