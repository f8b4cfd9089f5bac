"""One process on accelerate. DDP and FSDP build on this."""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch.optim.adamw import adamw

from mixtune.config.schema import Config
from mixtune.training import backends
from mixtune.training.micro_batches import MicroBatch
from mixtune.training.objectives.causal import Objective
from mixtune.training.world import World


class Single:
    def __init__(self, objective: Objective, config: Config, world: World) -> None:
        self.config, self.world = config, world
        self.module = self.wrap(objective)
        self.parameters = backends.trainable(objective)
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self.held = sum(self.local(parameter).numel() for parameter in objective.parameters())
        self.moments = {
            part: {name: torch.zeros_like(self.local(value)) for name, value in self.parameters.items()}
            for part in backends.PARTS[1:]
        }
        self.steps = 0
        self.scales_loss = objective.compute_dtype is torch.float16
        self.loss_scale = backends.FIRST_LOSS_SCALE if self.scales_loss else 1.0

    def wrap(self, objective: Objective) -> Any:
        os.environ.pop("LOCAL_RANK", None)  # With it, accelerate would start a process group.
        return self.accelerator().prepare(objective)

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
            loss, losses = self.module(batch, weight * self.world.size * self.loss_scale)
            loss.backward()
        return losses

    def update(self, lr: float) -> float:
        gradients = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                gradients[name], parameter.grad = self.local(parameter.grad), None
        norm = self.norm(list(gradients.values())) / self.loss_scale
        if not math.isfinite(norm):
            self.loss_scale /= 2 if self.scales_loss else 1
            return norm
        limit = self.config.train.max_grad_norm
        self._adamw(gradients, lr, self.loss_scale * (max(1.0, (norm + 1e-6) / limit) if limit else 1.0))
        self.steps += 1
        if self.scales_loss and self.steps % backends.LOSS_SCALE_WINDOW == 0:
            self.loss_scale *= 2
        return norm

    def _adamw(self, gradients: dict[str, torch.Tensor], lr: float, divisor: float) -> None:
        # The functional form works on local shards, and its kernel clips and unscales as it reads.
        shapes = {name: self.shapes[name] for name, gradient in gradients.items() if gradient.numel()}
        for names, decay in backends.decay_groups(shapes, self.config.train.weight_decay):
            device = gradients[names[0]].device
            adamw(
                [self.local(self.parameters[name]) for name in names],
                [gradients[name] for name in names],
                [self.moments["exp_avg"][name] for name in names],
                [self.moments["exp_avg_sq"][name] for name in names],
                [],
                list(torch.full([len(names)], float(self.steps), device=device)),
                fused=True,
                grad_scale=torch.full([], divisor, device=device) if divisor != 1 else None,
                amsgrad=False,
                beta1=backends.BETAS[0],
                beta2=backends.BETAS[1],
                lr=lr,
                weight_decay=decay,
                eps=backends.EPSILON,
                maximize=False,
            )

    def read(self, name: str, part: str) -> torch.Tensor:
        return self.state(name, part)

    def write(self, name: str, part: str, value: torch.Tensor) -> None:
        self.state(name, part).copy_(value)

    def state(self, name: str, part: str) -> torch.Tensor:
        return self.local(self.parameters[name]) if part == "weight" else self.moments[part][name]

    def weights_written(self, step: int) -> None:
        self.steps = step


create = Single
