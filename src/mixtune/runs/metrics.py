"""metrics.jsonl, as rank 0 writes it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mixtune import console, files


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, allow_nan=False) + "\n"


class MetricsLog:
    def __init__(self, path: Path, done: int) -> None:
        """Drop the lines of steps after `done`, which will be run again, and any torn by a crash."""
        self.path = path
        kept: dict[int, str] = {}
        if done and path.exists():
            # After a power cut, blocks that never reached the disk read as NUL bytes.
            for line in path.read_bytes().replace(b"\0", b"\n").splitlines():
                with suppress(ValueError, LookupError, TypeError):
                    if (step := json.loads(line)["step"]) in range(done + 1):
                        kept[step] = line.decode() + "\n"
        if done and (lost := done + 1 - len(kept)):
            console.notice(f"{path} is damaged and lacks {lost} of the steps so far. The model has them all.")
        self.has_last = done in kept
        if path.exists():
            files.write_text(path, "".join(kept.values()))

    def complete(self, record: dict[str, Any]) -> None:
        """Put `record` in the place of its step's line, which is the last."""
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        files.write_text(self.path, "".join([*lines[: len(lines) - self.has_last], _line(record)]))
        self.has_last = True

    def write(self, record: dict[str, Any], durable: bool = False) -> None:
        with self.path.open("a") as file:
            file.write(_line(record))
            if durable:
                file.flush()
                os.fsync(file.fileno())
