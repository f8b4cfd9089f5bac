"""Carry over the cache entries of a release that had other rules for turning records into tokens.

Versions 1 and 2 lost or misread parts of some conversations. Which entries they harmed shows only by
tokenizing again, so that is done, except for large plain text, where checking the first shard is enough."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from mixtune.data import notes
from mixtune.data.store import cache, index, integrity
from mixtune.data.store.rows import RECORD, map_array
from mixtune.data.store.shards import Shard

_LARGE = 2**27  # Bytes.
KEPT = (
    "this run began under an earlier release, and keeps the tokens that it made. That release could lose "
    "reasoning, tool calls and system text; a new run would not."
)


def has_replies(folder: Path) -> bool:
    return not all(block["splittable"].all() for block in index.read_blocks(folder)())


def worth_linking(earlier: Path, stored: dict[str, Any]) -> bool:
    """Only where each record gave one example are the records' numbers known."""
    is_large = sum(stored["sizes"].values()) > _LARGE
    return is_large and stored["records"] == stored["examples"] and not has_replies(earlier)


def link(earlier: Path, stored: dict[str, Any], folder: Path, first: Shard) -> dict[str, Any] | None:
    """Make `folder` share the files of `earlier`, if `first`, made today, is how they start.

    Both stay, since a stopped run or the earlier release may still want the old name."""
    tokens = map_array(earlier / "tokens.bin", stored["dtype"])
    shared = min(len(tokens), len(first.tokens))
    if not shared or not np.array_equal(tokens[:shared], first.tokens[:shared]):
        return None
    folder.mkdir(exist_ok=True)
    try:
        for name in cache.ARRAYS[:-1]:
            os.link(earlier / name, folder / name)
    except OSError:  # Such as a disk without hard links, or the files of an interrupted build.
        return None
    with (folder / "records.bin").open("wb") as file:
        for start in range(0, stored["records"], index.BLOCK):
            np.arange(start, min(start + index.BLOCK, stored["records"]), dtype=RECORD).tofile(file)
    sizes = {name: (folder / name).stat().st_size for name in cache.ARRAYS}
    digests = {
        "digest": integrity.digest_of(folder / name for name in sizes),
        "tokens_digest": integrity.tokens_digest(stored),
    }
    return notes.remember(folder / "source.json", **stored | digests | {"sizes": sizes})
