"""Weights, gradients and optimizer state sharded by FSDP2."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import key
from mixtune.config.ranks import SharesRows
from mixtune.errors import UserError
from mixtune.training.backends import offload_key


@dataclass
class FsdpConfig(SharesRows):
    is_sharded = True

    offload: bool = offload_key()
    shard_size: int | None = key(None, "Hybrid sharding: shard within groups of this many ranks.", minimum=1)

    def check(self, where: str) -> None:
        super().check(where)
        if self.processes and self.shard_size and self.processes % self.shard_size:
            raise UserError(f"{where}.shard_size={self.shard_size} does not divide {where}.processes.")

    def memory_savings(self, processes: int) -> dict[str, Any]:
        return {"backend.shard_size": None} if (self.shard_size or processes) < processes else {}

    def offloading(self) -> dict[str, Any]:
        return {} if self.offload else {"backend.offload": True}
