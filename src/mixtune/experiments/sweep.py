"""`mixtune -m`: Hydra's sweeper and launcher run the jobs; the parent run, report and status are ours."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from mixtune import console, tasks
from mixtune.config import compose
from mixtune.config.overrides import override, public_value, unescaped
from mixtune.config.schema import Config
from mixtune.errors import JobFailed, UserError, suggest
from mixtune.experiments import children, submitting
from mixtune.launch import stop
from mixtune.runs import settings
from mixtune.runs.folder import RunFolder

compose.register()  # At import, because the workers of a parallel launcher compose too.


def run(overrides: Sequence[str], config_dir: str | Path | None = None) -> Path:
    """Run the sweep that the cleaned `overrides` describe, or what is left of it. Returns its folder."""
    folders = compose.search_folders(config_dir)
    program = ["mixtune", *(["--config-dir", str(folders[0])] if config_dir else [])]
    with compose.initialized(folders):
        engine = GlobalHydra.instance().hydra
        assert engine
        master = engine.compose_config(compose.PRIMARY, list(overrides), RunMode.MULTIRUN)
        swept = _swept_keys(master)
        shared = _shared_config(master, swept)
        folder = RunFolder(Path(master.hydra.sweep.dir).expanduser())
        pinned = [override for override in overrides if not override.lstrip("+").startswith("hydra.sweep.")]
        pinned.append(override("hydra.sweep.dir", folder.path))
        optimises = not master.hydra.sweeper._target_.endswith(".BasicSweeper")
        job = _Job(folder.path, shared, swept, program, optimises, folders)
        command, is_named = (
            [*program, "--multirun", *pinned],
            "hydra.sweep.dir" in settings.parse_overrides(overrides),
        )
        if elsewhere := submitting.submitted(master, command, folder.path, is_named, swept):
            return elsewhere
        with children.parent_run(shared.tracking, folder, "sweep", command):
            try:
                engine.multirun(compose.PRIMARY, job, pinned + _hydra_overrides(master, shared, overrides))
            except ValueError:
                # Optuna asks for its best trial even when every one has failed.
                if not _failed(folder) or len(_failed(folder)) < len(children.jobs(folder)):
                    raise
            _finish(shared, folder)
    return folder.path


def _swept_keys(master: DictConfig) -> list[str]:
    listed = [f"{key}={value}" for key, value in (master.hydra.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create().parse_overrides([*listed, *master.hydra.overrides.task])
    return [unescaped(override.key_or_group) for override in parsed if override.is_sweep_override()]


def _shared_config(master: DictConfig, swept: list[str]) -> Config:
    for key in filter(settings.is_bookkeeping, swept):
        advice = f"Name a stage before it, as in ship.{key}" if master.pipeline.get("stages") else ""
        raise UserError(
            f"{key} cannot be swept: all jobs of a sweep share it. {advice or 'Give it one value'}."
        )
    config = children.shared_config(master)
    if master.pipeline.get("stages") and config.task != "run":
        raise UserError(f"a sweep over a pipeline takes no task={config.task}. Its stages have their own.")
    _check_task(config)
    if config.task in ("plan", "prepare"):
        config.tracking.kind = "none"
    return config


def _check_task(config: Config) -> None:
    if config.task not in tasks.JOBS:
        raise UserError(f"task={config.task} cannot be part of a sweep. Run it without --multirun.")


def _hydra_overrides(master: DictConfig, shared: Config, overrides: Sequence[str]) -> list[str]:
    given = settings.parse_overrides(overrides)
    if "hydra.sweep.subdir" in given:
        console.notice("hydra.sweep.subdir is ignored: a job's folder is named by its settings.")
    added = ["hydra.sweep.subdir=."]
    sweeper = master.hydra.sweeper
    if sweeper._target_.endswith(".OptunaSweeper"):
        if "hydra.sweeper.direction" not in given and not shared.report.minimise:
            added.append("hydra.sweeper.direction=maximize")
        # With the same seed and the finished jobs' results, a rerun draws the same trials.
        if "seed" in sweeper.sampler and sweeper.sampler.seed is None:
            added.append("hydra.sweeper.sampler.seed=0")
    return added


@dataclasses.dataclass
class _Job:
    """Hydra's task function. A parallel launcher pickles it and calls it in another process."""

    folder: Path
    shared: Config
    swept: list[str]
    program: list[str]
    optimises: bool
    folders: list[Path]

    def __call__(self, composed: DictConfig) -> float | None:
        """The job's metric, or None if it failed: an exception would stop some sweepers."""
        stop.install()
        parent = RunFolder(self.folder)
        # Hydra's own record has every argument as it was typed. summary.json has the command.
        (parent.path / "multirun.yaml").unlink(missing_ok=True)
        overrides = list(HydraConfig.get().overrides.task)
        given = settings.parse_overrides(overrides)
        varied = {key: public_value(key, given[key]) for key in self.swept if key in given}
        name = settings.label(varied) or "job"
        command = [*self.program, *overrides]
        try:
            metrics = self._run(composed, overrides, name, command, varied)
        except UserError as error:
            children.refuse_child(parent, name, command, error)
            return None
        if metrics is None:
            return None
        metric = self.shared.report.metric
        if self.optimises and metric not in metrics:
            raise UserError(f"report.metric: the run has no '{metric}'. {suggest(metric, metrics)}")
        return metrics.get(metric)

    def _run(
        self,
        composed: DictConfig,
        overrides: list[str],
        name: str,
        command: list[str],
        varied: dict[str, str],
    ) -> dict[str, Any] | None:
        parent, tracking = RunFolder(self.folder), self.shared.tracking
        if composed.pipeline.get("stages"):
            from mixtune.experiments import pipeline

            return pipeline.run_in_sweep(composed, overrides, self.folders, parent, tracking, command, varied)
        config = compose.resolve(composed)
        _check_task(config)
        children.share_store(config, tracking)
        swept = self.swept
        if "experiment" in swept:  # An experiment may set any key.
            swept = [field.name for field in dataclasses.fields(config)]
        summary = children.run_child(parent, name, config, command, swept).summary()
        return summary["metrics"] if summary["status"] == "finished" else None


def _failed(folder: RunFolder) -> list[str]:
    return [name for name, job in children.jobs(folder) if job.summary()["status"] != "finished"]


def _finish(shared: Config, folder: RunFolder) -> None:
    from mixtune.report import output

    failed, total = _failed(folder), len(children.jobs(folder))
    finished = [job.summary() for name, job in children.jobs(folder) if name not in failed]
    has_results = any(summary.get("stage", {}).get("is_last", True) for summary in finished)
    if has_results and shared.task not in ("plan", "prepare"):
        console.say()
        output.write(shared.report, [folder.path], folder)
    if failed:
        raise JobFailed(f"{len(failed)} of {total} jobs failed: {'; '.join(failed)}.")
