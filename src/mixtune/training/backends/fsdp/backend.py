"""Weights, gradients and optimizer state sharded by FSDP2."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from mixtune.errors import UserError
from mixtune.launch.world import TIMEOUT
from mixtune.models import lazy, load, quantize
from mixtune.objectives.micro_batches import MicroBatch
from mixtune.training import shards
from mixtune.training.backends.fsdp import replay
from mixtune.training.backends.single.backend import Single

_MARGIN = 0.15  # Of a GPU's memory, for steps that need more than the first.


def spare_memory(device: torch.device) -> float:
    """Free bytes beyond the peak so far. It is 0 on a CPU, where running out kills the process."""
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
        group = self.settings.shard_size or world.size
        if world.size % group:
            raise UserError(f"backend.shard_size={group} does not divide the {world.size} processes.")
        if torch.__version__ < "2.13" and quantize.sizes(objective):
            raise UserError("model.quantize needs torch 2.13 under FSDP. Upgrade torch, or use backend=ddp.")
        sizes = {"replicas": world.size // group} if group < world.size else {}
        sizes["shards"] = group
        mesh = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        if (sharers := self.settings.context_parallel) > 1:
            # A group of its own, as its exchanges run while FSDP gathers the next layer.
            objective.sharers = dist.new_subgroups(sharers, timeout=TIMEOUT)[0]
        self.shard_group = mesh.get_group("shards")
        # A tensor that is detached keeps its values when its parameter is given others.
        initial = {name: value.detach() for name, value in objective.named_parameters()}
        for value in objective.parameters():
            lazy.assign(value, torch.empty(value.shape, dtype=value.dtype, device="meta"))
        module = self._shard(mesh)
        for name, value in module.named_parameters():
            shards.shard_of(value).take(world.broadcast(lazy.read(initial.pop(name))))
        lazy.forget()
        self.units = [child for child in module.modules() if isinstance(child, FSDPModule)]
        self.collectives = replay.Collectives(self.units, hybrid=group < world.size)
        self.settled = group == 1
        return module

    def _shard(self, mesh: Any) -> Any:
        """Shard the objective, which is on the meta device, and allocate this rank's shards."""
        objective, offload = self.objective, self.settings.offload
        policy = MixedPrecisionPolicy(objective.compute_dtype, torch.float32, cast_forward_inputs=False)
        options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy}
        if offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.world.on_gpu)
        head = objective.model.get_output_embeddings()
        for unit in [*reversed(load.layers(objective.model)), *_untied_ends(objective.model)]:
            fully_shard(unit, reshard_after_forward=unit is not head, **options)
        fully_shard(objective, **options)
        buffers = [(module, dict(module.named_buffers(recurse=False))) for module in objective.modules()]
        objective.to_empty(device="cpu" if offload else self.world.device)
        for holder, named in buffers:
            for name, value in named.items():
                setattr(holder, name, value.to(self.world.device))
        return objective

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
        replay.reset(self.module, self.world.device)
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
            weights = sum(min(width, p.itemsize) * p.numel() for p in self.objective.parameters())
            gradients = 4 * sum(shape.numel() for shape in self.shapes.values())
            self._keep(weights <= spare, weights + gradients <= spare)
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

    def why_no_retry(self, error: torch.OutOfMemoryError) -> str | None:
        return "the ranks that share its row wait for it" if self.objective.sharers else None

    def catch_up(self, failed: int, count: int, training: bool) -> None:
        replay.reset(self.module, self.world.device)
        self.collectives.rewind()
        # This also reduces the whole gradients that the broken pass left behind, which a reset keeps.
        for index in range(count):
            idle, last = self.objective.idle_batch(), index == count - 1
            self.accumulate(idle, 0.0, last) if training else self.evaluate(idle, last)

    def zero_grad(self) -> None:
        self._reset()
        super().zero_grad()


def _untied_ends(model: Any) -> list[torch.nn.Module]:
    """The embedding and the head, as FSDP units, so that reducing the head overlaps the backward pass.

    A tied matrix has its gradient only when that pass ends, and stays in the root unit.
    """
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    held = Counter(id(value) for _, value in model.named_parameters(remove_duplicate=False))
    untied = ends[1] is not None and all(held[id(value)] == 1 for end in ends for value in end.parameters())
    return ends if untied else []


create = FSDP
