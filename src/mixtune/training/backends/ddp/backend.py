"""A whole model on every rank."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate import DistributedDataParallelKwargs

from mixtune.launch.world import check_size
from mixtune.models import lazy
from mixtune.training.backends.base import BackwardProgress
from mixtune.training.backends.single.backend import Single


class DDP(Single):
    def wrap(self) -> Any:
        architecture = self.objective.model.config
        settings = DistributedDataParallelKwargs(
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            # Text may not reach every weight of a multimodal model's decoder.
            find_unused_parameters=architecture.get_text_config() is not architecture,
        )
        accelerator = self.accelerator(kwargs_handlers=[settings])
        check_size(self.world, accelerator.num_processes, "accelerate")
        module = accelerator.prepare(lazy.settle(self.objective, self.world.device))
        check_size(self.world, module.process_group.size() if module is not self.objective else 1, "DDP")
        self.progress = BackwardProgress(self.objective)
        return module

    def syncing(self, last: bool) -> AbstractContextManager[Any]:
        self.progress.done.clear()
        return nullcontext() if last or self.world.size == 1 else self.module.no_sync()

    def catch_up(self, failed: int, count: int, training: bool) -> None:
        # Only the last backward pass communicates, each bucket as soon as it is full.
        if training and failed == count - 1 and self.progress.done:
            self.progress.finish(self.world.device)
        else:
            super().catch_up(count - 1, count, training)

    def zero_grad(self) -> None:
        super().zero_grad()
        if self.module is not self.objective:
            # A backward pass interrupted after its last bucket leaves DDP waiting for its end, and DDP
            # has no public way out. The buckets are then rebuilt, so all ranks must do this.
            self.module.reducer._reset_state()


create = DDP
