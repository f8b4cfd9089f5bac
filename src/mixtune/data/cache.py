"""The token cache: one folder per source, to which shards are appended in order.

sources/<key>/tokens.bin, ignored.bin, examples.bin   the shards, one after another
              source.json                             written last; until then a journal is kept
              index/<key>/{train,holdout}/            rows, for one length and holdout
"""

import dataclasses
import errno
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import xxhash

from mixtune import console, files
from mixtune.data.chunks import Chunk
from mixtune.data.encoding import EXAMPLE, Shard
from mixtune.errors import UserError

# Part of every key. Raise it with any change to the files, or to the tokens that a record gives.
FORMAT_VERSION = 1
ARRAYS = ("tokens.bin", "ignored.bin", "examples.bin")
_JOURNAL = "journal.jsonl"
_KEY = re.compile(r"[0-9a-f]{32}(\.json)?")


def key_of(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(
        json.dumps([FORMAT_VERSION, *parts], sort_keys=True, default=str).encode()
    )


def recall(path: Path) -> Any:
    """A JSON file of the cache, or None if it is missing or damaged; it can be made again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def remember(path: Path, **values: Any) -> dict[str, Any]:
    stored = {"format_version": FORMAT_VERSION, **values}
    files.write_json(path, stored)
    return stored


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
        if error.filename and (
            str(error.filename).startswith(cache_dir) or cache_dir.startswith(str(error.filename))
        ):
            raise UserError(f"cache_dir: cannot use {error.filename}: {error.strerror}.") from None
        raise


def _lock(folder: Path) -> filelock.BaseFileLock:
    # Beside the folder and never removed, so that everybody always locks the same file.
    return filelock.FileLock(folder.with_suffix(".lock"))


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


def intact(folder: Path, manifest: str) -> Any:
    """The folder's manifest, if it is finished and its files have the sizes recorded there."""
    stored = recall(folder / manifest)
    try:
        whole = all((folder / name).stat().st_size == size for name, size in stored["sizes"].items())
    except (FileNotFoundError, KeyError, TypeError):
        return None
    return stored if whole else None


@dataclasses.dataclass
class Progress:
    """A source's totals after some shard."""

    records: int = 0
    examples: int = 0
    tokens: int = 0
    barren: int = 0  # Records since the last one that gave an example.
    spelled: int = 0
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    first_broken: str | None = None


class Writer:
    """Appends shards. The files' bytes depend on the examples alone, not on where shards begin."""

    def __init__(self, folder: Path, dtype: str, stack: ExitStack) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "source.json").unlink(missing_ok=True)
        shutil.rmtree(folder / "index", ignore_errors=True)
        self.folder, self.progress, self._dtype = folder, Progress(), dtype
        if not (folder / _JOURNAL).exists():
            for name in ARRAYS:  # New files, as cutting one short would crash a job that has it mapped.
                (folder / name).unlink(missing_ok=True)
        for name in (*ARRAYS, _JOURNAL):
            (folder / name).touch()
        self._files = [stack.enter_context((folder / name).open("r+b")) for name in ARRAYS]
        self._journal = stack.enter_context((folder / _JOURNAL).open("r+b"))
        self._hashes = [xxhash.xxh3_128() for _ in ARRAYS]

    def _sizes(self, progress: Progress) -> list[int]:
        token = np.dtype(self._dtype).itemsize
        return [progress.tokens * token, progress.tokens, progress.examples * EXAMPLE.itemsize]

    def _replay(self, line: bytes, stamp: str) -> bool:
        """Accept the journal's next shard if it came from the same input and reached the disk whole."""
        try:
            entry = json.loads(line)
            progress = Progress(**entry["progress"])
        except (ValueError, KeyError, TypeError):
            return False
        hashes = [running.copy() for running in self._hashes]
        for file, running, size in zip(self._files, hashes, self._sizes(progress), strict=True):
            running.update(file.read(max(0, size - file.tell())))
        if not line.endswith(b"\n") or (entry["input"], entry["digest"]) != (stamp, _digest(hashes)):
            return False
        self.progress, self._hashes = progress, hashes
        return True

    def resume(self, chunks: Iterator[Chunk], stamp: Any, bar: Any) -> Iterator[Chunk]:
        """Pass over the chunks whose shards an earlier attempt finished, and return the rest."""
        kept, rest = 0, chunks
        for line in iter(self._journal.readline, b""):
            if (chunk := next(chunks, None)) is None:
                break
            if not self._replay(line, stamp(chunk)):
                rest = chain([chunk], chunks)
                break
            kept += len(line)
            bar(chunk)
        for file, size in zip(
            [*self._files, self._journal], [*self._sizes(self.progress), kept], strict=True
        ):
            file.truncate(file.seek(size))
        return rest

    def append(self, shard: Shard, examples: int, records: int, stamp: str | None) -> None:
        """Add the shard's first `examples`, which came from its first `records`. Without a `stamp` of its
        input, a later attempt will not reuse it."""
        progress, described = self.progress, shard.examples[:examples].copy()
        described["start"] += progress.tokens
        tokens = int(described["length"].sum())
        arrays = shard.tokens[:tokens], shard.ignored[:tokens], described
        for file, running, array in zip(self._files, self._hashes, arrays, strict=True):
            data = array.view(np.uint8).data
            running.update(data)
            if array is arrays[1] and not array.any():
                file.truncate(file.seek(len(data), os.SEEK_CUR))  # A hole: plain text's mask takes no disk.
            else:
                file.write(data)
                file.flush()
        dropped = Counter(reason for position, reason in shard.dropped if position < records)
        progress.dropped = dict(sorted((Counter(progress.dropped) + dropped).items()))
        progress.barren = (
            records - int(shard.positions[examples - 1]) - 1 if examples else progress.barren + records
        )
        progress.records += records
        progress.examples += examples
        progress.tokens += tokens
        progress.spelled += sum(position < records for position in shard.spelled)
        if progress.first_broken is None and shard.broken and shard.broken[0][0] < records:
            progress.first_broken = shard.broken[0][1]
        if stamp is not None:
            entry = {"input": stamp, "digest": _digest(self._hashes), "progress": vars(progress)}
            self._journal.write(json.dumps(entry).encode() + b"\n")
            self._journal.flush()

    def finish(self, location: str) -> dict[str, Any]:
        for file in self._files:
            os.fsync(file.fileno())
        sizes = dict(zip(ARRAYS, self._sizes(self.progress), strict=True))
        totals = {name: value for name, value in vars(self.progress).items() if name != "barren"}
        stored = {"location": location, "dtype": self._dtype, "digest": _digest(self._hashes), "sizes": sizes}
        manifest = remember(self.folder / "source.json", **stored, **totals)
        forget_progress(self.folder)
        return manifest


