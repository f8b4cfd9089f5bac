"""`task=cache`: show the token cache's size, or clear it."""

import shutil
from pathlib import Path

from mixtune import console
from mixtune.config.schema import Config
from mixtune.data.store import cache, integrity
from mixtune.runs.folder import RunFolder


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    action = clear if config.cache.clear else show
    action(config.cache_dir)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _sizes(paths: list[Path]) -> dict[Path, int]:
    return {path: cache.disk_bytes(path) for path in paths}


def clear(cache_dir: str) -> None:
    with cache.writable(cache_dir):
        sizes, notes = _sizes(cache.entries(cache_dir)), _sizes(cache.note_files(cache_dir))
        busy = [entry for entry in sizes if not cache.remove(entry)]
        for path in notes:
            path.unlink(missing_ok=True)
        for part, size in _sizes(cache.teacher_parts(cache_dir)).items():  # A running job has them mapped.
            shutil.rmtree(part, ignore_errors=True)
            notes[part] = size
    freed = sum(notes.values()) + sum(size for entry, size in sizes.items() if entry not in busy)
    console.say(f"Removed {len(sizes) - len(busy)} source(s), {_megabytes(freed)}, from {cache_dir}.")
    if busy:
        console.notice(f"{len(busy)} source(s) stay, as a job is using them.")


def show(cache_dir: str) -> None:
    with cache.writable(cache_dir):
        sizes, notes = _sizes(cache.entries(cache_dir)), _sizes(cache.note_files(cache_dir))
        taught = _sizes(cache.teacher_parts(cache_dir))
    rows = []
    for entry in sorted(sizes, key=sizes.__getitem__, reverse=True):
        stored = integrity.finished(entry, "source.json")
        described = [stored["location"], f"{stored['tokens']:,}"] if stored else ["(unfinished)", ""]
        rows.append([*described, _megabytes(sizes[entry]), entry.name])
    if taught:
        rows.append(["(teachers)", "", _megabytes(sum(taught.values())), "teachers"])
    if rows:
        console.table(["data", "tokens", "size", "folder"], rows)
    total = _megabytes(sum(sum(each.values()) for each in (sizes, notes, taught)))
    console.say(f"{cache_dir} holds {len(sizes)} source(s), {total}. To empty it, add cache.clear=true.")
