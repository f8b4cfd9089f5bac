"""One process on accelerate. DDP and FSDP build on this."""

import math
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator

from mixtune.training import backends, optim
from mixtune.training.micro_batches import MicroBatch


class Single(backends.Backend):
    def start(self, optimizer: optim.Optimizer) -> None:
        self.module = self.wrap()
        self.parameters = backends.trainable(self.objective)
        self.local_parameters = sum(self.local(value).numel() for value in self.objective.parameters())
        self.optimizer: Any = optimizer.build(self.parameters.items(), self.train)
        self._allocate_state()
        self.steps = 0
        self.scales_loss = self.objective.compute_dtype is torch.float16
        self.loss_scale = backends.FIRST_LOSS_SCALE if self.scales_loss else 1.0

    def _allocate_state(self) -> None:
        """By a step that changes nothing. A checkpoint can then be loaded, and no update needs new memory."""
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        optim.set_lr(self.optimizer, 0.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        optim.set_step(self.optimizer, 0)

    def wrap(self) -> Any:
        os.environ.pop("LOCAL_RANK", None)  # With it, accelerate would start a process group.
        return self.accelerator().prepare(self.objective)

    def accelerator(self, **options: Any) -> Any:
        # Without cpu=True, CPU ranks would each train alone. Precision is the objective's own business,
        # since accelerate drops fp16 on a CPU without a word.
        return Accelerator(cpu=not self.world.on_gpu, mixed_precision="no", dynamo_backend="no", **options)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """The part of `tensor` that this rank holds."""
        return tensor.detach()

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
        gradients = [self.local(each.grad) for each in self.parameters.values() if each.grad is not None]
        norm = self.norm(gradients) / self.loss_scale
        if math.isfinite(norm):
            limit = self.train.max_grad_norm
            self._step(gradients, lr, self.loss_scale * (max(1.0, (norm + 1e-6) / limit) if limit else 1.0))
            if self.scales_loss and self.steps % backends.LOSS_SCALE_WINDOW == 0:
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

    def state(self, name: str, part: str) -> torch.Tensor:
        parameter = self.parameters[name]
        return parameter.detach() if part == backends.WEIGHT else self.optimizer.state[parameter][part]

    def full_tensor(self, name: str, part: str) -> torch.Tensor:
        return self.state(name, part)

    def shard_like(self, whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """The part of `whole` that this rank would hold, were it laid out as `like`."""
        return whole

    def load_state_dict(self, state: Iterable[tuple[str, torch.Tensor]], step: int) -> None:
        for key, value in state:
            part, _, name = key.partition("/")
            own = self.state(name, part)
            self.local(own).copy_(self.shard_like(value, own))
        self.steps = step
        optim.set_step(self.optimizer, step)


create = Single
