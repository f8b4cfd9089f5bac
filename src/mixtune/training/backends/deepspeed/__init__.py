"""DeepSpeed ZeRO."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import key
from mixtune.config.ranks import BackendConfig
from mixtune.errors import UserError
from mixtune.imports import require_extra
from mixtune.training.backends import offload_key

# DeepSpeed settings that would change the mathematics or contradict a key, and the key to use.
_CONFLICTS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    "managed_gradient_accumulation": "train.micro_batch_size",
    "gradient_clipping": "train.max_grad_norm",
    "optimizer": "optimizer.betas, optimizer.eps or optimizer._target_",
    "scheduler": "train.schedule and train.warmup",
    "fp16.enabled": "train.precision",
    "bf16.enabled": "train.precision",
    "bfloat16": "train.precision",
    "torch_autocast": "train.precision",
    "activation_checkpointing": "train.activation_checkpointing",
    "zero_optimization.stage": "backend.stage",
    "zero_optimization.offload_optimizer.device": "backend.offload",
}


@dataclass
class DeepSpeedConfig(BackendConfig):
    is_sharded = True
    takes_quantized = False
    imports_deepspeed = True

    stage: int = key(2, "The ZeRO stage.", choices=(1, 2, 3))
    offload: bool = offload_key()
    deepspeed: dict[str, Any] = key({}, "Further DeepSpeed settings.")

    def check(self, where: str) -> None:
        super().check(where)
        for setting, instead in _CONFLICTS.items():
            value: Any = self.deepspeed
            for name in setting.split("."):
                value = value.get(name) if isinstance(value, dict) else None
            if value is not None:
                raise UserError(f"{where}.deepspeed.{setting} conflicts with mixtune's own. Set {instead}.")

    def check_config(self, config: Any) -> None:
        if config.optimizer.kind != "adamw":
            raise UserError(
                f"optimizer={config.optimizer.kind} needs whole matrices, and DeepSpeed flattens them. Use "
                "backend=fsdp or ddp."
            )
        if config.trains_or_plans and config.model.quantize:
            raise UserError("DeepSpeed cannot hold the weights of model.quantize. Use backend=fsdp or ddp.")

    def check_environment(self) -> None:
        require_extra("deepspeed", "backend=deepspeed")

    @property
    def description(self) -> str:
        return f"deepspeed (ZeRO-{self.stage})"

    @property
    def why_not_packed_hybrids(self) -> str | None:
        if self.stage < 3:
            return None
        return "ZeRO-3 needs all ranks to call its recurrent layers equally often, and backend=fsdp does not"

    def memory_savings(self, processes: int) -> dict[str, Any]:
        return {"backend.stage": 3} if processes > 1 and self.stage < 3 else {}

    def offloading(self) -> dict[str, Any]:
        return {} if self.offload else {"backend.offload": True}
