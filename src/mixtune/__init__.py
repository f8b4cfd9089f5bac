"""Fine-tune language models on mixtures of datasets.

The public interface is the `mixtune` command and `mixtune.mix`. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mixtune.mixing.stream import mix

__all__ = ["mix"]


def __getattr__(name: str) -> Any:
    # `mix` needs torch, which must stay off the path to `--help`.
    if name == "mix":
        from mixtune.mixing.stream import mix

        return mix
    raise AttributeError(f"module 'mixtune' has no attribute {name!r}")
