"""An engine turns token ids into replies, on this machine. It is the module here of its name."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, cast

from mixtune.generation.native.prompts import Prompt, Reply, Settings


class Engine(Protocol):
    def run(self, prompts: Sequence[Prompt], settings: Settings) -> Iterable[Iterable[tuple[Prompt, Reply]]]:
        """Yield the prompts with their replies as they finish, in any order."""


class EngineModule(Protocol):
    def load_model(self, name: str, precision: str, device: str, adapter: str | None, **options: Any) -> Any:
        """`name` is a folder or a hub id. `options` are `revision` and `trust_remote_code`."""

    def create(
        self,
        model: Any,
        decode: Callable[[list[int]], str],
        batch_tokens: int | None,
        notice: Callable[[str], None],
    ) -> Engine:
        """`decode` gives the text in which stop strings are looked for, and `notice` tells the user."""


def find(name: str) -> EngineModule:
    return cast(EngineModule, importlib.import_module(f"{__name__}.{name.replace('native', 'native.core')}"))
