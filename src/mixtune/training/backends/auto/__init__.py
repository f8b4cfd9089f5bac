"""Chosen from the devices and the memory estimate, in `sizing/budget.py`."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.ranks import BackendConfig, check_shared_rows, context_parallel_key


@dataclass
class AutoConfig(BackendConfig):
    is_default = True
    needs_process_group = False

    context_parallel: int = context_parallel_key()

    @property
    def ranks_per_row(self) -> int:
        return self.context_parallel

    def check_config(self, config: Any) -> None:
        check_shared_rows(self.context_parallel, config)
