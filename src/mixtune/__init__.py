"""Fine-tune language models on mixtures of datasets.

The public interface is the `mixtune` command, and `run`, `load` and `mix`. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mixtune.api import load, run
    from mixtune.mixing.stream import mix

__all__ = ["load", "mix", "run"]


def __getattr__(name: str) -> Any:
    # `mix` needs torch, which must stay off the path to `--help`.
    if name not in __all__:
        raise AttributeError(f"module 'mixtune' has no attribute {name!r}")
    return getattr(importlib.import_module("mixtune.mixing.stream" if name == "mix" else "mixtune.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
