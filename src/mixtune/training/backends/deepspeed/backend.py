"""DeepSpeed ZeRO. It is started directly: through accelerate, CPU ranks would each train alone."""

import logging
import math
import os
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from mixtune.config import keys
from mixtune.config.training import Train
from mixtune.errors import JobFailed, UserError
from mixtune.launch.world import World, check_size
from mixtune.models import lazy, load
from mixtune.objectives.base import Objective
from mixtune.objectives.micro_batches import MicroBatch
from mixtune.training import optim
from mixtune.training.backends import base
from mixtune.training.backends.base import BackwardProgress
from mixtune.training.backends.deepspeed import DeepSpeedConfig
from mixtune.training.shards import Shard


def _config(objective: Objective, train: Train, settings: DeepSpeedConfig, world: World) -> dict[str, Any]:
    layer = max(sum(value.numel() for value in block.parameters()) for block in load.layers(objective.model))
    zero: dict[str, Any] = {
        "stage": settings.stage,
        "overlap_comm": world.on_gpu and settings.stage > 1,
        # DeepSpeed's defaults are gigabytes, whatever the model.
        "reduce_bucket_size": layer,
        "allgather_bucket_size": 4 * layer,
        "stage3_prefetch_bucket_size": layer,
        "stage3_max_live_parameters": 3 * layer,
        "stage3_max_reuse_distance": layer,
        "stage3_param_persistence_threshold": min(10**5, layer // 100),
        "sub_group_size": 4 * layer,
    }
    if settings.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": world.on_gpu}
    ours = {
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,  # `optim/custom.py` has tested it.
        # The loop decides what a step is, and the loss is already normalised over it.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": train.max_grad_norm,
        "bf16": {"enabled": objective.compute_dtype is torch.bfloat16},
        "fp16": {
            "enabled": objective.compute_dtype is torch.float16,
            "initial_scale_power": int(math.log2(base.FIRST_LOSS_SCALE)),
            "loss_scale_window": base.LOSS_SCALE_WINDOW,
            "hysteresis": 1,
        },
    }
    return keys.merge(ours, settings.deepspeed)


def _import(world: World) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    # On CPUs it would spend a minute compiling a helper that only its inference engine calls.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It would spend seconds loading torch's compiler for its Muon optimizer, which is not used.
    deepspeed.runtime.compiler.compile = lambda: lambda function: function
    return deepspeed


class DeepSpeed(base.Backend):
    def start(self, optimizer: optim.Recipe) -> dict[str, base.Shapes]:
        objective, world, stage = self.objective, self.world, self.settings.stage
        deepspeed, dtype = _import(world), objective.compute_dtype
        if dtype is torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("DeepSpeed cannot run train.precision=fp16 on this device. Use bf16 or fp32.")
        self.tools = deepspeed.utils
        self.parameters = base.trainable(objective)
        config = _config(objective, self.train, self.settings, world)
        self.optimizer = optimizer.build(self.parameters, objective.model, dtype)
        deepspeed.init_distributed("nccl" if world.on_gpu else "gloo")
        # DeepSpeed makes its fp32 weights from the rounded ones, so the real ones are put back below.
        exact = {name: value.data for name, value in self.parameters.items() if value.dtype != dtype}
        for value in objective.parameters():
            load.cast(value, dtype, empty_init=not world.is_main)
        try:
            if stage == 3:
                # Shard layer by layer; `initialize` would first move the whole model to the device.
                for part in [*load.layers(objective.model), objective]:
                    deepspeed.zero.Init(module=lazy.settle(part, world.device), config_dict_or_path=config)
                for buffer in objective.buffers():
                    buffer.data = buffer.data.to(world.device)
            else:
                lazy.settle(objective, world.device)
            self.module = deepspeed.initialize(model=objective, optimizer=self.optimizer, config=config)[0]
        except (ValueError, AssertionError) as error:
            if not self.settings.deepspeed:
                raise
            raise UserError(f"backend.deepspeed: DeepSpeed refuses these settings: {error}") from None
        check_size(world, self.module.world_size, "DeepSpeed")
        if self.module.zero_optimization_stage() != stage:
            raise JobFailed(f"DeepSpeed did not start ZeRO stage {stage}.")
        self.progress = BackwardProgress(objective)
        self.has_moments = False
        self.local_parameters = sum(getattr(p, "ds_tensor", p).numel() for p in objective.parameters())
        self._keys = [f"{part}/{name}" for part in optimizer.state for name in self.shapes]
        if exact:
            fill = base.restarting(lambda name, to: to.take(world.broadcast(lazy.read(exact.pop(name)))))
            self.load(fill, 0)
        return dict.fromkeys(optimizer.state, self.shapes)

    def accumulate(self, batch: MicroBatch, weight: float, last: bool) -> torch.Tensor:
        self.progress.done.clear()
        # Ranks' gradients are averaged, and we want their sum.
        weight, scale = weight * self.world.size, float(self.module.optimizer.loss_scale)
        loss, losses = self.module(batch.to(self.world.device), weight, scale)
        self.module.backward(loss)
        return losses

    def update(self, lr: float) -> float:
        optim.set_lr(self.optimizer, lr)
        self.module.step()
        if not self.has_moments and not self.module.optimizer.overflow:
            self.has_moments = True
            # Stages 1 and 2 look up the moments after stepping the first group, and so miss the second's.
            if self.settings.stage < 3:
                self.module.optimizer._relink_hp_params_optimizer_state()
        return math.inf if self.module.optimizer.overflow else float(self.module.get_global_grad_norm())

    def why_no_retry(self, error: torch.OutOfMemoryError) -> str | None:
        if self.settings.stage == 3:
            # Which weights it gathers next follows from a trace and from counters in every module.
            return "ZeRO-3 cannot leave a micro-batch halfway, as backend=fsdp can"
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(name.startswith("deepspeed.runtime.zero.") for name in callers):
            return "DeepSpeed was halfway through reducing gradients"
        return None

    def catch_up(self, failed: int, count: int, training: bool) -> None:
        if training and self.progress.done:
            # Only the engine's `backward` reduces the last bucket, and it takes no list of parameters.
            anchor = torch.zeros((), device=self.world.device, requires_grad=True)
            anchor.register_hook(lambda _: self.progress.finish(self.world.device))
            self.module.backward(anchor.clone())
            failed += 1
        else:
            self.module.optimizer.exit_backward()
        super().catch_up(failed, count, training)

    def zero_grad(self) -> None:
        # DeepSpeed's zero_grad misses the reduced shards. Only a step that has overflowed drops them all.
        zero = self.module.optimizer
        checks, scale = zero.check_grad_overflow, zero.loss_scaler.cur_scale
        zero.check_grad_overflow, zero.has_overflow = True, lambda *_, **__: True
        self.module.step()
        del zero.has_overflow
        zero.check_grad_overflow, zero.loss_scaler.cur_scale = checks, scale

    def full_tensor(self, key: str) -> torch.Tensor:
        part, _, name = key.partition("/")
        if part == base.WEIGHT:
            return self.tools.safe_get_full_fp32_param(self.parameters[name])
        return self.tools.safe_get_full_optimizer_state(self.parameters[name], part)

    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self.settings.stage < 3:
            yield from super().whole_weights()
            return
        from deepspeed.runtime.zero import GatheredParameters

        self.module.empty_partition_cache()  # An evaluation may leave prefetched weights in flight.
        for name, value in self.objective.model.named_parameters():
            with GatheredParameters([value]):
                whole = value.detach().clone()
            yield name, whole

    def shards(self) -> base.Shards:
        return {key: self._shard(key) for key in self.layout}

    def _shard(self, key: str) -> Shard:
        # The public getters may give copies, and the setters fail on what does not divide among the ranks.
        part, _, name = key.partition("/")
        parameter: Any = self.parameters[name]
        state = None if part == base.WEIGHT else part
        if state and not self.has_moments:
            start, weight = self._shard(f"{base.WEIGHT}/{name}")
            return Shard(start, torch.zeros_like(weight))
        if self.settings.stage == 3:
            padded, _ = self.module.optimizer._get_fp32_opt_state_partition(parameter, False, state)
            start = self.world.rank * len(padded)
            return Shard(start, padded.detach()[: max(0, parameter.ds_numel - start)])
        if (mapping := parameter._hp_mapping) is None:
            return Shard(0, torch.empty(0))
        return Shard(mapping.lp_fragment_address.start, mapping.get_hp_fragment(state).detach())

    def load(self, fill: base.Fill, step: int) -> None:
        weights = {key: self._shard(key) for key in (f"{base.WEIGHT}/{name}" for name in self.shapes)}
        fill(weights)
        # A step that changes nothing: only then does the optimizer's state exist, and the working copy of
        # the weights follow the fp32 one.
        self.accumulate(self.objective.idle_batch(), 1.0 / self.module.optimizer.loss_scale, True)
        if not math.isfinite(self.update(0.0)):
            raise JobFailed("DeepSpeed could not take the weights: a step on them overflowed.")
        fill({key: self._shard(key) for key in self._keys})
        optim.set_step(self.optimizer, step)

    def close(self) -> None:
        self.module.destroy()  # DeepSpeed keeps the model in hooks and in tables of its own.


create = DeepSpeed
