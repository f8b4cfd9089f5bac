"""Have the fork server import what a job's ranks will need, while the job checks and prepares its data."""

from mixtune.config.ranks import Launcher
from mixtune.config.training import Adapter
from mixtune.launch import local, outside

TRANSFORMERS = f"{__name__}:load_transformers"


def load_transformers() -> None:
    """In the server: what transformers puts off until the first model of any architecture is loaded."""
    # Most of what one architecture imports is shared by all.
    import transformers.models.auto.tokenization_auto
    import transformers.models.llama.modeling_llama
    import transformers.tokenization_python  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")  # It compiles a thousand patterns, for all architectures.


def for_training(launcher: Launcher, adapter: Adapter) -> None:
    if launcher.forks_here and outside.rank() is None:
        # DeepSpeed is left out, as it looks at the GPUs when it is imported.
        modules = ["mixtune.tasks.ranks", "mixtune.training.backends.single.backend", TRANSFORMERS]
        local.preload([*modules, "peft"] if adapter.kind == "lora" else modules)


def for_inference() -> None:
    local.preload(["mixtune.inference.targets.local.target", "mixtune.generation.native.core", TRANSFORMERS])
