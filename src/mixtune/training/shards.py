"""Convert between a full tensor and this rank's FSDP shard of it. A plain tensor is its own shard."""

from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

Tensor = torch.Tensor


class Shard(NamedTuple):
    """A rank's part of a tensor. On every backend it is one contiguous slice of the flattened tensor."""

    start: int
    values: Tensor  # A view, not a copy.

    def take(self, whole: Tensor) -> None:
        self.values.copy_(whole.flatten()[self.start :][: self.values.numel()].view(self.values.shape))


def shard_of(tensor: Tensor) -> Shard:
    if not isinstance(tensor, DTensor):
        return Shard(0, tensor.detach())
    shards = tensor.device_mesh.size(-1)
    first_row = -(-len(tensor) // shards) * tensor.device_mesh.get_coordinate()[-1]  # type: ignore[index]
    return Shard(first_row * tensor.shape[1:].numel(), local(tensor))


def zeros(like: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """With the rows of `like`, sharded as they are."""
    shard = local(like).new_zeros(*local(like).shape[:-1], columns, dtype=dtype)
    if not isinstance(like, DTensor):
        return shard
    meta = torch.empty(*like.shape[:-1], columns, device="meta")
    mesh, placements = like.device_mesh, like.placements
    dtensor = DTensor.from_local(shard, mesh, placements, shape=meta.shape, stride=meta.stride())
    return dtensor.to(shard.device)  # It may be offloaded.


def local(tensor: Tensor) -> Tensor:
    # `to_local` would go through autograd, for every gradient.
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def part_of(tensor: Tensor, like: Tensor) -> Tensor:
    """What this rank would hold of the whole `tensor`, were it laid out as `like`."""
    if not isinstance(like, DTensor):
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).to_local()


def whole(part: Tensor, like: Tensor) -> Tensor:
    """A collective: the reverse of `part_of`."""
    if not isinstance(like, DTensor):
        return part
    part = part.to(like.device_mesh.device_type)  # It may be offloaded.
    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(part, mesh, placements, shape=like.shape, stride=like.stride()).full_tensor()
