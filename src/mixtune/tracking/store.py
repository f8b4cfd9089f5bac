"""Open an MLflow store, and find the one run that stands for a folder."""

import contextlib
import functools
import getpass
import platform
import re
import subprocess
import uuid
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from mixtune import files
from mixtune.errors import UserError
from mixtune.runs import stored
from mixtune.runs.folder import RunFolder

FORMAT_VERSION = 1
_SQLITE = "sqlite:///"
_LIBRARIES = "mixtune torch transformers tokenizers accelerate datasets peft deepspeed ray hydra-core mlflow"


def _database(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


@functools.cache
def connect(uri: str) -> MlflowClient:
    database = _database(uri)
    if database is None:
        return MlflowClient(uri, registry_uri=None if uri.startswith("databricks") else uri)
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    database.parent.mkdir(parents=True, exist_ok=True)
    # MLflow's migrations survive neither a second process that runs them too nor being killed halfway.
    with filelock.FileLock(database.with_name(f".{database.name}.lock")):
        if not database.exists():
            with files.atomic(database) as scratch:
                SqlAlchemyStore(f"{_SQLITE}{scratch}", _artifact_root(database)).engine.dispose()
        return MlflowClient(uri, registry_uri=uri)


def _artifact_root(database: Path) -> str:
    return str(database.parent / "mlartifacts")


def _experiment_id(uri: str, name: str) -> str:
    client, database = connect(uri), _database(uri)
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            # Without this tag the UI may open on its pages for traces rather than on the runs.
            kind = {"mlflow.experimentKind": "finetuning"}
            return client.create_experiment(name, database and _artifact_root(database), kind)
        except MlflowException:
            experiment = client.get_experiment_by_name(name)  # Another job may have just made it.
            if experiment is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise UserError(f"the experiment '{name}' was deleted. Restore it, or set tracking.experiment.")
    return experiment.experiment_id


def find_or_create_run(uri: str, experiment: str, folder: RunFolder) -> Any:
    """The folder's run. It is found by a tag, so that a reply lost on the way cannot make a second one."""
    client, experiment_id = connect(uri), _experiment_id(uri, experiment)
    file = folder.path / ".tracking.json"
    with filelock.FileLock(folder.path / ".tracking.json.lock"):
        if not file.exists():
            files.write_json(file, {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex})
        remedy = "remove it to log the folder as a new MLflow run"
        known_as = stored.read_json(file, FORMAT_VERSION, {"id": str}, remedy)["id"]
        if not re.fullmatch("[0-9a-f]{32}", known_as):
            raise stored.Damaged(file, "its id is not one", remedy)
        if runs := client.search_runs([experiment_id], f"tags.`mixtune.id` = '{known_as}'"):
            return client.get_run(runs[0].info.run_id)
        tags = {"mixtune.id": known_as, **_provenance()}
        return client.create_run(experiment_id, tags=tags, run_name=folder.path.name)


@functools.cache
def _provenance() -> dict[str, str]:
    tags = {"mlflow.source.name": "mixtune", "mlflow.source.type": "LOCAL"}
    tags["version.python"] = platform.python_version()
    for library in _LIBRARIES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            tags[f"version.{library}"] = metadata.version(library)
    with contextlib.suppress(KeyError, OSError):
        tags["mlflow.user"] = getpass.getuser()
    if commit := _git(Path.cwd(), "rev-parse", "HEAD"):
        tags["mlflow.source.git.commit"] = commit
        tags["mlflow.source.git.dirty"] = str(bool(_git(Path.cwd(), "status", "--porcelain", "-uno"))).lower()
    here = Path(__file__)
    if _git(here.parent, "ls-files", here.name):
        tags["version.mixtune_commit"] = _git(here.parent, "rev-parse", "HEAD")
    return tags


def _git(folder: Path, *arguments: str) -> str:
    """What git prints, or nothing where there is no git or no repository."""
    try:
        command = ["git", "--no-optional-locks", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
