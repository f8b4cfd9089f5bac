"""Tell whether the files of a cache entry or of an index are still the ones that were written."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from mixtune import console, files
from mixtune.data import notes

# Files up to this size are read in full every time. Larger ones are, once their size or time has
# changed; until then a sample of each is, so that the cost does not grow with the data.
_READ_ALWAYS = 2**27
_SAMPLES, _SAMPLE_BYTES = 256, 4096
_NEEDED = {
    "source.json": {"digest", "sizes", "dtype", "location", "tokens", "dropped", "spelled", "first_broken"},
    "index.json": {"digest", "sizes"},
}


def combined(hashes: Iterable[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(running.digest() for running in hashes))


def tokens_digest(manifest: dict[str, Any]) -> str:
    """Of an entry without its records' numbers, which versions 1 and 2 lacked and which change no result."""
    return manifest.get("tokens_digest", manifest["digest"])


def digest_of(paths: Iterable[Path]) -> str:
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(files.hash_stream(file))
    return combined(hashes)


def finished(folder: Path, manifest: str) -> Any:
    """The folder's manifest, if there is one and the files have the sizes recorded there."""
    stored = notes.recall(folder / manifest)
    if not stored or not stored.keys() >= _NEEDED[manifest]:
        return None
    try:
        sizes = stored["sizes"].items()
        return stored if all((folder / name).stat().st_size == size for name, size in sizes) else None
    except FileNotFoundError:
        return None


def _sampled_hash(folder: Path, stored: dict[str, Any]) -> str:
    running = xxhash.xxh3_128(stored["digest"].encode())
    for name, size in stored["sizes"].items():
        with (folder / name).open("rb") as file:
            running.update(str(os.fstat(file.fileno()).st_mtime_ns).encode())
            for number in range(_SAMPLES + 1):
                offset = max(0, size - _SAMPLE_BYTES) * number // _SAMPLES
                running.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return running.hexdigest()


def _note(folder: Path, cache_dir: str) -> Path:
    return notes.path(cache_dir, "checked", str(folder.relative_to(cache_dir)))


def mark_verified(folder: Path, stored: dict[str, Any], cache_dir: str) -> None:
    """Record that the files are right as they are now."""
    if sum(stored["sizes"].values()) > _READ_ALWAYS:
        notes.remember(_note(folder, cache_dir), glance=_sampled_hash(folder, stored))


def intact(folder: Path, manifest: str, cache_dir: str) -> Any:
    """The folder's manifest, if it is finished and its files hold what was written."""
    if not (stored := finished(folder, manifest)):
        return None
    if (size := sum(stored["sizes"].values())) > _READ_ALWAYS:
        if (notes.recall(_note(folder, cache_dir)) or {}).get("glance") == _sampled_hash(folder, stored):
            return stored
        console.notice(
            f"{folder} was copied or touched, so its {size / 1e9:,.1f} GB are read once to check them."
        )
    if digest_of(folder / name for name in stored["sizes"]) != stored["digest"]:
        return None
    mark_verified(folder, stored, cache_dir)
    return stored
