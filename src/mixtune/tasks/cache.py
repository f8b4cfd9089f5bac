"""`task=cache`: show the token cache's size, or clear it."""

from mixtune.config.schema import Config
from mixtune.data.store import usage
from mixtune.runs.folder import RunFolder


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    if config.cache.clear:
        usage.clear(config.cache_dir)
    else:
        usage.show(config.cache_dir)
