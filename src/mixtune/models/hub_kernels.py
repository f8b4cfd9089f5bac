"""Keep transformers and bitsandbytes from fetching kernels from the hub, which they do by default.

They are remote code. A model that has them also resets its forward passes at each `train()` and `eval()`.
"""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import integrations
from transformers.integrations import hub_kernels

from mixtune.models import wrappers

# A model's config.json may name a kernel for these. None lets transformers choose among its own.
OWN_IMPLEMENTATIONS = {"attn_implementation": None, "experts_implementation": None}
# These formats would need such kernels, so they are dequantised as they are loaded.
WIDENED = ("fp8", "mxfp4")
_NEEDS_TRUST = "needs trust_remote_code"
_fetch = getattr(hub_kernels, "get_kernel_hub", None)


def allow(trusted: bool) -> None:
    """Quantised checkpoints and a few architectures fetch kernels whatever `from_pretrained` is told."""
    hub_kernels.get_kernel_hub = _fetch if trusted else _refuse
    # On a CPU with bf16 instructions, importing bitsandbytes fetches one that mixtune never calls.
    if _fetch and (kernels := sys.modules.get("kernels")):
        vars(kernels)["get_kernel"] = hub_kernels.get_kernel_hub
        logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_is_not_our_refusal)


def keep_soft_cap(model: Any) -> None:
    """transformers 5.17 chooses SDPA for Gemma 2, and then leaves out the cap on its attention scores."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        wrappers.set_attention(model, "eager")


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(f"it would run the kernel {name} from the hub, which {_NEEDS_TRUST}.")


def _is_not_our_refusal(record: logging.LogRecord) -> bool:
    return _NEEDS_TRUST not in record.getMessage()


def _by_device(name: str, *package: Any, **more: Any) -> Callable[[Any], Any]:
    def decorate(reference: Any) -> Any:
        kernel = _with_fallback(name, *package, **more)(reference)
        taken = inspect.signature(reference).parameters

        @functools.wraps(reference)
        def either(*arguments: Any, **options: Any) -> Any:
            if any(torch.is_tensor(arg) and arg.is_cuda for arg in (*arguments, *options.values())):
                return kernel(*arguments, **options)
            return reference(*arguments, **{key: value for key, value in options.items() if key in taken})

        return hub_kernels.use_kernel_forward_from_hub(name)(either)

    return decorate


# Before 5.20, a hybrid calls the GPU kernels of `fla` and `mamba_ssm` wherever they are installed, also on
# the CPU tensors of the start-up trials. Its module is imported after this one.
_with_fallback: Any = getattr(hub_kernels, "use_kernel_func_from_hub_with_fallback", None)
if _with_fallback and not hasattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES"):
    integrations.use_kernel_func_from_hub_with_fallback = _by_device
    hub_kernels.use_kernel_func_from_hub_with_fallback = _by_device
