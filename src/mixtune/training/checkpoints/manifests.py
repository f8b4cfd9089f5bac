"""A checkpoint's manifest.json, and the integrity check that it allows."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xxhash

from mixtune import files
from mixtune.errors import UserError

FORMAT_VERSION = 2
NAME = "manifest.json"
_HASH_KEY = "manifest_xxh3"

Manifest = dict[str, Any]


class Damaged(Exception):
    """The message says how."""


def _manifest_hash(manifest: Manifest) -> str:
    rest = {name: value for name, value in manifest.items() if name != _HASH_KEY}
    return xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True).encode())


def encode(manifest: Manifest) -> bytes:
    return json.dumps(manifest | {_HASH_KEY: _manifest_hash(manifest)}, indent=2).encode() + b"\n"


def is_of_first_release(manifest: Manifest) -> bool:
    return _HASH_KEY not in manifest


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise Damaged(f"{name} is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{name} cannot be read") from None
    except OSError as error:
        # A denied file or a lost connection is no damage, and must not cost a checkpoint.
        if error.errno not in (errno.EBADMSG, errno.EUCLEAN):
            raise
        raise Damaged(f"{name} cannot be read") from None


def read(fs: Any, folder: str, step: int) -> Manifest:
    """The manifest of the checkpoint in `folder`. Raises `Damaged`."""
    with _reading(NAME):
        manifest = json.loads(fs.cat_file(f"{folder}/{NAME}"))
        files.check_version(manifest, FORMAT_VERSION, folder)
        entries = manifest["files"].values()
        is_unsigned = is_of_first_release(manifest) and manifest["format_version"] == 1
        if not (
            (is_unsigned or manifest[_HASH_KEY] == _manifest_hash(manifest))
            and isinstance(manifest["step"], int)
            and manifest["step"] == step
            and isinstance(manifest["eval_loss"], float | None)
            and entries
            and all(entry.keys() >= {"bytes", "xxh3", "tensors"} for entry in entries)
        ):
            raise Damaged(f"{NAME} has changed")
    return manifest


def check_files(fs: Any, folder: str, manifest: Manifest, entries: dict[str, Any]) -> None:
    """Raises `Damaged` unless each file in `entries`, which are from the manifest, is as it was written."""
    for name, entry in entries.items():
        with _reading(name), fs.open(f"{folder}/{name}", "rb") as file:
            if fs.size(f"{folder}/{name}") != entry["bytes"]:
                raise Damaged(f"{name} is cut short or has grown")
            if files.hash_stream(file, xxhash.xxh3_64()).hexdigest() != entry["xxh3"]:
                raise Damaged(f"{name} has changed")
            # A manifest without a hash of its own can be checked only against the files.
            file.seek(0)
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            if header.keys() - {"__metadata__"} != set(entry["tensors"]):
                raise Damaged(f"{NAME} has changed")
    if is_of_first_release(manifest) and len(fs.glob(f"{folder}/tensors-*")) > len(manifest["files"]):
        raise Damaged(f"{NAME} has changed")
