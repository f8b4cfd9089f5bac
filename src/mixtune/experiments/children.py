"""What sweeps, searches and pipelines share: jobs under one parent run, of which a rerun does the rest."""

import dataclasses
import io
import json
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from typing import Any

import filelock
from omegaconf import DictConfig, OmegaConf

from mixtune import console
from mixtune.config import chosen, compose, keys
from mixtune.config.keys import Affects
from mixtune.config.overrides import override, public_command
from mixtune.config.schema import Config
from mixtune.config.tracking import Tracking
from mixtune.errors import Interrupted, JobFailed, LostSight, UserError, explain
from mixtune.redaction import redact
from mixtune.runs import text
from mixtune.runs.folder import RunFolder
from mixtune.runs.settings import settings
from mixtune.runs.stored import Damaged
from mixtune.tracking.tracker import Tracker

# The jobs of the command that runs now, a line each. It is a file because jobs may run in other processes.
_JOBS_FILE = ".jobs.jsonl"


def shared_config(composed: DictConfig) -> Config:
    """The keys that belong to the parent. The others may be incomplete until a job sets them."""
    names = ("tracking", "report")
    with compose.readable_errors():
        values: Any = {name: OmegaConf.to_container(composed[name], resolve=True) for name in names}
        config = keys.build(Config, {"task": composed.task, **values})
    config.tracking.check("tracking")
    config.report.check("report")
    return config


def share_store(config: Config, shared: Tracking) -> None:
    if (config.tracking.uri, config.tracking.experiment) != (shared.uri, shared.experiment):
        console.notice(f"this job is logged with its parent, in the experiment '{shared.experiment}'.")
    config.tracking = dataclasses.replace(
        config.tracking, kind=shared.kind, uri=shared.uri, experiment=shared.experiment
    )


def check_kind(folder: RunFolder, kind: str) -> None:
    if folder.summary_file.exists() and (stored := folder.summary().get("kind", "run")) != kind:
        raise UserError(f"{folder.path} holds a {stored}, not a {kind}. Give the {kind} another folder.")


@contextmanager
def parent_run(tracking: Tracking, folder: RunFolder, kind: str, command: list[str]) -> Iterator[None]:
    """Claim `folder` for a sweep, a search or a pipeline, and keep its status and its MLflow run true."""
    with folder.claim():
        check_kind(folder, kind)
        (folder.path / _JOBS_FILE).write_bytes(b"")
        folder.update_summary(kind=kind, status="running", command=command)
        with Tracker(tracking, folder):
            status = "failed"
            try:
                yield
                status = "finished"
            except (KeyboardInterrupt, JobFailed) as error:
                status = "failed" if isinstance(error, JobFailed) else "interrupted"
                error.__notes__ = [f"To continue this {kind}: {shlex.join(public_command(command))}"]
                raise
            finally:
                folder.update_summary(status=status)
                patience = 0 if status == "interrupted" else tracking.patience
                # Once one cannot be sent, each of the others would only wait as long again.
                all(Tracker(tracking, job, folder, name).catch_up(patience) for name, job in jobs(folder))


def jobs(parent: RunFolder) -> list[tuple[str, RunFolder]]:
    """The name and the folder of each job that this command has reached."""
    named: dict[str, str] = {}
    for line in (parent.path / _JOBS_FILE).read_bytes().splitlines():
        named.setdefault(*json.loads(line))
    return [(name, RunFolder(parent.path / folder)) for folder, name in named.items()]


def register(parent: RunFolder, name: str, folder: RunFolder) -> None:
    folder.path.mkdir(exist_ok=True)
    with (parent.path / _JOBS_FILE).open("a") as file:
        file.write(json.dumps([folder.path.name, name]) + "\n")
    _set_damaged_aside(folder)


def _lock(parent: RunFolder, digest: str) -> filelock.BaseFileLock:
    # Two points of a grid can be one job, when an option ignores the key that tells them apart.
    return filelock.FileLock(parent.path / f".{digest}.lock")


@contextmanager
def claimed(parent: RunFolder, name: str, folder: RunFolder) -> Iterator[None]:
    """Wait for any other job that works in `folder`."""
    with _lock(parent, folder.path.name):
        register(parent, name, folder)
        yield


