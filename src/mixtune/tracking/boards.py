"""Mirror a run folder's metrics to TensorBoard or to Weights & Biases, as `mirror.Mirror` does to MLflow."""

import json
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from typing import Any

from mixtune import files
from mixtune.config.tracking import Tracking
from mixtune.runs import stored, text
from mixtune.runs.folder import MetricsTail, RunFolder

FORMAT_VERSION = 1


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: x for name, x in values.items() if type(x) in (int, float) and name != "step"}


class _Board(ABC):
    run_id = None

    def __init__(
        self, tracking: Tracking, folder: RunFolder, parent: RunFolder | None, name: str | None
    ) -> None:
        self._tracking, self._folder, self._parent, self._name = tracking, folder, parent, name
        self._tail, self._step, self._is_open = MetricsTail(folder.metrics_file), 0, False
        self._curves: set[str] = set()

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _log(self, values: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def _close(self, metrics: dict[str, float], status: str) -> None: ...

    def sync(self, status: str) -> None:
        # A sweep's or a pipeline's own folder has no metrics that its jobs lack.
        if "kind" in (summary := self._folder.summary()):
            return
        records, metrics = self._tail.read(), _numbers(summary["metrics"])
        if not self._is_open and (records or (metrics and status != "RUNNING")):
            self._open()
            self._is_open = True
        for record in records:
            self._step = record["step"]
            self._curves.update(record)
            self._log(_numbers(record), self._step)
        if self._is_open and status != "RUNNING":
            self._close(metrics, status)


class TensorBoard(_Board):
    def _open(self) -> None:
        from tensorboard.summary import Writer

        # All is written anew, as a continued run repeats the steps since its checkpoint.
        folder = self._folder.path / "tensorboard"
        shutil.rmtree(folder, ignore_errors=True)
        self._writer = Writer(str(folder))

    def _log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def sync(self, status: str) -> None:
        super().sync(status)
        if self._is_open and status == "RUNNING":
            self._writer.flush()

    def _close(self, metrics: dict[str, float], status: str) -> None:
        self._log({name: x for name, x in metrics.items() if name not in self._curves}, self._step)
        self._writer.close()


class WeightsAndBiases(_Board):
    def sync(self, status: str) -> None:
        self._file = self._folder.path / ".wandb.json"
        if not self._file.exists():
            files.write_json(self._file, {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex})
        self._known = stored.read_json(self._file, FORMAT_VERSION, {"id": str}, "remove it to log a new run")
        state = text.digest(json.dumps([self._tracking.wandb, self._folder.summary()["metrics"]]))
        # Opening a run takes seconds, and a sweep asks for each of its finished jobs.
        if self._is_open or self._known.get("finished") != state:
            super().sync(status)
            if status == "FINISHED":
                files.write_json(self._file, self._known | {"finished": state})

    def _open(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            project=self._tracking.wandb,
            id=self._known["id"],
            name=self._name or self._folder.path.name,
            group=self._parent.path.name if self._parent else None,
            config=text.redact_values(self._folder.config_values()),
            dir=self._folder.path,
            resume="allow",
            reinit="create_new",
            # These would be of the process that logs, and not of the job.
            settings=wandb.Settings(console="off", save_code=False, x_disable_meta=True, silent=True),
        )
        self._first = self._run.step

    def _log(self, values: dict[str, float], step: int) -> None:
        if step >= self._first:
            self._run.log(values, step=step, commit=True)

    def _close(self, metrics: dict[str, float], status: str) -> None:
        self._run.summary.update(metrics)
        self._run.finish(exit_code=int(status != "FINISHED"))
