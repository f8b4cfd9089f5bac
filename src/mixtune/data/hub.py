"""Datasets on the Hugging Face hub."""

import dataclasses
import os
from pathlib import Path

from mixtune import console
from mixtune.config.sources import Source
from mixtune.data import cache
from mixtune.errors import UserError


def pin_revision(source: Source, where: str, cache_dir: str) -> Source:
    """`source` with a hub set's branch or tag replaced by its commit."""
    if not source.hub or os.path.isdir(source.hub):
        return source
    from huggingface_hub import HfApi, errors

    note = Path(cache_dir, "notes", cache.key_of("hub", source.hub, source.revision) + ".json")
    try:
        commit = HfApi().dataset_info(source.hub, revision=source.revision, timeout=20).sha
    except Exception as error:
        refused = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if refused or not (known := cache.recall(note)):
            raise UserError(
                f"{where}.hub: cannot find '{source.hub}' on the hub: {error}\nCheck the name, "
                f"{where}.revision and the network. For a private set, set HF_TOKEN."
            ) from None
        console.notice(f"the hub cannot be reached, so '{source.hub}' is taken at commit {known['commit']}.")
        commit = known["commit"]
    else:
        cache.remember(note, commit=commit)
    return dataclasses.replace(source, revision=commit)
