"""Which job of a sweep or a search a config is, so that a rerun finds the job's folder."""

import json
from collections.abc import Collection
from contextlib import suppress

from mixtune.config import chosen
from mixtune.config.keys import Affects
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.runs import text
from mixtune.runs.folder import RunFolder
from mixtune.runs.settings import settings


def identity(config: Config, also: Collection[str] = ()) -> str:
    """A hash of the keys that affect the job's result, and of the speed keys at or under those in `also`."""
    # Defaults are left out, so that a release with a new key still knows the jobs of the one before.
    stated = []
    for key, setting in sorted(settings(config).items()):
        is_swept = any(f"{key}.".startswith(f"{other}.") for other in also)
        if not setting.is_default and (is_swept or setting.affects is not Affects.SPEED):
            stated.append((key, setting.value))
    return text.digest(json.dumps([list(config.mixture.sources), stated]), 12)


def folder_digest(parent: RunFolder, config: Config, also: Collection[str]) -> str:
    """The hash that ends the job folder's name."""
    if parent.summary()["format_version"] > 1:
        return identity(config, also)
    # Version 1 hashed the keys in other ways, so its jobs are found by the configs that they stored.
    digest = identity(chosen.without_fixed_defaults(config), also)
    if any(parent.path.glob(f"*-{digest}")):
        return digest
    for folder in map(RunFolder, sorted(parent.path.glob("*-*/"))):
        # A later task=infer rewrites config.yaml, and never training.json.
        for read in (folder.read_config, folder.training_config):
            with suppress(UserError):
                if (stored := read()) and identity(chosen.without_fixed_defaults(stored), also) == digest:
                    return folder.path.name.rpartition("-")[2]
    return digest
