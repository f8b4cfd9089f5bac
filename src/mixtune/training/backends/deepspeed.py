"""DeepSpeed ZeRO. It is started directly: through accelerate, CPU ranks would each train alone."""

import logging
import math
import os
import warnings
from typing import Any

import torch

from mixtune.config import keys
from mixtune.config.schema import Config
from mixtune.errors import JobFailed, UserError
from mixtune.models import load
from mixtune.training import backends, micro_batches
from mixtune.training.micro_batches import MicroBatch
from mixtune.training.objectives.causal import Objective
from mixtune.training.world import World, check_size


def _settings(objective: Objective, config: Config, world: World) -> dict[str, Any]:
    layer = max(sum(value.numel() for value in each.parameters()) for each in load.layers(objective.model))
    zero: dict[str, Any] = {
        "stage": config.backend.stage,
        "overlap_comm": world.on_gpu and config.backend.stage > 1,
        # DeepSpeed's defaults are gigabytes, whatever the model.
        "reduce_bucket_size": layer,
        "allgather_bucket_size": 4 * layer,
        "stage3_prefetch_bucket_size": layer,
        "stage3_max_live_parameters": 3 * layer,
        "stage3_max_reuse_distance": layer,
        "stage3_param_persistence_threshold": min(10**5, layer // 100),
        "sub_group_size": 4 * layer,
    }
    if config.backend.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": world.on_gpu}
    ours = {
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        # The loop decides what a step is, and the loss is already normalised over it.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.train.max_grad_norm,
        "bf16": {"enabled": objective.compute_dtype is torch.bfloat16},
        "fp16": {
            "enabled": objective.compute_dtype is torch.float16,
            "initial_scale_power": int(math.log2(backends.FIRST_LOSS_SCALE)),
            "loss_scale_window": backends.LOSS_SCALE_WINDOW,
            "hysteresis": 1,
        },
    }
    return keys.merge(ours, config.backend.deepspeed)


class DeepSpeed:
    def __init__(self, objective: Objective, config: Config, world: World) -> None:
        os.environ.setdefault("DS_ACCELERATOR", world.device.type)
        import deepspeed

        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
        # On CPUs it would spend a minute compiling a helper that only its inference engine calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # It would spend seconds loading torch's compiler for its Muon optimizer, which is not used.
        deepspeed.runtime.compiler.compile = lambda: lambda function: function
        if objective.compute_dtype is torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("DeepSpeed cannot run train.precision=fp16 on this device. Use bf16 or fp32.")
        self.world, self.tools = world, deepspeed.utils
        self.parameters = backends.trainable(objective)
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        settings = _settings(objective, config, world)
        groups = [
            {"params": [self.parameters[name] for name in names], "weight_decay": decay}
            for names, decay in backends.decay_groups(self.shapes, config.train.weight_decay)
        ]
        self.adamw = torch.optim.AdamW(groups, betas=backends.BETAS, eps=backends.EPSILON, fused=True)
        deepspeed.init_distributed("nccl" if world.on_gpu else "gloo")
        dtype = objective.compute_dtype
        # DeepSpeed makes its fp32 weights from the rounded ones, so the real ones are put back below.
        exact = {name: value.data for name, value in self.parameters.items() if value.dtype != dtype}
        for value in objective.parameters():
            load.cast(value, dtype, empty_init=not world.is_main)
        try:
            if config.backend.stage == 3:
                # Shard tensor by tensor; `initialize` would first move the whole model to the device.
                deepspeed.zero.Init(module=objective, config_dict_or_path=settings)
                for buffer in objective.buffers():
                    buffer.data = buffer.data.to(world.device)
            self.module: Any = deepspeed.initialize(model=objective, optimizer=self.adamw, config=settings)[0]
        except (ValueError, AssertionError) as error:
            if not config.backend.deepspeed:
                raise
            raise UserError(f"backend.deepspeed: DeepSpeed refuses these settings: {error}") from None
        check_size(world, self.module.world_size, "DeepSpeed")
        if self.module.zero_optimization_stage() != config.backend.stage:
            raise JobFailed(f"DeepSpeed did not start ZeRO stage {config.backend.stage}.")
        self.linked = config.backend.stage == 3
        self.held = sum(getattr(value, "ds_tensor", value).numel() for value in objective.parameters())
        if exact:
            for name in list(exact):
                self.write(name, "weight", world.broadcast(exact.pop(name)))
            self.weights_written(0)

    def accumulate(self, batch: MicroBatch, weight: float, last: bool) -> torch.Tensor:
        # Ranks' gradients are averaged, and we want their sum.
        loss, losses = self.module(batch, weight * self.world.size, float(self.module.optimizer.loss_scale))
        self.module.backward(loss)
        return losses

    def update(self, lr: float) -> float:
        for group in self.adamw.param_groups:
            group["lr"] = lr
        self.module.step()
        if not self.linked and not self.module.optimizer.overflow:
            # Stages 1 and 2 look up the moments after stepping the first group, and so miss the second's.
            self.module.optimizer._relink_hp_params_optimizer_state()
            self.linked = True
        return math.inf if self.module.optimizer.overflow else float(self.module.get_global_grad_norm())

    def read(self, name: str, part: str) -> torch.Tensor:
        if part == "weight":
            return self.tools.safe_get_full_fp32_param(self.parameters[name])
        return self.tools.safe_get_full_optimizer_state(self.parameters[name], part)

    def write(self, name: str, part: str, value: torch.Tensor) -> None:
        parameter, tools = self.parameters[name], self.tools
        set_weight, set_moment = tools.safe_set_full_fp32_param, tools.safe_set_full_optimizer_state
        if self.module.zero_optimization_stage() == 3:
            # The setters for whole tensors fail on one that does not divide evenly among the ranks.
            set_weight, set_moment = tools.safe_set_local_fp32_param, tools.safe_set_local_optimizer_state
            padded = torch.nn.functional.pad(value.flatten(), (0, -value.numel() % self.world.size))
            value = padded.view(self.world.size, -1)[self.world.rank]
        if part == "weight":
            set_weight(parameter, value)
        else:
            set_moment(parameter, value, part)

    def weights_written(self, step: int) -> None:
        # A step that changes nothing: only then do the moments exist, and the working copy of the
        # weights follow the fp32 one.
        self.accumulate(
            micro_batches.idle().to(self.world.device), 1.0 / self.module.optimizer.loss_scale, True
        )
        if not math.isfinite(self.update(0.0)):
            raise JobFailed("DeepSpeed could not take the weights: a step on them overflowed.")
        for state in self.adamw.state.values():
            state["step"].fill_(step)


create = DeepSpeed
