"""Turns token ids into replies.

This folder is copied into SageMaker's container, with the few modules of `models` that it imports. So they
import only each other, torch, transformers and peft, and must run on torch 2.6 and transformers 5.5.
"""

from typing import Any

# `core` is imported late, since a process without torch also needs this package's `prompts`.


def load_model(*arguments: Any, **options: Any) -> Any:
    from mixtune.generation.native import core

    return core.load_model(*arguments, **options)


def create(*arguments: Any) -> Any:
    from mixtune.generation.native import core

    return core.Engine(*arguments)
