"""The token cache: one folder per source, to which shards are appended in order.

sources/<key>/tokens.bin, ignored.bin, examples.bin   the shards, one after another
              records.bin                             each example's record, counted from 0 in its source
              details.jsonl                           of a source of prompts, each one's messages and fields
              source.json                             written last; until then a journal is kept
              index/<key>/{train,holdout}/            rows, for one length and holdout
notes/<key>.json                                      what saves loading or reading something again
references/<key>/<key>.json                           a model's log-probabilities, for losses on preferences
teachers/<key>/<key>/                                 a teacher's distributions
leases/<id>.json                                      the entries that a running job uses
"""

import errno
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from mixtune import console
from mixtune.data.notes import key_of, recall, remember
from mixtune.errors import UserError

# Raise it with any change to the tokens that a record gives. See `upgrade` for older entries.
TOKENS_VERSION = 3
ARRAYS = ("tokens.bin", "ignored.bin", "examples.bin", "records.bin")
_KEY = re.compile(r"[0-9a-f]{32}(\.json)?")


@contextmanager
def writable(cache_dir: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(
                f"cache_dir: {cache_dir} is out of space. Free some (see task=cache) or choose another "
                "cache_dir. Finished shards are kept."
            ) from None
        path = str(error.filename or "")
        if path and (path.startswith(cache_dir) or cache_dir.startswith(path)):
            raise UserError(f"cache_dir: cannot use {error.filename}: {error.strerror}.") from None
        raise


def _lock(folder: Path) -> filelock.BaseFileLock:
    # Beside the folder and never removed, so that everybody always locks the same file.
    return filelock.FileLock(folder.with_suffix(".lock"), thread_local=False)


@contextmanager
def locked(folder: Path, name: str) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = _lock(folder)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        console.notice(f"another job is preparing source '{name}' in this cache; waiting for it.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def entry_name(key: str, version: int = TOKENS_VERSION) -> str:
    """For a source's key. Under version 1 it was the key itself."""
    return key if version == 1 else key_of(key, version)


def _ours(cache_dir: str, kind: str) -> list[Path]:
    """Only what mixtune named, as `cache_dir` may be a folder that holds other things too."""
    return sorted(path for path in Path(cache_dir, kind).glob("*") if _KEY.fullmatch(path.name))


def entries(cache_dir: str) -> list[Path]:
    return _ours(cache_dir, "sources")


def note_files(cache_dir: str) -> list[Path]:
    """The small files that save loading a tokenizer, reading a large file, or running a model, again."""
    models = _ours(cache_dir, "references")
    return _ours(cache_dir, "notes") + [path for model in models for path in _ours(str(model), "")]


def parts_of(teacher: Path) -> list[Path]:
    return _ours(str(teacher), "")


def teacher_parts(cache_dir: str) -> list[Path]:
    return [part for teacher in _ours(cache_dir, "teachers") for part in parts_of(teacher)]


def disk_bytes(path: Path) -> int:
    total = 0
    for file in [path] if path.is_file() else path.rglob("*"):
        with suppress(FileNotFoundError):  # A running job replaced it.
            total += file.stat().st_blocks * 512 if file.is_file() else 0
    return total


class Lease:
    """Keeps entries from being cleared for as long as this object and its process live.

    It is one locked file for all of them, as a lock on each would take a file descriptor a source."""

    def __init__(self, cache_dir: str, folders: Iterable[Path]) -> None:
        path = Path(cache_dir, "leases", uuid.uuid4().hex + ".json")
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = _lock(path)
        lock.acquire()
        remember(path, entries=[folder.name for folder in folders])
        weakref.finalize(self, _end_lease, path, lock, os.getpid())


def _end_lease(path: Path, lock: filelock.BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
        lock.release()
        path.with_suffix(".lock").unlink(missing_ok=True)


def _leased(cache_dir: str) -> set[str]:
    names: set[str] = set()
    for path in _ours(cache_dir, "leases"):
        try:
            _end_lease(path, _lock(path).acquire(timeout=0).lock, os.getpid())  # Its job was killed.
        except filelock.Timeout:
            names.update((recall(path) or {}).get("entries", ()))
    return names


def remove(folder: Path) -> bool:
    """Delete an entry, unless a job is building or using it."""
    try:
        with _lock(folder).acquire(timeout=0):
            # A job takes its lease before it looks at an entry, and it looks under this lock.
            if folder.name in _leased(str(folder.parents[1])):
                return False
            (folder / "source.json").unlink(missing_ok=True)
            shutil.rmtree(folder)
    except filelock.Timeout:
        return False
    return True
