"""Show the token cache's size, or clear it."""

from mixtune import console
from mixtune.config.schema import Config
from mixtune.data.store import cache, integrity
from mixtune.runs.folder import RunFolder


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    with cache.writable(config.cache_dir):
        sizes = {path: cache.disk_bytes(path) for path in cache.entries(config.cache_dir)}
        notes = {path: cache.disk_bytes(path) for path in cache.note_files(config.cache_dir)}
        if config.cache.clear:
            busy = [entry for entry in sizes if not cache.remove(entry)]
            for path in notes:
                path.unlink(missing_ok=True)
            freed = sum(notes.values()) + sum(size for entry, size in sizes.items() if entry not in busy)
            console.say(
                f"Removed {len(sizes) - len(busy)} source(s), {_megabytes(freed)}, from {config.cache_dir}."
            )
            if busy:
                console.notice(f"{len(busy)} source(s) stay, as a job is using them.")
            return
    rows = []
    for entry in sorted(sizes, key=sizes.__getitem__, reverse=True):
        stored = integrity.finished(entry, "source.json")
        described = [stored["location"], f"{stored['tokens']:,}"] if stored else ["(unfinished)", ""]
        rows.append([*described, _megabytes(sizes[entry]), entry.name])
    if rows:
        console.table(["data", "tokens", "size", "folder"], rows)
    total = _megabytes(sum(sizes.values()) + sum(notes.values()))
    console.say(
        f"{config.cache_dir} holds {len(sizes)} source(s), {total}. To empty it, add cache.clear=true."
    )
