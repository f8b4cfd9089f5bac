"""Which job of a sweep or a search a config is, so that a rerun finds the job's folder."""

import json
from collections.abc import Collection
from contextlib import suppress

from mixtune.config import chosen
from mixtune.config.keys import Affects
from mixtune.config.migrations import LEFT_OUT_OF_DIGEST
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.runs import text
from mixtune.runs.folder import RunFolder
from mixtune.runs.settings import settings


def identity(config: Config, also: Collection[str] = (), version: int = 2) -> str:
    """A hash of the keys that affect the job's result, and of the speed keys at or under those in `also`.

    Version 1 left out some keys that alter a result, such as `inference.model`."""
    # Defaults are left out, so that a release with a new key still knows the jobs of the one before.
    stated = []
    for key, setting in settings(config).items():
        is_ignored = setting.affects is Affects.SPEED or (version == 1 and LEFT_OUT_OF_DIGEST.fullmatch(key))
        is_swept = any(f"{key}.".startswith(f"{other}.") for other in also)
        if not setting.is_default and (is_swept or not is_ignored):
            stated.append((key, setting.value))
    return text.digest(json.dumps(stated if version == 1 else [version, stated]), 12)


def folder_digest(parent: RunFolder, config: Config, also: Collection[str]) -> str:
    """The hash that ends the job folder's name. A version 1 folder is reused if its config matches."""
    has_fixed_defaults = parent.summary()["format_version"] == 1

    def identify(config: Config, version: int = 2) -> str:
        config = chosen.without_fixed_defaults(config) if has_fixed_defaults else config
        return identity(config, also, version)

    digest, old = identify(config), identify(config, version=1)
    if any(parent.path.glob(f"*-{digest}")) or not (path := next(parent.path.glob(f"*-{old}"), None)):
        return digest
    folder = RunFolder(path)
    # A later task=infer rewrites config.yaml, and never training.json.
    for read in (folder.read_config, folder.training_config):
        with suppress(UserError):
            if (recorded := read()) and identify(recorded, version=1) == old:
                return old if identify(recorded) == digest else digest
    return old
