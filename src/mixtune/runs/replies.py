"""replies.jsonl: some of the replies that each step sampled, with their rewards."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.runs import stored
from mixtune.runs.text import redact_values

_SHAPE = {"step": int, "source": str, "prompt": str, "reply": str}


def read(path: Path) -> Iterator[dict[str, Any]]:
    """Without any line that a crash tore."""
    if path.exists():
        with path.open("rb") as lines:
            yield from filter(None, (stored.parse_line(line, _SHAPE) for line in lines))


class RepliesLog:
    def __init__(self, path: Path, done: int) -> None:
        """Drop the lines of the steps after `done`, which will be run again."""
        self._path = path
        if path.exists():
            with files.atomic(path) as scratch, scratch.open("w") as kept:
                kept.writelines(json.dumps(line) + "\n" for line in read(path) if line["step"] <= done)

    def write(self, step: int, lines: Sequence[dict[str, Any]]) -> None:
        if lines:
            with self._path.open("a") as file:
                file.writelines(json.dumps(redact_values({"step": step, **line})) + "\n" for line in lines)
