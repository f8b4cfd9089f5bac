"""`pipeline=<name>`: stages that run in order, each in its own folder, under one parent run."""

import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from mixtune import console, tasks
from mixtune.config.schema import Config
from mixtune.config.tracking import Tracking
from mixtune.data.builder.identity import hash_file
from mixtune.errors import Altered, UserError
from mixtune.experiments import children, rehearsal, stages
from mixtune.experiments.stages import Stage, blamed
from mixtune.redaction import public
from mixtune.report import trail
from mixtune.runs import continuing, lineage, settings, status, text
from mixtune.runs.folder import REPLACED, RunFolder
from mixtune.tasks import export, job
from mixtune.tracking.tracker import Tracker

_SCORING = ("run", "train", "infer", "benchmark")
# These keep no record of their own, so the pipeline keeps one.
_RECORDED_HERE = ("export", "audit")
_KEYED = (*_RECORDED_HERE, "search")  # These do not compare their own configs, so `_key` stands for them.
_WITH_A_RECORD = (*_SCORING, *_KEYED)


def run(
    composed: DictConfig, folder: RunFolder, command: list[str], cleaned: list[str], folders: Sequence[Path]
) -> None:
    tracking = children.shared_config(composed).tracking
    listed = stages.read(composed, cleaned, folders, lambda name, _: RunFolder(folder.path / name))
    with folder.claim():
        children.check_kind(folder, "pipeline")
        outdated, pending = check(listed)
        if composed.task != "run":
            for stage in listed:
                with blamed(stage.name):
                    rehearsal.preview(stage, pending, composed.task, command)
                if stage not in pending:
                    console.say("It is finished, and would not run again.")
                elif stage in outdated:
                    console.say(f"It would be run again ({outdated[stage]}).")
            return
        _set_aside(outdated, folder, tracking)
    with children.parent_run(tracking, folder, "pipeline", command):
        trainings = [stage.name for stage in listed if stage.trains]
        folder.update_summary(
            pipeline=[stage.name for stage in listed],
            last_training=trainings[-1] if trainings else None,
            metrics=dict.fromkeys(folder.summary()["metrics"]),
        )
        for stage in listed:
            if stage.config.task in _WITH_A_RECORD:
                children.register(folder, stage.name, stage.folder)
            with blamed(stage.name):
                run_stage(stage, listed, folder, tracking, command, stage.name)
        folder.update_summary(metrics=metrics(listed))
        console.say()
        trail.write(folder, folder)


def metrics(listed: Sequence[Stage]) -> dict[str, Any]:
    """Each has the value of the last stage that measured it."""
    return {name: value for stage in listed for name, value in stage.folder.summary()["metrics"].items()}


def check(listed: Sequence[Stage], may_replace: bool = True) -> tuple[dict[Stage, str], set[Stage]]:
    """Check them all. Returns those whose work is outdated, each with the reason, and all that must run."""
    outdated: dict[Stage, str] = {}
    pending: set[Stage] = set()
    anew: set[Stage] = set()  # Those whose result will be another than what later ones were made from.
    for stage in listed:
        with blamed(stage.name):
            has_work = stage.folder.holds_run() or "kind" in stage.folder.summary()
            if has_work and may_replace:
                causes = [f"it follows '{other.name}'" for other in stage.after if other in anew]
                if cause := (causes[0] if causes else _change(stage, pending)):
                    outdated[stage] = cause
            if stage in outdated or not _is_finished(stage):
                pending.add(stage)
                if stage in outdated or not (stage.trains and stage.folder.model.exists()):
                    anew.add(stage)
                if stage in outdated or not has_work:
                    rehearsal.check(stage, _unready(stage, pending, anew))
    return outdated, pending


def _unready(stage: Stage, pending: set[Stage], anew: set[Stage]) -> set[Stage]:
    """A training that has only its scoring left has its model."""
    is_model_there = stage.start not in anew and stage.start not in stage.reads
    return pending - {stage.start} if is_model_there else pending


def _change(stage: Stage, pending: set[Stage]) -> str | None:
    """Why the work in its folder is not what its config asks for."""
    config, folder = stage.config, stage.folder
    was = folder.read_config().task if folder.config_file.exists() else config.task
    if was != config.task and not (stage.trains and was in ("run", "train")):
        return f"it was task={was}"
    if stage.start and folder.training_file.exists():
        ids = [ancestor["id"] for ancestor in lineage.before(folder)]
        if lineage.training_id(stage.start.folder) not in ids:
            return f"'{stage.start.name}' has another model"
    if config.task not in tasks.JOBS:
        return None if folder.summary().get("stage", {}).get("key") == _key(stage) else "its input changed"
    try:
        if not pending.intersection(stage.reads):
            job.check(continuing.as_begun(config, folder), folder)
    except Altered as error:
        if stage.trains and not error.is_training:  # Other scores are no reason to train again.
            raise
        return "; ".join(error.changes)
    return None


