"""Atomic file writes, and other small file helpers."""

import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from mixtune.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path; the file or folder made there becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    replaced = scratch.with_suffix(".replaced")
    try:
        yield scratch
        for written in [scratch, *scratch.rglob("*")]:
            sync(written)
        if path.is_dir():
            path.rename(replaced)  # A rename cannot replace a folder that has content.
        scratch.replace(path)
        shutil.rmtree(replaced, ignore_errors=True)
    except OSError as error:
        if error.errno and not error.filename:  # A write to a full disk names no file.
            error.filename = str(path)
        raise
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(folder: Path, name: str | None = None) -> None:
    """Remove what a killed `atomic` left in `folder`, for `name` or any file. No writer may be running."""
    stem = f".{glob.escape(name)}.*" if name else ".*"
    for path in folder.glob(f"{stem}.partial"):
        _remove(path)
    for path in folder.glob(f"{stem}.replaced"):  # It was killed between the two renames, or just after.
        original = path.with_name(path.name[1:].rsplit(".", 2)[0])
        _remove(path) if original.exists() else path.rename(original)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def follow_umask(folder: Path) -> None:
    """Give the files in a new folder the usual permissions. safetensors makes its own private."""
    for path in folder.iterdir():
        if path.is_file():
            path.chmod(folder.stat().st_mode & 0o666)


def hash_stream(file: Any, running: Any = None) -> Any:
    """Feed all of an open file to a running hash, by default a new xxh3_128, and return that hash."""
    return hashlib.file_digest(file, xxhash.xxh3_128 if running is None else lambda: running)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore or remove it.") from None


def check_version(stored: dict[str, Any], supported: int, where: object) -> None:
    """Refuse a format from a later release rather than misread it."""
    if stored["format_version"] > supported:
        raise UserError(
            f"{where} has format version {stored['format_version']}, and this mixtune reads up to "
            f"{supported}. Upgrade mixtune."
        )
