"""Cache keys, and the cache's small JSON files. All of them can be rebuilt."""

import json
from pathlib import Path
from typing import Any

import xxhash

from mixtune import files

# Part of every key and fingerprint. Raise it only when the layout of the cache's files changes.
FORMAT_VERSION = 1


def key_of(*parts: Any) -> str:
    text = json.dumps([FORMAT_VERSION, *parts], sort_keys=True, default=str)
    return xxhash.xxh3_128_hexdigest(text.encode())


def recall(file: Path) -> Any:
    """A JSON file of the cache, or None if it is missing or damaged; it can be made again."""
    try:
        stored = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(stored, dict) or stored.pop("checksum", None) not in (None, key_of(stored)):
        return None
    return stored


def remember(file: Path, **values: Any) -> dict[str, Any]:
    stored = {"format_version": FORMAT_VERSION, **values}
    files.write_json(file, stored | {"checksum": key_of(stored)})
    return stored


def path(cache_dir: str, *about: Any) -> Path:
    """The path of the JSON file that caches a result about `about`."""
    return Path(cache_dir, "notes", key_of(*about) + ".json")
