"""Datasets on the Hugging Face hub, or in its local cache when the hub cannot be reached."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from mixtune import console
from mixtune.config.sources import Records, Source
from mixtune.data import notes
from mixtune.errors import UserError

# The cache of `datasets` does not notice that a local folder's files have changed.
_NO_CACHE = {"download_mode": "force_redownload", "verification_mode": "no_checks"}
_COMMIT = re.compile(r"[0-9a-f]{40}")


def pin_revision(source: Source, where: str, cache_dir: str) -> Source:
    """`source` with a hub set's branch or tag replaced by its commit."""
    if not source.hub or os.path.isdir(source.hub):
        return source
    from huggingface_hub import HfApi, errors

    note = notes.path(cache_dir, "hub", source.hub, source.revision)
    try:
        commit = HfApi().dataset_info(source.hub, revision=source.revision, timeout=20).sha
    except Exception as error:
        commit = None
        if not isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            commit = (notes.recall(note) or {}).get("commit") or _cached_commit(source)
        if not commit:
            raise UserError(
                f"{where}.hub: cannot find '{source.hub}' on the hub: {error}\nCheck the name, "
                f"{where}.revision and the network. For a private set, set HF_TOKEN.{_advice(source, where)}"
            ) from None
        _announce(source, commit)
    else:
        notes.remember(note, commit=commit)
    return dataclasses.replace(source, revision=commit)


def _announce(records: Records, commit: str) -> None:
    console.notice(f"the hub cannot be reached, so '{records.hub}' is taken at commit {commit}.")


def _repository(records: Records) -> Path:
    """Where `huggingface_hub` keeps the set's files, and the commits that its branches and tags had."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["datasets", *str(records.hub).split("/")]))


def _cached_copies(records: Records) -> list[Path]:
    """What `datasets` has prepared of the set, the oldest first. Each is CONFIG/VERSION/COMMIT."""
    from datasets import config, naming

    *owner, name = str(records.hub).split("/")
    root = Path(config.HF_DATASETS_CACHE, "___".join([*owner, naming.camelcase_to_snakecase(name)]))
    copies = [info.parent for info in root.glob("*/*/*/dataset_info.json")]
    copies = [copy for copy in copies if _COMMIT.fullmatch(copy.name)]
    return sorted((copy for copy in copies if records.config in (None, copy.parts[-3])), key=os.path.getmtime)


def _cached_commit(records: Records) -> str | None:
    """The commit that `revision` last stood for on this machine; if it is unset, else the only one here."""
    if _COMMIT.fullmatch(records.revision or ""):
        return records.revision
    reference = _repository(records) / "refs" / (records.revision or "main")
    if reference.is_file():
        return reference.read_text().strip()
    commits = set() if records.revision else {copy.name for copy in _cached_copies(records)}
    return commits.pop() if len(commits) == 1 else None


def _advice(records: Records, where: str) -> str:
    if commits := dict.fromkeys(copy.name for copy in reversed(_cached_copies(records))):
        return f"\nTo use a copy in the Hugging Face cache, set {where}.revision to: {' or '.join(commits)}."
    # Only the user knows whether these are all of the set's files.
    snapshots = (_repository(records) / "snapshots").glob("*")
    if folder := next((path for path in snapshots if set(os.listdir(path)) - {"README.md"}), None):
        return f"\nIf the whole set was downloaded to {folder}, set {where}.hub to that folder."
    return ""


def _default_config(records: Records, commit: str) -> str | None:
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    card = _repository(records) / "snapshots" / commit / "README.md"
    configs = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data) if card.is_file() else None
    return configs.get_default_config_name() if configs else "default"


def _load_cached(records: Records, where: str) -> Any:
    from datasets.packaged_modules.cache.cache import Cache

    commit = _cached_commit(records)
    config = records.config or (commit and _default_config(records, commit))
    copies = [copy for copy in _cached_copies(records) if (copy.name, copy.parts[-3]) == (commit, config)]
    if not (commit and copies):
        others = sorted({copy.parts[-3] for copy in _cached_copies(records) if copy.name == commit})
        hint = f" Set {where}.config to one that is: {', '.join(others)}."
        hint = hint if others else _advice(records, where)
        with_config = f" with the config {config}" if config else ""
        raise UserError(
            f"{where}.hub: the hub cannot be reached, and '{records.hub}' is not in the Hugging Face cache "
            f"at revision {records.revision or 'main'}{with_config}.{hint}"
        )
    if commit != records.revision:
        _announce(records, commit)
    name, version = str(records.hub).split("/")[-1], copies[-1].parts[-2]
    builder = Cache(repo_id=records.hub, dataset_name=name, config_name=config, version=version, hash=commit)
    return builder.as_dataset(records.split or "train")


def load(records: Records, where: str) -> Any:
    """The Dataset or IterableDataset that `records.hub` names."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    split = records.split or "train"
    if os.path.isdir(str(records.hub)):
        return datasets.load_dataset(
            records.hub, records.config, split=split, streaming=records.streaming, **_NO_CACHE
        )
    try:
        builder = datasets.load_dataset_builder(records.hub, records.config, revision=records.revision)
    except ValueError as error:
        if "cache" not in str(error):  # It turned to the cache, and could not choose a config there.
            raise
        builder = None
    # Without the hub, `datasets` gives whichever revision and config it prepared last.
    if builder is None or isinstance(builder, Cache):
        return _load_cached(records, where)
    if records.streaming:
        return builder.as_streaming_dataset(split)
    builder.download_and_prepare()
    return builder.as_dataset(split)
