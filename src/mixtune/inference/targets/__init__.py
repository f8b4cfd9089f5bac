"""A target is where prompts are answered. It is the module here that `inference.kind` names."""

import importlib
from typing import Protocol, cast

from mixtune.config.inference import Inference
from mixtune.config.training import Model
from mixtune.inference.work import Work


class Target(Protocol):
    def check(self, inference: Inference, model: Model, trains: bool) -> None:
        """Raise a `UserError` for what cannot work. `trains` says that the command will train first."""

    def run(self, work: Work) -> None:
        """Save results for `work.ledger.owed(...)` with `work.ledger.save`. Any other record stays owed."""


def find(kind: str) -> Target:
    return cast(Target, importlib.import_module(f"{__name__}.{kind}"))
