"""Weights, gradients and optimizer state sharded by FSDP2, through accelerate."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, distribute_tensor

from mixtune.errors import JobFailed, UserError
from mixtune.models import load
from mixtune.training.backends.single import Single
from mixtune.training.objectives.causal import Objective
from mixtune.training.world import check_size

_SHARDS = "dp_shard_cp"  # The name that accelerate looks up in the mesh.


class FSDP(Single):
    def wrap(self, objective: Objective) -> Any:
        world, settings = self.world, self.config.backend
        shards = settings.shard_size or world.size
        if world.size % shards:
            raise UserError(f"backend.shard_size={shards} does not divide the {world.size} processes.")
        sizes = {"dp_replicate": world.size // shards} if shards < world.size else {}
        sizes[_SHARDS] = shards
        mesh = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self.shard_group = mesh.get_group(_SHARDS)
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=sorted(
                {type(each).__name__ for each in load.layers(objective.model)}
            ),
            reshard_after_forward=True,
            mixed_precision_policy=MixedPrecisionPolicy(
                objective.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
            cpu_offload=CPUOffloadPolicy(pin_memory=world.on_gpu) if settings.offload else False,
            cpu_ram_efficient_loading=True,
        )
        accelerator = self.accelerator()
        check_size(world, accelerator.num_processes, "accelerate")
        _switch_to_fsdp(accelerator, plugin, mesh)
        module = accelerator.prepare(objective)
        if not all(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise JobFailed("accelerate left parameters unsharded, so this would not be FSDP.")
        return module

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        assert isinstance(tensor, DTensor)
        return tensor._local_tensor.detach()

    def syncing(self, last: bool) -> AbstractContextManager[Any]:
        # Shards are reduced after every pass, to stay shards. Replicas need to agree only at the end.
        self.module.set_requires_all_reduce(last)
        return nullcontext()

    def norm(self, gradients: list[torch.Tensor]) -> float:
        squared = torch.nn.utils.get_total_norm(gradients, foreach=True).square().to(self.world.device)
        dist.all_reduce(squared, group=self.shard_group)
        return squared.sqrt().item()

    def read(self, name: str, part: str) -> torch.Tensor:
        like: Any = self.parameters[name]
        shard = self.state(name, part).to(self.world.device)
        return DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).full_tensor()

    def write(self, name: str, part: str, value: torch.Tensor) -> None:
        like: Any = self.parameters[name]
        shard = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
        self.state(name, part).copy_(shard.to_local())


def _switch_to_fsdp(accelerator: Any, plugin: Any, mesh: Any) -> None:
    """Given `fsdp_plugin`, accelerate runs plain DDP on CPUs. Setting its state works on every device."""
    state = accelerator.state
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = plugin
    state.device_mesh = mesh
    state.parallelism_config = ParallelismConfig(
        dp_replicate_size=mesh.size() // mesh[_SHARDS].size(), dp_shard_size=mesh[_SHARDS].size()
    )


create = FSDP
