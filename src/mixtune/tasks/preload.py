"""Have the fork server import what a job's ranks will need, while the job checks and prepares its data."""

from mixtune.config.training import Adapter, Launcher
from mixtune.launch import local, outside

_MODELS = ["transformers.models.auto.tokenization_auto", "transformers.modeling_layers"]


def for_training(launcher: Launcher, adapter: Adapter) -> None:
    if launcher.kind == "local" and outside.rank() is None:
        # DeepSpeed is left out, as it looks at the GPUs when it is imported.
        modules = ["mixtune.training.rank", "mixtune.training.backends.single", *_MODELS]
        local.preload(modules + ["peft"] * (adapter.kind == "lora"))


def for_inference() -> None:
    local.preload(["mixtune.inference.local", "mixtune.inference.engine.core", *_MODELS])
