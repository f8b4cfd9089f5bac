"""Write a cache entry shard by shard, with a journal from which an interrupted build continues."""

import dataclasses
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mixtune.config.objective import Format
from mixtune.data.form import DETAILS, Form
from mixtune.data.notes import remember
from mixtune.data.readers.chunks import Chunk
from mixtune.data.store.cache import ARRAYS
from mixtune.data.store.integrity import combined
from mixtune.data.store.rows import RECORD
from mixtune.data.store.shards import Shard, example_dtype

_JOURNAL = "journal.jsonl"
_MAX_NOTES = 24
_OTHER_NOTES = "have more that is not trained, of too many kinds to list"


@dataclasses.dataclass
class Progress:
    """A source's totals after some shard."""

    records: int = 0
    examples: int = 0
    tokens: int = 0
    details: int = 0  # Bytes.
    since_example: int = 0  # Records since the last one that gave an example.
    spelled: int = 0
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    first_broken: str | None = None
    noted: dict[str, int] = dataclasses.field(default_factory=dict)  # Records for each remark of the plan.
    labels: dict[str, int] = dataclasses.field(default_factory=dict)  # Examples for each.


class Writer:
    """Appends shards. The files' bytes depend on the examples alone, not on where shards begin."""

    def __init__(self, folder: Path, dtype: str, stack: ExitStack, form: Form) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "source.json").unlink(missing_ok=True)
        shutil.rmtree(folder / "index", ignore_errors=True)
        self.folder, self.progress, self._dtype = folder, Progress(), dtype
        self._example = example_dtype(form.is_tagged)
        self._names = (*ARRAYS[:-1], DETAILS, ARRAYS[-1]) if form.format is Format.PROMPTS else ARRAYS
        if not (folder / _JOURNAL).exists():
            for name in self._names:  # New files, as cutting one short would crash a job that has it mapped.
                (folder / name).unlink(missing_ok=True)
        for name in (*self._names, _JOURNAL):
            (folder / name).touch()
        self._files = [stack.enter_context((folder / name).open("r+b")) for name in self._names]
        self._journal = stack.enter_context((folder / _JOURNAL).open("r+b"))
        self._hashes = [xxhash.xxh3_128() for _ in self._names]

    def _sizes(self, progress: Progress) -> list[int]:
        token = np.dtype(self._dtype).itemsize
        examples, records = (progress.examples * size for size in (self._example.itemsize, RECORD.itemsize))
        details = [progress.details] if DETAILS in self._names else []
        return [progress.tokens * token, progress.tokens, examples, *details, records]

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
        if not line.endswith(b"\n") or (entry["input"], entry["digest"]) != (stamp, combined(hashes)):
            return False
        self.progress, self._hashes = progress, hashes
        return True

    def resume(self, chunks: Iterator[Chunk], advance: Callable[[Chunk], None]) -> Iterator[Chunk]:
        """Pass over the chunks whose shards an earlier attempt finished, and return the rest."""
        kept, rest = 0, chunks
        for line in iter(self._journal.readline, b""):
            if (chunk := next(chunks, None)) is None:
                break
            if not self._replay(line, chunk.stamp):
                rest = chain([chunk], chunks)
                break
            kept += len(line)
            advance(chunk)
        sizes = [*self._sizes(self.progress), kept]
        for file, size in zip([*self._files, self._journal], sizes, strict=True):
            file.truncate(file.seek(size))
        return rest

    def append(self, shard: Shard, examples: int, records: int, stamp: str | None) -> None:
        """Add the shard's first `examples`, which came from its first `records`. Without a `stamp` of its
        input, a later attempt will not reuse it."""
        progress, described = self.progress, shard.examples[:examples].copy()
        described["start"] += progress.tokens
        tokens = int(described["length"].sum())
        numbers = (progress.records + shard.positions[:examples]).astype(RECORD)
        arrays = [shard.tokens[:tokens], shard.ignored[:tokens], described, numbers]
        if DETAILS in self._names:
            lines = [shard.details[position] for position in shard.positions[:examples].tolist()]
            starts = np.cumsum([progress.details, *map(len, lines)])
            described["tag"], progress.details = starts[:-1], int(starts[-1])
            arrays.insert(-1, np.frombuffer(b"".join(lines), np.uint8))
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
        kept = set(shard.positions[:examples].tolist()) if shard.noted or shard.labels else ()
        for _, note in sorted(pair for pair in shard.noted if pair[0] in kept):
            note = note if note in progress.noted or len(progress.noted) < _MAX_NOTES else _OTHER_NOTES
            progress.noted[note] = progress.noted.get(note, 0) + 1
        labels = Counter(label for position, label in shard.labels if position in kept)
        progress.labels = dict(sorted((Counter(progress.labels) + labels).items()))
        progress.since_example = (
            records - int(shard.positions[examples - 1]) - 1 if examples else progress.since_example + records
        )
        progress.records += records
        progress.examples += examples
        progress.tokens += tokens
        progress.spelled += sum(position < records for position in shard.spelled)
        if progress.first_broken is None and shard.broken and shard.broken[0][0] < records:
            progress.first_broken = shard.broken[0][1]
        if stamp is not None:
            entry = {"input": stamp, "digest": combined(self._hashes), "progress": vars(progress)}
            self._journal.write(json.dumps(entry).encode() + b"\n")
            self._journal.flush()

    def finish(self, location: str, stopped_early: bool) -> dict[str, Any]:
        """`stopped_early` says that a limit ended the reading."""
        for file in self._files:
            os.fsync(file.fileno())
        sizes = dict(zip(self._names, self._sizes(self.progress), strict=True))
        unstored = ("since_example", "details")
        totals = {name: value for name, value in vars(self.progress).items() if name not in unstored}
        stored = {
            "location": location,
            "dtype": self._dtype,
            "digest": combined(self._hashes),
            "tokens_digest": combined(self._hashes[:-1]),
            "sizes": sizes,
            "stopped_early": stopped_early,
        }
        manifest = remember(self.folder / "source.json", **stored, **totals)
        forget_progress(self.folder)
        return manifest


def forget_progress(folder: Path) -> None:
    """Make the next `Writer` start from nothing."""
    (folder / _JOURNAL).unlink()
