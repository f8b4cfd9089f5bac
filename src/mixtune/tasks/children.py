"""What a sweep and a search share: a folder of jobs under one parent run, in which a rerun does the rest."""

import io
import json
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import filelock

from mixtune import console
from mixtune.config.overrides import quote
from mixtune.config.schema import Config
from mixtune.errors import JobFailed, UserError, explain
from mixtune.redaction import redact
from mixtune.tracking import names
from mixtune.tracking.folder import RunFolder
from mixtune.tracking.settings import settings
from mixtune.tracking.tracker import Tracker

# The jobs of the command that runs now, a line each. It is a file because jobs may run in other processes.
_LEDGER = ".jobs.jsonl"


@contextmanager
def parent_run(config: Config, folder: RunFolder, kind: str, command: list[str]) -> Iterator[None]:
    """Claim `folder` for a sweep or a search, and keep its status and its MLflow run true."""
    with folder.claim():
        if folder.summary_file.exists() and (found := folder.summary().get("kind", "run")) != kind:
            raise UserError(f"{folder.path} holds a {found}, not a {kind}. Give the {kind} another folder.")
        (folder.path / _LEDGER).write_bytes(b"")
        folder.update_summary(kind=kind, status="running", command=command)
        with Tracker(config, folder):
            status = "failed"
            try:
                yield
                status = "finished"
            except (KeyboardInterrupt, JobFailed) as error:
                status = "failed" if isinstance(error, JobFailed) else "interrupted"
                error.__notes__ = [f"To continue this {kind}: {shlex.join(command)}"]
                raise
            finally:
                folder.update_summary(status=status)
                patience = 0 if status == "interrupted" else config.tracking.patience
                # Once one cannot be sent, each of the others would only wait as long again.
                all(Tracker(config, job, folder, name).catch_up(patience) for name, job in jobs(folder))


def jobs(parent: RunFolder) -> list[tuple[str, RunFolder]]:
    """The name and the folder of each job that this command has reached."""
    named: dict[str, str] = {}
    for line in (parent.path / _LEDGER).read_bytes().splitlines():
        named.setdefault(*json.loads(line))
    return [(name, RunFolder(parent.path / folder)) for folder, name in named.items()]


def identity(config: Config, also: Collection[str] = ()) -> str:
    """A digest of what the job would find, and of the free keys at or under those in `also`."""
    # Defaults are left out, so that a release with a new key still knows the jobs of the one before.
    chosen = [
        (key, setting.value)
        for key, setting in settings(config).items()
        if not setting.is_default
        and (not setting.is_free or any(f"{key}.".startswith(f"{other}.") for other in also))
    ]
    return names.digest(json.dumps(chosen), 12)


@contextmanager
def _job_folder(parent: RunFolder, name: str, digest: str) -> Iterator[RunFolder]:
    # Two points of a grid can be one job, when an option ignores the key that tells them apart.
    with filelock.FileLock(parent.path / f".{digest}.lock"):
        readable = re.sub(r"[^A-Za-z0-9.]+", "_", name).strip("_.")[:100] or "job"
        # The digest alone finds the folder, since a job's name changes when the grid grows.
        folder = RunFolder(next(parent.path.glob(f"*-{digest}"), parent.path / f"{readable}-{digest}"))
        folder.path.mkdir(exist_ok=True)
        with (parent.path / _LEDGER).open("a") as ledger:
            ledger.write(json.dumps([folder.path.name, name]) + "\n")
        yield folder


def run_child(
    parent: RunFolder, name: str, config: Config, digest: str, command: list[str], quiet: bool = False
) -> RunFolder:
    """Run or continue one job, unless it is finished. A failure is recorded in its folder, not raised."""
    from mixtune.tasks import job

    with _job_folder(parent, name, digest) as folder:
        if folder.summary()["status"] == "finished":
            console.say(f"== {name}: finished already")
            _check_data(config, folder)
            return folder
        console.say(f"\n== {name}")
        command = [*command, override("hydra.run.dir", folder.path)]
        try:
            with redirect_stdout(io.StringIO()) if quiet else nullcontext():
                job.run(config, folder, command, parent, name)
        except Exception as error:
            _record_failure(folder, name, command, error)
    return folder


def _check_data(config: Config, folder: RunFolder) -> None:
    from mixtune.tasks import continuing

    try:
        continuing.check(config, folder)
    except UserError as error:
        # Its config is the same, so the reason is its data; the advice that follows is for a single run.
        reason = " ".join(line.strip() for line in str(error).splitlines()[1:-1]) or error
        console.notice(f"{folder.path} is kept as it is ({reason}). Remove it to run the job again.")


def refuse_child(parent: RunFolder, name: str, command: list[str], error: UserError) -> None:
    """Record a job whose config is wrong as failed."""
    with _job_folder(parent, name, names.digest(json.dumps(command), 12)) as folder:
        _record_failure(folder, name, command, error)


def _record_failure(folder: RunFolder, name: str, command: list[str], error: Exception) -> None:
    console.error(f"{name}: {explain(error)}")
    folder.update_summary(status="failed", command=command, error=redact(str(error) or repr(error)))


def override(key: str, value: Any) -> str:
    """An override that Hydra reads back as `value`."""
    if not isinstance(value, Path | str):
        return f"{key}={json.dumps(value)}"
    plain = re.fullmatch(r"[\w./-]+", str(value), re.ASCII)
    return f"{key}={value if plain else quote(str(value))}"
