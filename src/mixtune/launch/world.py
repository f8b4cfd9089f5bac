"""This rank's place among the others, and the few collectives that training needs."""

import gc
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mixtune import console
from mixtune.errors import JobFailed, UserError
from mixtune.launch import local, outside

T = TypeVar("T")
TIMEOUT = timedelta(seconds=local.COLLECTIVE_SECONDS)


class AllRanksFailed(JobFailed):
    """Every rank raises this at the same point, so they can still wait for each other."""


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    owns_group: bool = False  # Under Ray the process group is Ray's.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def in_groups(self, size: int) -> "World":
        """Each `size` neighbours as one rank. It serves to deal out rows, and not for collectives."""
        return World(self.rank // size, self.size // size, self.device)

    def notice(self, text: str) -> None:
        if self.is_main:
            console.notice(text)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_main(self, value: T) -> T:
        return self.gather(value)[0]

    def side_group(self) -> Any:
        """A collective: a group in which another thread of each rank can talk. None for one rank."""
        return dist.new_group(backend="gloo", timeout=TIMEOUT) if self.size > 1 else None

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's `tensor`, on this rank's device."""
        tensor = tensor.to(self.device).contiguous()
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor


def join(needs_group: bool) -> World:
    """Join the other ranks, whichever launcher started them."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # Slurm may show each task only its own GPU.
        index = int(os.environ["LOCAL_RANK"]) if torch.cuda.device_count() > 1 else 0
        if index >= torch.cuda.device_count():
            raise UserError(f"this node runs more ranks than its {torch.cuda.device_count()} GPUs.")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(index)  # accelerate and DeepSpeed take it for the device.
    owns_group = (needs_group or size > 1) and not dist.is_initialized()
    if owns_group:
        file = os.environ.get(local.RENDEZVOUS)
        store = dist.FileStore(file, size) if file else dist.PrefixStore("group", outside.store())
        store.set_timeout(TIMEOUT)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    return World(rank, size, device, owns_group)


def leave(world: World) -> None:
    """Give the device's memory back. Under torchrun and Slurm, rank 0 lives on while inference uses it."""
    if world.owns_group and outside.rank() is not None:
        dist.destroy_process_group()  # NCCL's buffers are not in torch's cache.
    gc.collect()
    if world.on_gpu:
        torch.cuda.empty_cache()


def check_size(world: World, seen: int, by: str) -> None:
    """Some set-ups silently run each rank on its own, so check the library's own world size."""
    if seen != world.size:
        raise JobFailed(f"{by} sees {seen} rank(s), but {world.size} were started.")
