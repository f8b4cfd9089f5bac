"""Imports that may fail for a reason the user can fix: extras, and their own `_target_` code."""

import functools
import hashlib
import importlib.util
import os
import pickle
import pkgutil
import sys
from pathlib import Path
from typing import Any

from mixtune.errors import UserError

STORED_CODE = ".function1"  # It ends in the format's version.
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
    "tensorboard": ["tensorboard"],
    "text": ["rouge_score", "sacrebleu"],
    "vllm": ["vllm"],
    "wandb": ["wandb"],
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


@functools.cache
def _unpickled(file: str) -> tuple[list[str], Any]:
    content = Path(file).read_bytes()
    # Only the very bytes that the config names are loaded, and only this user's.
    if hashlib.sha256(content).hexdigest() != Path(file).stem or os.stat(file).st_uid != os.getuid():
        raise ValueError("it was changed, or is another user's")
    modules, function = pickle.loads(content)
    return modules, pickle.loads(function)


def stored_code(target: str, key: str) -> tuple[list[str], Any] | None:
    """If `mixtune.run` stored it, as it does a notebook's function: the modules that it uses, and itself."""
    if not (file := target.rpartition(":")[0]).endswith(STORED_CODE):
        return None
    try:
        return _unpickled(file)
    except Exception as error:
        raise UserError(
            f"{key}: cannot load {file} ({error}). Give the function to mixtune.run again."
        ) from None


def load_target(target: str, key: str) -> Any:
    """The callable that the config key `key` names. The current folder is searched last."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if stored := stored_code(target, key):
        return stored[1]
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
