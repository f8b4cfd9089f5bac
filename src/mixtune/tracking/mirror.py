"""Bring one MLflow run up to date with a run folder.

What was already sent is read back from MLflow, so a new `Mirror` carries on from any failure.
"""

import collections
import contextlib
import functools
import re
import shlex
import time
from collections.abc import Iterator
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.system_metrics.metrics import cpu_monitor, disk_monitor, gpu_monitor, network_monitor

from mixtune.config import chosen
from mixtune.config.schema import Config
from mixtune.config.tracking import Tracking
from mixtune.runs import lineage, text
from mixtune.runs.folder import MetricsTail, RunFolder
from mixtune.tracking import artifacts, names, sources, store

_LONGEST_VALUE = 6000
_SYSTEM_SECONDS = 10
_SUMMARY_TAGS = ("kind", "backend", "world_size", "parameters", "parameters_per_rank", "error")

# These are sent once they have a value, as a parameter cannot be changed.
_CHOSEN = chosen.values(Config()).keys()

_metric_name = functools.cache(names.mlflow_name)


class SystemMonitor:
    def __init__(self) -> None:
        monitors = cpu_monitor.CPUMonitor, disk_monitor.DiskMonitor, network_monitor.NetworkMonitor
        self._monitors: list[Any] = [monitor() for monitor in monitors]
        with contextlib.suppress(ImportError, RuntimeError):  # No nvidia-ml-py, or no GPU.
            self._monitors.append(gpu_monitor.GPUMonitor())

    def sample(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for monitor in self._monitors:
            monitor.collect_metrics()
            values |= monitor.aggregate_metrics()
            monitor.clear_metrics()
        return values


def _value(value: Any) -> str:
    return names.shorten(text.as_text(text.redact_values(value)), _LONGEST_VALUE)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Mirror:
    def __init__(
        self, tracking: Tracking, folder: RunFolder, parent: RunFolder | None, name: str | None
    ) -> None:
        assert tracking.uri
        self._tracking, self._folder = tracking, folder
        self._client = store.connect(tracking.uri)
        parent_run = parent and store.find_or_create_run(tracking.uri, tracking.experiment, parent)
        self._run = store.find_or_create_run(tracking.uri, tracking.experiment, folder)
        self.run_id: str = self._run.info.run_id
        self._status = self._run.info.status
        self._params, self._tags = dict(self._run.data.params), dict(self._run.data.tags)
        metrics = self._run.data.to_proto().metrics
        self._latest = {metric.key: (metric.step, metric.value) for metric in metrics}
        self._tail = MetricsTail(folder.metrics_file)
        self._step = 0
        self._only_infers = False
        self._curves: set[str] = set()
        self._rows: collections.Counter[str] = collections.Counter()
        self._sources: dict[str, dict[str, Any]] = {}
        self._stages: list[dict[str, Any]] = []
        self._read: dict[str, str] = {}
        self._monitor: SystemMonitor | None = None
        self._next_sample = 0.0
        self._set_tags(
            {"mlflow.parentRunId": parent_run and parent_run.info.run_id, "mixtune.folder": str(folder.path)}
            | {"mlflow.runName": name and names.shorten(name)}
            | tracking.tags
        )

    def sync(self, status: str) -> None:
        """Send what is new, then set the run's status."""
        ended = status != "RUNNING"
        if not ended and self._status != status:
            self._client.update_run(self.run_id, status)
            self._status = status
        # Read in the reverse of the order they are written in, so that no step is seen before its plan,
        # and no summary before its steps.
        summary = self._folder.summary()
        records = self._tail.read()
        versions = artifacts.versions(self._folder, ended)
        if "mixtune.base_run" not in self._tags and (ended or self._read != versions):
            self._link_to_base()
        if any(self._read.get(name) != versions.get(name) for name in ("config.yaml", "plan.json")):
            self._send_setup()
            self._read = versions
        if ended and self._status != status:
            self._send_inputs(summary)
        self._set_tags({f"mixtune.{name}": summary.get(name) for name in _SUMMARY_TAGS})
        self._set_tags({"mixtune.command": shlex.join(summary.get("command", [])) or None})
        self._set_tags({f"mixtune.winner.{name}": value for name, value in summary.get("winner", {}).items()})
        stages = summary.get("stages") or {}
        self._set_tags({f"mixtune.stage.{name}": stage["status"] for name, stage in stages.items()})
        self._send_metrics(self._step_metrics(records, ended))
        self._send_metrics(self._scores(summary["metrics"]))
        if "selected_step" in summary:  # MLflow's tables show a curve's last point, which is not model/'s.
            kept = {key: value for key, value in summary["metrics"].items() if "/" in key or key == "step"}
            self._send_metrics(self._scores({f"selected/{key}": value for key, value in kept.items()}))
        # MLflow's plot starts with the first metric logged, which should be the loss and not the CPU's load.
        if not ended and self._tracking.system_metrics and (self._curves or self._only_infers):
            self._send_metrics(self._system_metrics())
        self._send_files(versions)
        if ended and self._status != status:
            if status == "FINISHED" and "mixtune.error" in self._tags:
                self._client.delete_tag(self.run_id, "mixtune.error")
            self._client.set_terminated(self.run_id, status)
            self._status = status
        if status == "FINISHED" and self._folder.model.is_dir():
            self._send_model()

    def _set_tags(self, tags: dict[str, Any]) -> None:
        wanted = {names.mlflow_name(name): _value(value) for name, value in tags.items() if value is not None}
        new = {name: value for name, value in wanted.items() if self._tags.get(name) != value}
        if new:
            self._client.log_batch(self.run_id, tags=[RunTag(*tag) for tag in new.items()])
            self._tags |= new

    def _link_to_base(self) -> None:
        """To the run that trained the model which this one began from, if that is in this store."""
        if not (base := lineage.nearest(self._folder)) or not (id := base.summary().get("mlflow_run_id")):
            return
        try:
            run = self._client.get_run(id).info
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return
            raise
        name = re.sub(r"[^\w =.-]", " ", run.run_name)
        note = f"From the model of [{name}](#/experiments/{run.experiment_id}/runs/{id})."
        described = {} if "mlflow.note.content" in self._tags else {"mlflow.note.content": note}
        self._set_tags(described | {"mixtune.base_run": id})

    def _send_inputs(self, summary: dict[str, Any]) -> None:
        """What was scored and, for a pipeline, the data of all its stages."""
        stages = [RunFolder(self._folder.path / name) for name in summary.get("pipeline", ())]
        planned = [stage.plan()["sources"] for stage in stages if stage.plan_file.exists()]
        datasets = [sources.dataset(*source) for plan in planned for source in plan.items()]
        for inferences in (summary["inference"], *(stage.summary()["inference"] for stage in stages)):
            datasets += [sources.scored(name.removesuffix("_before"), x) for name, x in inferences.items()]
        if datasets:
            distinct = {(each.dataset.name, each.dataset.digest): each for each in datasets}
            self._client.log_inputs(self.run_id, list(distinct.values()))

    def _send_setup(self) -> None:
        folder = self._folder
        setup = folder.config_values() if folder.config_file.exists() else {}
        self._only_infers = setup.get("task") in ("infer", "benchmark")
        # A parameter cannot be changed, so shares that a pilot will replace are not sent.
        if folder.plan_file.exists() and not (plan := folder.plan()).get("provisional"):
            self._sources, self._stages = plan["sources"], plan["stages"]
            sources.add_parameters(setup, self._sources)
            datasets = [sources.dataset(*source) for source in self._sources.items()]
            self._client.log_inputs(self.run_id, datasets)
        params = {
            names.shorten(key): _value(value)
            for key, value in names.flatten(setup).items()
            if value is not None or key not in _CHOSEN
        }
        new = {key: value for key, value in params.items() if key not in self._params}
        self._client.log_batch(self.run_id, params=[Param(*param) for param in new.items()])
        self._params |= new
        # MLflow refuses a new value for a parameter, so a continued run's set-up goes in tags.
        changed = (key for key in params if params[key] != self._params[key] or f"now.{key}" in self._tags)
        self._set_tags({f"now.{key}": params[key] for key in changed})

    def _step_metrics(self, records: list[dict[str, Any]], ended: bool) -> Iterator[tuple[str, float, int]]:
        """With n > `sources.FEW` sources, each per-source curve gets one point every n steps."""
        every = len(self._sources) if len(self._sources) > sources.FEW else 1
        sent: dict[str, int] = {}

        def points(values: dict[str, Any]) -> Iterator[tuple[str, float, int]]:
            for name, value in values.items():
                last = sent.get(name, self._latest.get(_metric_name(name), (-1, 0))[0])
                width = every if name.startswith(("loss/", "accuracy/", "reward_")) else 1
                if _is_number(value) and self._step // width > last // width:
                    sent[name] = self._step
                    yield name, value, self._step

        for record in records:
            self._curves.update(record)
            self._step = record.pop("step")
            self._rows.update(record.get("rows") or {})
            yield from points(record | (self._shares() if self._step % every == 0 else {}))
        if ended:
            yield from points(self._shares())

    def _shares(self) -> dict[str, float]:
        shares, total = {}, self._rows.total()
        for name in self._sources if total else ():
            shares[f"share/{name}/realised"] = self._rows[name] / total
            shares[f"share/{name}/planned"] = sources.planned_share(self._stages, name, self._step)
        return shares

    def _scores(self, metrics: dict[str, Any]) -> Iterator[tuple[str, float, int]]:
        """The summary's metrics that metrics.jsonl does not hold, such as inference's."""
        for name, value in metrics.items():
            _, sent = self._latest.get(_metric_name(name), (0, None))
            # Compared as text, since NaN differs from itself.
            if _is_number(value) and name not in self._curves and repr(sent) != repr(float(value)):
                yield name, value, self._step

    def _system_metrics(self) -> Iterator[tuple[str, float, int]]:
        if time.monotonic() < self._next_sample:
            return
        self._next_sample = time.monotonic() + _SYSTEM_SECONDS
        self._monitor = self._monitor or SystemMonitor()
        steps = (step for name, (step, _) in self._latest.items() if name.startswith("system/"))
        step = 1 + max(steps, default=-1)
        yield from ((f"system/{name}", value, step) for name, value in self._monitor.sample().items())

    def _send_metrics(self, points: Iterator[tuple[str, float, int]]) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(_metric_name(name), float(value), now, step) for name, value, step in points]
        if metrics:
            self._client.log_batch(self.run_id, metrics)
            self._latest |= {metric.key: (metric.step, metric.value) for metric in metrics}

    def _send_files(self, versions: dict[str, str]) -> None:
        sent = self._tags.get("mixtune.files", "").split()
        changed = [name for name, version in versions.items() if version not in sent]
        for name in changed:
            artifacts.send_file(self._client, self.run_id, self._folder.path / name)
        if set(changed) & set(artifacts.predictions(self._folder)):
            tables = artifacts.send_tables(self._client, self.run_id, self._folder)
            self._set_tags({"mlflow.loggedArtifacts": [{"path": path, "type": "table"} for path in tables]})
        if changed:
            self._set_tags({"mixtune.files": " ".join(versions.values())})

    def _send_model(self) -> None:
        tracking = self._tracking
        if (tracking.log_model or tracking.register_model) and "mixtune.model" not in self._tags:
            self._set_tags({"mixtune.model": artifacts.send_model(tracking, self._run, self._folder.model)})
        registered = self._tags.get("mixtune.registered_model", "")
        if tracking.register_model and not registered.startswith(f"models:/{tracking.register_model}/"):
            uri = artifacts.register_model(tracking, self._tags["mixtune.model"])
            self._set_tags({"mixtune.registered_model": uri})
