"""One process on accelerate. DDP and FSDP build on this."""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator

from mixtune.models import lazy, quantize
from mixtune.objectives.micro_batches import MicroBatch
from mixtune.training import optim, shards
from mixtune.training.backends import base


class Single(base.Backend):
    def start(self, optimizer: optim.Recipe) -> dict[str, base.Shapes]:
        self.module = self.wrap()
        objective = self.objective
        self.parameters = base.trainable(objective)
        stands_for = quantize.sizes(objective)
        self.local_parameters = sum(
            shards.local(value).numel() * stands_for.get(value, value.numel()) // max(1, value.numel())
            for value in objective.parameters()
        )
        self.optimizer: Any = optimizer.build(self.parameters, objective.model, objective.compute_dtype)
        optim.allocate_state(self.optimizer)
        self.steps = 0
        self.scales_loss = objective.compute_dtype is torch.float16
        self.loss_scale = base.FIRST_LOSS_SCALE if self.scales_loss else 1.0
        kept: dict[str, base.Shapes] = {}
        for name, parameter in self.parameters.items():
            for part, value in optim.saved_state(self.optimizer, parameter).items():
                kept.setdefault(part, {})[name] = value.shape
        return kept

    def wrap(self) -> Any:
        os.environ.pop("LOCAL_RANK", None)  # With it, accelerate would start a process group.
        return self.accelerator().prepare(lazy.settle(self.objective, self.world.device))

    def accelerator(self, **options: Any) -> Any:
        # Without cpu=True, CPU ranks would each train alone. The objective handles mixed precision,
        # since accelerate silently drops fp16 on a CPU.
        return Accelerator(cpu=not self.world.on_gpu, mixed_precision="no", dynamo_backend="no", **options)

    def syncing(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def norm(self, gradients: list[torch.Tensor]) -> float:
        return torch.nn.utils.get_total_norm(gradients, foreach=True).item()

    def accumulate(self, batch: MicroBatch, weight: float, last: bool) -> torch.Tensor:
        with self.syncing(last):
            # Ranks' gradients are averaged, and we want their sum.
            weight *= self.world.size * self.loss_scale
            loss, losses = self.module(batch.to(self.world.device), weight)
            loss.backward()
        return losses

    def update(self, lr: float) -> float:
        gradients = [shards.local(p.grad) for p in self.parameters.values() if p.grad is not None]
        norm = self.norm(gradients) / self.loss_scale
        if math.isfinite(norm):
            limit = self.train.max_grad_norm
            self._step(gradients, lr, self.loss_scale * (max(1.0, (norm + 1e-6) / limit) if limit else 1.0))
            if self.scales_loss and self.steps % base.LOSS_SCALE_WINDOW == 0:
                self.loss_scale *= 2
        elif self.scales_loss:
            self.loss_scale /= 2
        self.optimizer.zero_grad()
        return norm

    def _step(self, gradients: list[torch.Tensor], lr: float, divisor: float) -> None:
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            # GradScaler's contract with fused optimizers: the kernel divides each gradient as it reads it.
            scale = torch.full([], divisor, device=gradients[0].device)
            self.optimizer.grad_scale = scale if divisor != 1 else None
        elif divisor != 1:
            torch._foreach_div_(gradients, divisor)
        optim.set_lr(self.optimizer, lr)
        self.optimizer.step()
        self.steps += 1
        if len(gradients) < len(self.parameters):  # A checkpoint has one count for all parameters.
            optim.set_step(self.optimizer, self.steps)

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def state(self, key: str) -> torch.Tensor:
        part, _, name = key.partition("/")
        parameter = self.parameters[name]
        return parameter.detach() if part == base.WEIGHT else self.optimizer.state[parameter][part]

    @property
    def state_bytes(self) -> int:
        return sum(self.layout[key].numel() * shard.values.itemsize for key, shard in self.shards().items())

    def shards(self) -> base.Shards:
        return {key: shards.shard_of(self.state(key)) for key in self.layout}

    def load(self, fill: base.Fill, step: int) -> None:
        fill(self.shards())
        self.steps = step
        optim.set_step(self.optimizer, step)

    def full_tensor(self, key: str) -> torch.Tensor:
        tensor = self.state(key)
        return shards.whole(shards.local(tensor), tensor)


create = Single
