"""Compare the estimate with a device's memory, to choose the backend and the size of a micro-batch."""

import math
from dataclasses import dataclass

import torch

from mixtune.config.objective import SamplingConfig
from mixtune.config.ranks import BackendConfig, Gpu
from mixtune.config.training import Train
from mixtune.generation import vllm
from mixtune.models import precision as precisions
from mixtune.models.precision import DTYPES
from mixtune.training.device import total_memory
from mixtune.training.sizing.activations import Blueprint, Conditions, Usage
from mixtune.training.sizing.memory import Layout, Memory
from mixtune.training.sizing.shape import GB

# Larger micro-batches take more memory and run no faster.
_MAX_CPU_TOKENS, _MAX_GPU_TOKENS = 1024, 16384
_CPU_REPLIES = 128  # That the engine samples at once.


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


@dataclass(frozen=True)
class Choice:
    """What a training does about its memory."""

    backend: str
    reason: str  # Why `backend=auto` became that; else empty.
    precision: str
    micro_batch_tokens: int
    memory: Memory
    fits: bool


@dataclass(frozen=True)
class Budget:
    """A training on `processes` devices of one kind. Its backend and precision may still be `auto`."""

    model: Blueprint
    train: Train
    backend: BackendConfig
    processes: int
    device: Device

    def choose(self) -> Choice:
        self.model.check_shared_rows(self.backend.ranks_per_row, self.processes)
        kind, reason = self._kind()
        rows = self._min_rows
        while rows < self._max_rows and self._fits(kind, rows + 1):
            rows += 1
        tokens = (self.train.micro_batch_size or rows) * self.train.seq_len
        return Choice(kind, reason, self.precision, tokens, self._memory(kind, rows), self._fits(kind, rows))

    def has_room_for_state(self) -> bool:
        """A quick test, which needs no trace. What fails it cannot fit."""
        sharded = "fsdp" if self.processes > 1 else "single"
        kind = sharded if self.backend.kind == "auto" else self.backend.kind
        return self.layout(kind).kept() <= self.device.usable

    @property
    def precision(self) -> str:
        return self.device.fastest if self.train.precision == "auto" else self.train.precision

    def layout(self, kind: str) -> Layout:
        backend, width = self.backend.with_changes(kind=kind), DTYPES[self.precision].itemsize
        model = self.model
        kept = (model.moments, model.loading, model.spec.model.quantize)
        return Layout(model.shape, backend, self.processes, width, self.device.is_gpu, *kept)

    def usage(self, kind: str) -> Usage:
        cast = self.backend.options()[kind].is_sharded and self.precision != "fp32"
        # Up to the device's limit whatever the processes, so that trying other numbers needs no new trace.
        rows = min(
            self.train.batch_size * self._replies, max(self._enough_rows, self.train.micro_batch_size or 1)
        )
        on_gpu, checkpointing = self.device.is_gpu, self.train.activation_checkpointing
        flash = self.device.has_bf16 and self.precision != "fp32"  # Both came with Ampere.
        fused = self.train.kernels != "stock"
        conditions = Conditions(
            on_gpu, flash, self.precision, checkpointing, fused, cast, rows, self._stretch
        )
        return self.model.usage(conditions)

    @property
    def _stretch(self) -> int:
        """The tokens of a row that one rank runs."""
        return math.ceil(self.train.seq_len / self.backend.ranks_per_row)

    @property
    def _rows_per_rank(self) -> int:
        return math.ceil(self.train.batch_size * self.backend.ranks_per_row / self.processes) * self._replies

    @property
    def _replies(self) -> int:
        return self.model.spec.objective.replies_per_row

    @property
    def _enough_rows(self) -> int:
        tokens = _MAX_GPU_TOKENS if self.device.is_gpu else _MAX_CPU_TOKENS
        return math.ceil(tokens / self._stretch)

    @property
    def _min_rows(self) -> int:
        return min(self.train.micro_batch_size or 1, self._rows_per_rank)

    @property
    def _max_rows(self) -> int:
        return min(self.train.micro_batch_size or self._enough_rows, self._rows_per_rank)

    def _memory(self, kind: str, rows: int) -> Memory:
        usage = self.usage(kind)
        # Unpacked examples are padded to a common length, so a step's rows may not go into one micro-batch.
        accumulates = rows < self._rows_per_rank or not usage.paths.packed
        layout, objective, beside = self.layout(kind), self.model.spec.objective, self.model.beside
        memory = layout.memory(usage, rows, self._stretch, accumulates, self.train.activation_checkpointing)
        cache = self._cache(layout.width) if objective.reply_tokens else None
        if cache and isinstance(objective, SamplingConfig) and objective.engine == "vllm":
            share = objective.vllm.get("gpu_memory_utilization", vllm.SHARE_IN_TRAINING)
            on_cpu = layout.width * layout.shape.parameters + vllm.CPU_CACHE_BYTES
            own, cache = (
                share * self.device.memory if self.device.is_gpu else on_cpu,
                0,
            )  # It keeps that throughout.
            memory = memory._replace(buffers=memory.buffers + own, total=memory.total + own)
        return layout.with_others(memory, cache, beside)

    def _cache(self, width: int) -> float:
        """The engine's keys, values and logits. On a GPU it takes what is free, and needs one group's."""
        shape, reply, on_gpu = self.model.shape, self.model.spec.objective.reply_tokens, self.device.is_gpu
        prompts = 1 if on_gpu else max(1, min(self._rows_per_rank, _CPU_REPLIES) // self._replies)
        per_token = 2 * shape.layers * shape.key_heads * shape.head_size * (width if on_gpu else 4)
        cache = per_token * prompts * (self.train.seq_len + (self._replies - 1) * reply)
        return (cache if on_gpu else min(cache, 2 * GB)) + 10 * prompts * self._replies * shape.vocabulary

    def _fits(self, kind: str, rows: int) -> bool:
        return self._memory(kind, rows).total <= self.device.usable

    def _kind(self) -> tuple[str, str]:
        if self.backend.kind != "auto":
            return self.backend.kind, ""
        if self.backend.ranks_per_row > 1:
            return "fsdp", "ranks share each row"
        if self.processes == 1:
            return "single", "there is one device"
        needed = self._memory("ddp", self._min_rows).total
        sizes = f"{needed / GB:.1f} GB, and each device has room for {self.device.usable / GB:.1f}"
        if needed <= self.device.usable:
            return "ddp", f"a whole model takes {sizes}"
        return "fsdp", f"a whole model would take {sizes}"
