"""One process."""

from dataclasses import dataclass

from mixtune.config.ranks import BackendConfig


@dataclass
class SingleConfig(BackendConfig):
    ignores = ("processes",)
    needs_process_group = False

    @property
    def ranks(self) -> int:
        return 1