def forget_progress(folder: Path) -> None:
    """Make the next `Writer` start from nothing."""
    (folder / _JOURNAL).unlink()


def _digest(hashes: list[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(running.digest() for running in hashes))


def _ours(cache_dir: str, kind: str) -> list[Path]:
    """Only what mixtune named, as `cache_dir` may be a folder that holds other things too."""
    return sorted(path for path in Path(cache_dir, kind).glob("*") if _KEY.fullmatch(path.name))


def entries(cache_dir: str) -> list[Path]:
    return _ours(cache_dir, "sources")


def notes(cache_dir: str) -> list[Path]:
    """The small files that save loading a tokenizer, or reading a large file, again."""
    return _ours(cache_dir, "notes")


def disk_bytes(path: Path) -> int:
    total = 0
    for found in [path] if path.is_file() else path.rglob("*"):
        try:
            total += found.stat().st_blocks * 512 if found.is_file() else 0
        except FileNotFoundError:  # A running job replaced it.
            continue
    return total


def remove(folder: Path) -> bool:
    """Delete an entry, unless a job is building it."""
    try:
        with _lock(folder).acquire(timeout=0):
            (folder / "source.json").unlink(missing_ok=True)
            shutil.rmtree(folder)
    except filelock.Timeout:
        return False
    return True
