"""The run folder: the one true record of a run."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import yaml

from mixtune import files
from mixtune.config import chosen
from mixtune.config.overrides import public_command
from mixtune.config.schema import Config
from mixtune.config.training import Train
from mixtune.errors import UserError
from mixtune.redaction import public
from mixtune.runs import stored

# Covers config.yaml, summary.json, metrics.jsonl and training.json. Under version 1 no setting was chosen:
# an unset key had a fixed default.
FORMAT_VERSION = 2
PLAN_VERSION = 1
REPLACED = "replaced"  # In a pipeline, the folder for stages that a change has outdated.
TRAIN = "train"  # The name of the training's stage.

# What readers rely on in each file.
_NUMBER = int | float
_SUMMARY = {
    "status": str,
    "metrics": dict,
    "inference": {"*": {"file?": str, "confusion?": {"labels": list, "answers": list, "counts": [list]}}},
    "stages?": {"*": {"status": str, "error?": str}},
    "command?": [str],
    "training_command?": [str],
    "error?": str,
    "stage?": {"name": str, "after": [str]},
    "pipeline?": [str],
}
_PROBE = {"likeness": _NUMBER, "transfer?": [_NUMBER], "fit?": [_NUMBER]}
_PLAN = {
    "sources": {"*": dict.fromkeys(("weight", "examples", "tokens", "rows", "epochs"), _NUMBER)},
    "stages": [{"last_step": int, "shares": {"*": _NUMBER}}],
    "pilot?": {
        "targets": {
            "*": {
                "curve": [[_NUMBER]],
                "passes?": _NUMBER,
                "effects?": {"*": _NUMBER},
                "sources?": {"*": _PROBE},
                "own?": _PROBE,
            }
        }
    },
}
_METRICS = {"step": int, "rows?": {"*": int}}
_WRITTEN_AGAIN = "remove it and run the folder's command again, which writes it anew"


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()
        self.config_file = self.path / "config.yaml"
        self.plan_file = self.path / "plan.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.replies_file = self.path / "replies.jsonl"
        self.summary_file = self.path / "summary.json"
        self.training_file = self.path / "training.json"
        self.replay_file = self.path / "sampler" / "replay.yaml"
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
            files.remove_leftovers(self.path)
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
                error.filename = str(self.path)
            raise
        finally:
            lock.release()

    def holds_run(self) -> bool:
        """Whether a task other than `plan` or `prepare` has left its record here."""
        if not self.config_file.exists():
            return self.training_file.exists()
        return self.summary_file.exists() and self.read_config().task not in ("plan", "prepare")

    def write_config(self, config: Config) -> None:
        text = yaml.safe_dump(public(config.to_dict()), sort_keys=False, allow_unicode=True)
        files.write_text(self.config_file, text)

    def read_config(self) -> Config:
        return self._config(self.config_values(), self.config_file, _WRITTEN_AGAIN)

    def config_values(self) -> dict[str, Any]:
        try:
            values = yaml.load(self.config_file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except (yaml.YAMLError, FileNotFoundError) as error:
            raise stored.Damaged(self.config_file, error, _WRITTEN_AGAIN) from None
        # A file that was cut short is still YAML, and would give defaults for the rest.
        if not (isinstance(values, dict) and "search" in values):
            raise stored.Damaged(self.config_file, "its end is missing", _WRITTEN_AGAIN)
        return values

    @staticmethod
    def _config(values: dict[str, Any], path: Path, remedy: str) -> Config:
        try:
            return Config.from_dict(values)
        except UserError as error:
            raise stored.Damaged(path, error, remedy) from None

    def plan(self) -> dict[str, Any]:
        return stored.read_json(self.plan_file, PLAN_VERSION, _PLAN, _WRITTEN_AGAIN)

    def longest_reply(self) -> int:
        """In tokens, of those that were trained on here. 0 if that is not known."""
        with suppress(UserError, OSError):
            return int(self.plan().get("longest_reply", 0))
        return 0

    def training_config(self) -> Config | None:
        """The config of the training that was begun here, if one was."""
        if not self.training_file.exists():
            return None
        remedy = f"score the model in another hydra.run.dir with inference.model={self.model}"
        recorded = stored.read_json(self.training_file, FORMAT_VERSION, {"config": dict}, remedy)
        config = self._config(recorded["config"], self.training_file, remedy)
        if recorded["format_version"] == 1:  # The first release lacked some of the keys that are now chosen.
            return chosen.with_fixed_defaults(config)
        return config

    def summary(self) -> dict[str, Any]:
        if not self.summary_file.exists():
            return {"format_version": FORMAT_VERSION, "status": "running", "metrics": {}, "inference": {}}
        return stored.read_json(self.summary_file, FORMAT_VERSION, _SUMMARY, _WRITTEN_AGAIN)

    def update_summary(self, **fields: Any) -> None:
        """Set fields of summary.json. A mapping is merged into the one there, where None removes a key."""
        with self._summary_lock:
            summary = self.summary()
            for name, value in fields.items():
                if isinstance(value, dict):
                    merged = {**summary.get(name, {}), **value}
                    value = {key: item for key, item in merged.items() if item is not None}
                summary[name] = public_command(value) if name.endswith("command") else value
            files.write_json(self.summary_file, summary)

    def predictions_files(self) -> dict[str, Path]:
        """The finished predictions of each inference, by its name."""
        stated = {name: entry.get("file") for name, entry in self.summary().get("inference", {}).items()}
        paths = {name: self.path / Path(file).name for name, file in stated.items() if file}
        return {name: file for name, file in paths.items() if file.is_file()}

    def setup(self) -> dict[str, Any]:
        """The backend and sizes that the ranks last reported."""
        return files.read_json(self.training_file).get("setup", {})

    def selected(self) -> dict[str, Any] | None:
        """The metrics of the step that `train.select=best` exported."""
        return files.read_json(self.training_file).get("selected")

    def write_training(self, **fields: Any) -> None:
        # Rank 0 writes here and not to summary.json, which the parent may be writing.
        files.write_json(self.training_file, files.read_json(self.training_file) | fields)

    def write_setup(self, **setup: Any) -> None:
        self.write_training(setup=setup)

    def checkpoint_location(self, train: Train) -> str:
        if uri := train.checkpoint_uri:  # Under the training's id, so that runs can share one prefix.
            return f"{uri.rstrip('/')}/{files.read_json(self.training_file)['id']}"
        return str(self.checkpoints)

    def before_training(self) -> dict[str, float]:
        """Step 0's evaluation and the scores of `inference.baseline`, under the trained model's names."""
        if not self.metrics_file.exists():
            return {}
        with self.metrics_file.open("rb") as lines:
            first = stored.parse_line(lines.readline(), _METRICS) or {}
        scores = {name: value for name, value in first.items() if first["step"] == 0 and "/" in name}
        # What was scored on the records that chose the step is no match for what is reported.
        for name, inference in self.summary()["inference"].items():
            if inference.get("chose_step"):
                scores = {key: value for key, value in scores.items() if not key.startswith(f"{name}/")}
        for name, value in self.summary()["metrics"].items():
            if (parts := name.partition("/"))[0].endswith("_before"):
                scores[f"{parts[0].removesuffix('_before')}/{parts[2]}"] = value
        return {name: value for name, value in scores.items() if isinstance(value, int | float)}

    def metrics(self) -> list[dict[str, Any]]:
        tail = MetricsTail(self.metrics_file)
        records = tail.read()
        if tail.is_damaged:
            stored.tell(
                f"{self.metrics_file} has damaged lines. Their steps are left out of curves and shares."
            )
        return records


def trainer_of(model: str) -> RunFolder | None:
    """The run whose model/, adapter/ or head this is."""
    path = Path(model)
    top = path.parent.parent if path.parent.name == "heads" else path
    run = RunFolder(top.parent)
    return run if top in (run.model, run.adapter) and run.training_file.exists() else None


class MetricsTail:
    """Follows metrics.jsonl while it is written. Each step is returned once, in order."""

    def __init__(self, path: Path, after_step: int = -1) -> None:
        self._path = path
        self._step = after_step
        self._offset = 0
        self._last_line = b""
        self.is_damaged = False  # Whether it skipped any line that it could not parse.

    def read(self) -> list[dict[str, Any]]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            # A continued run cuts the file back to its checkpoint, which moves what we read last.
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._offset, self._last_line = file.seek(0), b""
            lines = list(file)
        self.is_damaged |= any(b"\0" in line for line in lines)
        if not (lines := [line for line in lines if line.endswith(b"\n")]):
            return []
        self._offset += sum(map(len, lines))
        self._last_line = lines[-1]
        parsed = [stored.parse_line(line, _METRICS) for line in lines]
        self.is_damaged |= None in parsed
        records = [record for record in parsed if record and record["step"] > self._step]
        if records:
            self._step = records[-1]["step"]
        return records
