"""The run folder: the one true record of a run."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from mixtune import files
from mixtune.config.schema import Config
from mixtune.errors import UserError

# Covers config.yaml, summary.json, metrics.jsonl and training.json.
FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()
        self.config_file = self.path / "config.yaml"
        self.plan_file = self.path / "plan.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.summary_file = self.path / "summary.json"
        self.training_file = self.path / "training.json"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self._summary_lock = threading.Lock()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Be the only command that works in this folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            raise UserError(
                f"another mixtune is working in {self.path}. Wait, or change hydra.run.dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def write_config(self, config: Config) -> None:
        files.write_text(
            self.config_file, yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True)
        )

    def read_config(self) -> Config:
        return Config.from_dict(yaml.safe_load(self.config_file.read_bytes()))

    def summary(self) -> dict[str, Any]:
        if not self.summary_file.exists():
            return {"format_version": FORMAT_VERSION, "status": "running", "metrics": {}, "inference": {}}
        summary = files.read_json(self.summary_file)
        files.check_version(summary, FORMAT_VERSION, self.summary_file)
        return summary

    def update_summary(self, **fields: Any) -> None:
        """Set fields of summary.json. A mapping is merged into the one there, where None removes a key."""
        with self._summary_lock:
            summary = self.summary()
            for name, value in fields.items():
                if isinstance(value, dict):
                    merged = {**summary.get(name, {}), **value}
                    value = {key: item for key, item in merged.items() if item is not None}
                summary[name] = value
            files.write_json(self.summary_file, summary)

    def setup(self) -> dict[str, Any]:
        """The backend and sizes that the ranks last reported."""
        return files.read_json(self.training_file).get("setup", {})

    def write_setup(self, **setup: Any) -> None:
        # Rank 0 writes here and not to summary.json, which the parent may be writing.
        files.write_json(self.training_file, {**files.read_json(self.training_file), "setup": setup})

    def metrics(self) -> list[dict[str, Any]]:
        return MetricsTail(self.metrics_file).read()


class MetricsTail:
    """Follows metrics.jsonl while it is written. Each step is returned once, in order."""

    def __init__(self, path: Path, after_step: int = -1) -> None:
        self._path = path
        self._step = after_step
        self._offset = 0
        self._last_line = b""

    def read(self) -> list[dict[str, Any]]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            # A continued run cuts the file back to its checkpoint, which moves what we read last.
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._offset, self._last_line = file.seek(0), b""
            lines = [line for line in file if line.endswith(b"\n")]
        if not lines:
            return []
        self._offset += sum(map(len, lines))
        self._last_line = lines[-1]
        records = [record for record in map(json.loads, lines) if record["step"] > self._step]
        if records:
            self._step = records[-1]["step"]
        return records
