"""A whole model on every rank."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate import DistributedDataParallelKwargs

from mixtune.training.backends.single import Single
from mixtune.training.objectives.causal import Objective
from mixtune.training.world import check_size


class DDP(Single):
    def wrap(self, objective: Objective) -> Any:
        architecture = objective.model.config
        settings = DistributedDataParallelKwargs(
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            # Text never reaches the vision tower of a multimodal model.
            find_unused_parameters=architecture.get_text_config() is not architecture,
        )
        accelerator = self.accelerator(kwargs_handlers=[settings])
        check_size(self.world, accelerator.num_processes, "accelerate")
        module = accelerator.prepare(objective)
        check_size(self.world, module.process_group.size() if module is not objective else 1, "DDP")
        return module

    def syncing(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last or self.world.size == 1 else self.module.no_sync()


create = DDP
