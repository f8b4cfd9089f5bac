"""Weights, gradients and optimizer state sharded by FSDP2, through accelerate."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import fsdp2_prepare_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, distribute_tensor

from mixtune.errors import JobFailed, UserError
from mixtune.models import load
from mixtune.training.backends import fsdp_replay
from mixtune.training.backends.single import Single
from mixtune.training.micro_batches import MicroBatch
from mixtune.training.world import check_size

_SHARDS = "dp_shard_cp"  # The name that accelerate looks up in the mesh.
_MARGIN = 0.15  # Of a GPU's memory, for steps that need more than the first.


def spare_memory(device: torch.device) -> float:
    """Bytes beyond the peak so far. A CPU has none to risk, as a process that runs out of it is killed."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    unused = torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
    return free + unused - _MARGIN * total


class FSDP(Single):
    # Whether whole weights, and whole gradients too, stay on each rank from a step's first micro-batch to
    # its last. That is settled after the first step, from the memory that it left.
    keeps_weights = keeps_gradients = settled = False

    def wrap(self) -> Any:
        world, objective = self.world, self.objective
        shards = self.settings.shard_size or world.size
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
            cpu_offload=CPUOffloadPolicy(pin_memory=world.on_gpu) if self.settings.offload else False,
            cpu_ram_efficient_loading=True,
        )
        accelerator = self.accelerator()
        check_size(world, accelerator.num_processes, "accelerate")
        _switch_to_fsdp(accelerator, plugin, mesh)
        _expose_untied_ends(objective)
        # accelerate 1.15 takes all of a state dict for sharded. The ranks already agree on the buffers.
        for each in objective.modules():
            each._non_persistent_buffers_set.update(each._buffers)
        # This is what `prepare` calls, which before accelerate 1.16 wants an optimizer as well.
        module = fsdp2_prepare_model(accelerator, objective)
        if not all(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise JobFailed("accelerate left parameters unsharded, so this would not be FSDP.")
        self.units = [each for each in module.modules() if isinstance(each, FSDPModule)]
        self.collectives = fsdp_replay.Collectives(self.units, hybrid=shards < world.size)
        self.settled = shards == 1
        return module

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        assert isinstance(tensor, DTensor)
        return tensor._local_tensor.detach()  # `to_local` would go through autograd, for every gradient.

    def syncing(self, last: bool) -> AbstractContextManager[Any]:
        for index, unit in enumerate(self.units):
            unit.set_reshard_after_backward(last or not self.keeps_weights, recurse=False)
            unit.set_requires_gradient_sync(last or not self.keeps_gradients, recurse=False)
            # Replicas need to agree only at the end.
            unit.set_requires_all_reduce(last and index not in self.collectives.all_reduced, recurse=False)
        return nullcontext()

    def evaluate(self, batch: MicroBatch, last: bool) -> torch.Tensor:
        losses = super().evaluate(batch, last)
        if last:  # FSDP tidies up only after a backward pass.
            self._reset()
        return losses

    def _reset(self) -> None:
        fsdp_replay.reset(self.module, self.world.device)
        self.collectives.clear()

    def norm(self, gradients: list[torch.Tensor]) -> float:
        squared = torch.nn.utils.get_total_norm(gradients, foreach=True).square().to(self.world.device)
        dist.all_reduce(squared, group=self.shard_group)
        return squared.sqrt().item()

    def update(self, lr: float) -> float:
        self.collectives.clear()
        norm = super().update(lr)
        if not self.settled:
            spare = min(self.world.gather(spare_memory(self.world.device)))
            width = self.objective.compute_dtype.itemsize
            weights = width * sum(value.numel() for value in self.objective.parameters())
            gradients = 4 * sum(shape.numel() for shape in self.shapes.values())
            # FSDP cannot hold back the gradients of a unit that never runs, as a vision tower's layers.
            architecture = self.objective.model.config
            all_run = architecture.get_text_config() is architecture
            self._keep(weights <= spare, all_run and weights + gradients <= spare)
            if self.keeps_weights:
                kept = "weights and gradients" if self.keeps_gradients else "weights"
                self.world.notice(f"there is memory to spare, so FSDP keeps whole {kept} during each step.")
        return norm

    def _keep(self, weights: bool, gradients: bool) -> None:
        self.keeps_weights, self.keeps_gradients, self.settled = weights, gradients, True
        # These two are needed again as soon as the backward pass starts.
        always = (self.module, self.objective.model.get_output_embeddings())
        for unit in self.units:
            unit.set_reshard_after_forward(not weights and unit not in always, recurse=False)

    def save_memory(self) -> bool:
        kept = self.keeps_weights
        self._keep(False, False)
        return kept

    def catch_up(self, failed: int, count: int, training: bool) -> None:
        fsdp_replay.reset(self.module, self.world.device)
        self.collectives.rewind()
        # This also reduces the whole gradients that the broken pass left behind, which a reset keeps.
        for index in range(count):
            idle, last = self.objective.idle_batch(), index == count - 1
            self.accumulate(idle, 0.0, last) if training else self.evaluate(idle, last)

    def zero_grad(self) -> None:
        self._reset()
        super().zero_grad()

    def full_tensor(self, name: str, part: str) -> torch.Tensor:
        like: Any = self.parameters[name]
        shard = self.local(self.state(name, part)).to(self.world.device)  # It may be offloaded.
        return DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).full_tensor()

    def shard_like(self, whole: torch.Tensor, like: Any) -> torch.Tensor:
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()


def _expose_untied_ends(objective: Any) -> None:
    """accelerate makes a unit of each end that it is shown, so the head is reduced beside the backward pass.

    A tied matrix has its gradient only when that pass ends, and stays in the root unit.
    """
    model = objective.model
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    held = Counter(id(value) for _, value in model.named_parameters(remove_duplicate=False))
    if last is not None and all(held[id(value)] == 1 for end in (first, last) for value in end.parameters()):
        objective.get_input_embeddings = model.get_input_embeddings
        objective.get_output_embeddings = model.get_output_embeddings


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