@contextmanager
def _job_folder(parent: RunFolder, name: str, digest: str) -> Iterator[RunFolder]:
    with _lock(parent, digest):
        readable = re.sub(r"[^A-Za-z0-9.]+", "_", name).strip("_.")[:100] or "job"
        # The digest alone finds the folder, since a job's name changes when the grid grows.
        folder = RunFolder(next(parent.path.glob(f"*-{digest}"), parent.path / f"{readable}-{digest}"))
        register(parent, name, folder)
        yield folder


def _set_damaged_aside(folder: RunFolder) -> None:
    """These files are written anew when the job is run again, which repeats no finished work."""
    readers = {folder.summary_file: folder.summary, folder.config_file: folder.read_config}
    for path, read in (readers | {folder.plan_file: folder.plan}).items():
        try:
            if path.exists():
                read()
        except Damaged:
            console.notice(f"{path} is damaged. It is kept as {path.name}.damaged, and written anew.")
            path.replace(f"{path}.damaged")


def run_child(
    parent: RunFolder,
    name: str,
    config: Config,
    command: list[str],
    swept: Collection[str] = (),
    quiet: bool = False,
) -> RunFolder:
    """Run or continue one job, unless it is finished. A failure is recorded in its folder, not raised."""
    from mixtune.tasks import job

    with _job_folder(parent, name, folder_digest(parent, config, swept)) as folder:
        if job.is_finished(config, folder):
            console.say(f"== {name}: finished already")
            job.notice_changed_data(config, folder)
            return folder
        console.say(f"\n== {name}")
        command = [*command, override("hydra.run.dir", folder.path)]
        with recording(folder, name, command), redirect_stdout(io.StringIO()) if quiet else nullcontext():
            job.run(config, folder, command, parent, name)
    return folder


def refuse_child(parent: RunFolder, name: str, command: list[str], error: UserError) -> None:
    """Record a job whose config is wrong as failed."""
    with _job_folder(parent, name, text.digest(json.dumps(command), 12)) as folder:
        _record_failure(folder, name, command, error)


@contextmanager
def recording(folder: RunFolder, name: str, command: list[str]) -> Iterator[None]:
    """A failure within is recorded in the job's folder, and not raised. A lost job ends the command."""
    try:
        yield
    except LostSight as error:
        _record_failure(folder, name, command, error)
        console.notice("no further job is started while that one is out of sight.")
        raise Interrupted from None  # Hydra goes on to the next job after any Exception.
    except Exception as error:
        _record_failure(folder, name, command, error)


def _record_failure(folder: RunFolder, name: str, command: list[str], error: Exception) -> None:
    console.error(f"{name}: {explain(error)}")
    folder.update_summary(status="failed", command=command, error=redact(str(error) or repr(error)))


def identity(config: Config, also: Collection[str] = ()) -> str:
    """A hash of the keys that affect the job's result, and of the speed keys at or under those in `also`."""
    return text.digest(json.dumps(stated(config, also)), 12)


def stated(config: Config, also: Collection[str]) -> list[Any]:
    # Defaults are left out, so that a release with a new key still knows the jobs of the one before.
    values = []
    for key, setting in sorted(settings(config).items()):
        is_swept = any(f"{key}.".startswith(f"{other}.") for other in also)
        if not setting.is_default and (is_swept or setting.affects is not Affects.SPEED):
            values.append((key, setting.value))
    return [list(config.mixture.sources), values]


def folder_digest(parent: RunFolder, config: Config, also: Collection[str]) -> str:
    """The hash that ends the job folder's name."""
    if parent.summary()["format_version"] > 1:
        return identity(config, also)
    # Version 1 hashed the keys in other ways, so its jobs are found by the configs that they stored.
    digest = identity(chosen.without_fixed_defaults(config), also)
    if any(parent.path.glob(f"*-{digest}")):
        return digest
    for folder in map(RunFolder, sorted(parent.path.glob("*-*/"))):
        # A later task=infer rewrites config.yaml, and never training.json.
        for read in (folder.read_config, folder.training_config):
            with suppress(UserError):
                if (stored := read()) and identity(chosen.without_fixed_defaults(stored), also) == digest:
                    return folder.path.name.rpartition("-")[2]
    return digest
