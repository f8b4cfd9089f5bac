"""metrics.jsonl, as rank 0 writes it."""

import json
import os
from pathlib import Path
from typing import Any

from mixtune import files


class MetricsLog:
    def __init__(self, path: Path, done: int) -> None:
        """Steps after `done` are about to be run again, so their lines go."""
        self.path = path
        if path.exists():
            lines = path.read_text().splitlines(keepends=True) if done else []
            kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= done]
            files.write_text(path, "".join(kept))

    def write(self, record: dict[str, Any], durable: bool = False) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")
            if durable:
                file.flush()
                os.fsync(file.fileno())
