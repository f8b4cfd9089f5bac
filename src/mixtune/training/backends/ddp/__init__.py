"""A whole model on every rank."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.ranks import BackendConfig


@dataclass
class DdpConfig(BackendConfig):
    def memory_savings(self, processes: int) -> dict[str, Any]:
        return {"backend": "fsdp"} if processes > 1 else {}
