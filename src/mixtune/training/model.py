"""Build the model: real weights on rank 0, and only their shapes on the other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from mixtune import console
from mixtune.config.schema import Config
from mixtune.config.training import Adapter, Model
from mixtune.errors import UserError
from mixtune.inference.engine import hub_kernels


@contextmanager
def _loading(model: Model) -> Iterator[dict[str, Any]]:
    hub_kernels.allow(model.trust_remote_code)
    try:
        yield {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        hint = " Set model.trust_remote_code=true if you trust it." * ("trust_remote_code" in str(error))
        raise UserError(f"model.name: cannot load '{model.name}' as a causal LM: {reason}{hint}") from None


def load_architecture(config: Config) -> Any:
    """The model's transformers config."""
    with _loading(config.model) as options:
        architecture = AutoConfig.from_pretrained(config.model.name, **options)
    for name, value in hub_kernels.OWN_IMPLEMENTATIONS.items():
        setattr(architecture, f"_{name}", value)
    limit = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < config.train.seq_len:
        raise UserError(
            f"train.seq_len is {config.train.seq_len}, but {config.model.name} has {limit} positions. "
            f"Set train.seq_len={limit} or less."
        )
    return architecture


def build(config: Config, vocab_size: int, hollow: bool = False) -> Any:
    """The model on the CPU in fp32, without any adapter.

    The weights of a `hollow` model are allocated but never touched, so they take no real memory.
    """
    transformers.logging.disable_progress_bar()
    architecture = load_architecture(config)
    torch.manual_seed(config.seed)
    with _loading(config.model) as options:
        if hollow or config.model.init == "random":
            text = architecture.get_text_config()
            text.vocab_size = max(text.vocab_size, vocab_size)
            with no_init_weights() if hollow else torch.no_grad():
                model = AutoModelForCausalLM.from_config(
                    architecture, dtype=torch.float32, trust_remote_code=config.model.trust_remote_code
                )
            model.tie_weights()
        else:
            options |= {"use_kernels": False, "weights_only": True}
            model = AutoModelForCausalLM.from_pretrained(
                config.model.name, config=architecture, dtype=torch.float32, **options
            )
            if (held := model.get_input_embeddings().weight.shape[0]) < vocab_size:
                console.notice(f"the model's {held} embeddings grow to the tokenizer's {vocab_size} tokens.")
                model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model.requires_grad_(True)


def add_adapter(model: Any, adapter: Adapter, seed: int) -> Any:
    """Add LoRA to `model` in place and freeze the rest. Returns peft's wrapper around it."""
    import peft
    from transformers.pytorch_utils import Conv1D

    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules="all-linear" if adapter.targets == ["all-linear"] else adapter.targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    linear = (torch.nn.Linear, torch.nn.Embedding, Conv1D)
    names = [name for name, module in model.named_modules() if isinstance(module, linear)]
    for target in set(adapter.targets) - {"all-linear"}:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise UserError(f"adapter.targets: the model has no module '{target}'. It has: {known}.")
    torch.manual_seed(seed)
    return peft.get_peft_model(model, settings)


def narrow_frozen(model: Any, dtype: torch.dtype, hollow: bool) -> None:
    """Frozen weights need no fp32 copy."""
    for value in model.parameters():
        if not value.requires_grad:
            narrow(value, dtype, hollow)


def narrow(value: torch.Tensor, dtype: torch.dtype, hollow: bool) -> None:
    # A cast would touch hollow weights, and so take real memory.
    value.data = torch.empty_like(value, dtype=dtype) if hollow else value.data.to(dtype)


def layers(model: Any) -> list[torch.nn.Module]:
    """The repeated blocks, which are what is sharded and compiled."""
    named = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return named or list(max(lists, key=len, default=()))


def compile_layers(model: Any, **options: Any) -> None:
    """Layers are alike, so they share compilations. A whole one would not compile once it is checkpointed."""
    for layer in layers(model):
        for part in layer.children():
            part.compile(dynamic=True, **options)


def enable_activation_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"train.activation_checkpointing: {type(model).__name__} does not support it.")
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
