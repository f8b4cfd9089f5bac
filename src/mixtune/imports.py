"""Imports that may fail for a reason the user can fix: extras, and their own `_target_` code."""

import importlib.util
import os
import pkgutil
import sys
from typing import Any

from mixtune.errors import UserError

_EXTRAS = {
    "aws": ["boto3", "s3fs"],
    "benchmark": ["lm_eval"],
    "deepspeed": ["deepspeed"],
    "gguf": ["gguf"],
    "joblib": ["hydra_plugins.hydra_joblib_launcher"],
    "json": ["jsonschema", "llguidance"],
    "optuna": ["hydra_plugins.hydra_optuna_sweeper"],
    "quantize": ["bitsandbytes"],
    "ray": ["ray"],
    "standin": ["boto3", "moto", "flask"],
    "text": ["rouge_score", "sacrebleu"],
    "vllm": ["vllm"],
}


def require_extra(extra: str, needed_by: str) -> None:
    """Check, without importing it, that an extra is installed."""
    for module in _EXTRAS[extra]:
        if not all(importlib.util.find_spec(name) for name in (module.partition(".")[0], module)):
            raise UserError(
                f"{needed_by} needs the '{extra}' extra, which is not installed. "
                f"In mixtune's checkout, run: pip install '.[{extra}]'"
            )


def hide_deepspeed() -> None:
    """For a child process that does not use it. Saving a model would import DeepSpeed, for seconds and with
    warnings, just because it is installed."""
    sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]


def load_target(target: str, key: str) -> Any:
    """The callable that the config key `key` names. The current folder is searched last."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        resolved = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{key}: cannot import '{target}' ({error}). Write it as module.function, with the module "
            "installed, on PYTHONPATH or in the current folder."
        ) from None
    if not callable(resolved):
        raise UserError(f"{key}: '{target}' is not a function or a class.")
    return resolved
