"""Let one FSDP rank run a step's collectives again, leaving out those that it has already taken part in.

Their order depends only on the number of micro-batches, provided that each step starts after a `reset`
or after a whole step. All uses of FSDP's private names are here.
"""

import functools
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


class Collectives:
    """Counts a step's all-gathers and reduce-scatters, through FSDP's hooks for custom ones."""

    def __init__(self, units: list[FSDPModule], hybrid: bool) -> None:
        self.reached = 0  # How far into the step this rank is,
        self.issued = 0  # and the furthest that it has been.
        self.all_reduced: set[int] = set()  # The units that have been summed over the replicas.
        for index, unit in enumerate(units):
            unit.set_custom_all_gather(_Once(DefaultAllGather(), self))  # type: ignore[arg-type]
            unit.set_custom_reduce_scatter(_Once(DefaultReduceScatter(), self))  # type: ignore[arg-type]
            if hybrid:
                unit.set_all_reduce_hook(functools.partial(self._note_all_reduce, index))

    def _note_all_reduce(self, index: int, _: torch.Tensor) -> None:
        self.all_reduced.add(index)

    def rewind(self) -> None:
        self.reached = 0

    def clear(self) -> None:
        self.reached = self.issued = 0
        self.all_reduced.clear()


class _Once:
    def __init__(self, collective: Any, counts: Collectives) -> None:
        self.collective, self.counts, self.allocate = collective, counts, collective.allocate

    def __call__(self, output_tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        work = None
        if self.counts.reached < self.counts.issued:
            output_tensor.zero_()
        else:
            work = self.collective(output_tensor, *arguments, **options)
            self.counts.issued += 1
        self.counts.reached += 1
        return work


def reset(root: Any, device: torch.device) -> None:
    """Reshard every unit, and forget any forward or backward pass under way. Not a collective."""
    state = root._get_fsdp_state()
    state._lazy_init()
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    # What that method of torch 2.13 does.
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    for unit in state._state_ctx.all_states:
        unit._training_state = TrainingState.IDLE
        if group := unit._fsdp_param_group:
            group._training_state, group._partial_reduce_output = TrainingState.IDLE, None
            group.finalize_backward()
            group.reshard()
    state._comm_ctx.all_gather_state = None
    state._comm_ctx.post_forward_order.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