def _key(stage: Stage) -> str:
    config = stage.config
    trainings = [lineage.training_id(x.folder) for x in stage.after if x.folder.training_file.exists()]
    sources = config.mixture.sources.values()
    paths = [config.inference.data.path, *(path for x in sources for path in (x.path, x.eval_path))]
    audited = [x for x in paths if x and os.path.isfile(x)] if config.task == "audit" else []
    hashes = [hash_file(path, config.cache_dir) for path in audited]
    return digest(config, stage.folder.path.parent, (), trainings + hashes)


def digest(config: Config, within: Path, also: Sequence[str], more: Sequence[str] = ()) -> str:
    """Of all that a stage's result depends on. Its paths count from `within`, which may move."""
    own = getattr(config, config.task) if config.task in _KEYED else None
    if config.task == "export":
        config = Config(model=config.model)
    parts = [children.stated(config, also), own and public(dataclasses.asdict(own)), more]
    return text.digest(json.dumps(parts).replace(json.dumps(str(within))[:-1], '"'), 12)


def _is_finished(stage: Stage) -> bool:
    config, folder = stage.config, stage.folder
    if config.task in _KEYED:
        has_result = config.task != "export" or export.path(config, folder).exists()
        return has_result and folder.holds_run() and folder.summary()["status"] == "finished"
    if config.task not in _SCORING or not folder.holds_run() or not job.is_finished(config, folder):
        return False
    stored = folder.read_config()
    is_scored_alike = stored.inference.scoring == config.inference.scoring
    has_benchmarks = not config.benchmarks or stored.benchmark == config.benchmark
    return is_scored_alike and has_benchmarks and (folder.model.exists() or not stage.trains)


def _set_aside(outdated: dict[Stage, str], folder: RunFolder, tracking: Tracking) -> None:
    places = (folder.path / REPLACED / str(number) for number in itertools.count(1))
    aside = next(place for place in places if not place.exists())
    for stage, cause in outdated.items():
        console.notice(
            f"stage '{stage.name}' is run again ({cause}). What it had is in {aside / stage.name}."
        )
    for stage in reversed(outdated):  # So that no stage is left without those that it was made from.
        with stage.folder.claim():
            aside.mkdir(parents=True, exist_ok=True)
            stage.folder.path.rename(aside / stage.name)
    for stage in outdated:
        if (moved := RunFolder(aside / stage.name)).summary().get("mlflow_run_id"):
            only_mlflow = Tracking(tracking.kind, tracking.uri, tracking.experiment)
            Tracker(only_mlflow, moved, folder, f"{stage.name} (replaced)").catch_up(0)


def run_stage(
    stage: Stage,
    listed: Sequence[Stage],
    parent: RunFolder,
    tracking: Tracking,
    command: list[str],
    name: str,
) -> None:
    """Run or continue it, unless it is finished."""
    config, folder = stage.config, stage.folder
    children.share_store(config, tracking)
    is_finished = _is_finished(stage)
    folder.path.mkdir(exist_ok=True)
    if config.task in _WITH_A_RECORD:
        about = {"name": stage.name, "after": [other.folder.path.name for other in stage.after]}
        is_last = [stage] == [other for other in listed if other.config.task in _SCORING][-1:]
        # A search would take a summary without its kind for a run's.
        kind = {"kind": "search"} if config.task == "search" else {}
        folder.update_summary(stage=about | {"is_last": is_last, "key": _key(stage)}, **kind)
    if is_finished:
        console.say(f"== {name}: finished already")
        return
    console.say(f"\n== {name}")
    if config.task in tasks.JOBS:
        job.run(config, folder, command, parent, name)
    elif config.task in _RECORDED_HERE:
        folder.write_config(config)
        with Tracker(config.tracking, folder, parent, name), status.command(folder, command, True):
            tasks.module(config.task).run(config, folder, command)
    else:
        config.report.runs = config.report.runs or [str(parent.path)]
        tasks.module(config.task).run(config, folder, command)


def run_in_sweep(
    composed: DictConfig,
    cleaned: list[str],
    folders: Sequence[Path],
    parent: RunFolder,
    tracking: Tracking,
    command: list[str],
    varied: dict[str, str],
) -> dict[str, Any] | None:
    """One job of a sweep, which shares each stage with the others that have it. None if it failed."""
    also = [key.split(".", 3)[-1] if key.startswith("pipeline.") else key for key in varied]

    def folder_of(name: str, config: Config) -> RunFolder:
        if config.task not in (*_SCORING, *_RECORDED_HERE):
            raise UserError(f"task={config.task} cannot be part of a sweep. Run it without --multirun.")
        return RunFolder(parent.path / f"{name}-{digest(config, parent.path, also)}")

    listed = stages.read(composed, cleaned, folders, folder_of)
    check(listed, may_replace=False)
    for at, stage in enumerate(listed):
        later = tuple(f"pipeline.stages.{other.name}." for other in listed[at + 1 :])
        own = {key: value for key, value in varied.items() if not key.startswith(later)}
        name = f"{stage.name} {settings.label(own)}".strip()
        with children.claimed(parent, name, stage.folder), children.recording(stage.folder, name, command):
            if stage.config.task in _SCORING and _is_finished(stage):
                job.notice_changed_data(stage.config, stage.folder)
            run_stage(stage, listed, parent, tracking, command, name)
        if stage.folder.summary()["status"] != "finished":
            return None
    return metrics(listed)
