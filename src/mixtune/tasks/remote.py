"""A job on a machine that shares no disk with this one: what is sent, and what is done on its return."""

import dataclasses
import glob
import importlib.util
import json
import os
import shlex
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from mixtune import console, files
from mixtune.config import keys
from mixtune.config.keys import Affects
from mixtune.config.overrides import public_command
from mixtune.config.ranks import Parcel
from mixtune.config.schema import Config
from mixtune.config.tracking import Tracking
from mixtune.errors import UserError
from mixtune.imports import STORED_CODE
from mixtune.launch.launchers.sagemaker import STATE
from mixtune.redaction import hide, public
from mixtune.runs import lineage, settings, text
from mixtune.runs.folder import RunFolder
from mixtune.tracking.tracker import Tracker

_MAY_BE_LOCAL = ("name", "model", "chat_template", "teacher", "exclude")
_NOT_READ = ("cache_dir", "tracking", "report", "export", "audit", "chat", "launcher")


@dataclasses.dataclass
class RemoteJob:
    config: Config
    folder: Path
    command: list[str]


def identity(config: Config) -> str:
    bearing = {key: x.value for key, x in settings.settings(config).items() if x.affects is not Affects.SPEED}
    return text.digest(json.dumps(public(bearing), default=str), 16)


def is_wanted(config: Config, folder: RunFolder) -> bool:
    """Whether the job is for another machine. Raises if it must not run here either."""
    if config.task in ("plan", "prepare") and not (folder.path / STATE).exists():
        return False
    if config.launcher.takes_commands:
        raise UserError(
            f"launcher={config.launcher.kind} takes a whole command. Set it for all jobs and stages."
        )
    only_asks = config.only_scores and not config.inference.is_local
    if config.launcher.takes_jobs and config.task not in ("plan", "prepare") and not only_asks:
        return True
    if (folder.path / STATE).exists():
        raise UserError(
            f"a SageMaker job has {folder.path}. Fetch its result first, with its own command. If that job "
            f"is gone, remove {STATE} there."
        )
    return False


def run(config: Config, folder: RunFolder, command: list[str], tracker: Tracker) -> None:
    modules = {path: "site-packages" in path.parts for path in _modules(config)}
    own = [path for path, is_installed in modules.items() if not is_installed]
    packages = metadata.packages_distributions() if any(modules.values()) else {}
    names = {name for path in modules.keys() - own for name in packages.get(path.stem, ())} - {"torch"}
    pins = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in sorted(names)]
    inputs, again = list(dict.fromkeys([*_files(config), *own])), shlex.join(public_command(command))
    parcel = Parcel(folder.path, inputs, [str(path.parent) for path in own], pins, identity(config), again)
    # The MLflow server may be out of its reach. The folder has all that is logged.
    job = RemoteJob(dataclasses.replace(config, tracking=Tracking(kind="none")), folder.path, command)
    before = folder.summary_file.exists() and folder.summary_file.stat().st_mtime_ns
    try:
        if config.launcher.run_job(f"{__name__}:main", job, parcel):
            folder.update_summary(remote=parcel.identity)
    finally:
        has_returned = folder.summary_file.exists() and folder.summary_file.stat().st_mtime_ns != before
        if has_returned and folder.config_file.exists():
            if folder.summary()["status"] == "running":
                folder.update_summary(status="interrupted")
            folder.write_config(dataclasses.replace(folder.read_config(), tracking=config.tracking))
            tracker.catch_up(config.tracking.patience)
            console.say(f"The run folder is back in {folder.path}")


def main(job: RemoteJob) -> None:
    """On the other machine."""
    from mixtune.tasks.job import run

    hide(job.config.to_dict())
    run(job.config, RunFolder(job.folder), job.command)


def _values(config: Config) -> Iterator[tuple[keys.Entry, str]]:
    for entry in keys.entries(config):
        if not entry.key.startswith(_NOT_READ):
            values = entry.value if isinstance(entry.value, list) else [entry.value]
            yield from ((entry, value) for value in values if isinstance(value, str))


def _files(config: Config) -> Iterator[Path]:
    for entry, value in _values(config):
        if keys.rules(entry.field).path and "://" not in value:
            # One that is missing is kept, to be refused.
            yield from map(
                Path, [value] if os.path.exists(value) else glob.glob(value, recursive=True) or [value]
            )
        elif entry.field.name in _MAY_BE_LOCAL and os.path.isabs(value) and os.path.exists(value):
            yield from _of_model(Path(value))
        elif (file := value.rpartition(":")[0]).endswith(STORED_CODE):
            yield Path(file)


def _of_model(path: Path) -> Iterator[Path]:
    """With an adapter's base, and the record of the run that trained it, for the lineage."""
    yield path
    if path.is_dir() and (run := lineage.run_of(str(path))):
        yield from filter(Path.exists, (run.training_file, run.config_file, run.summary_file, run.plan_file))
    if (adapter := path / "adapter_config.json").exists():
        base = Path(files.read_json(adapter).get("base_model_name_or_path") or "")
        yield from [base] if base.is_absolute() and base.exists() else []


def _modules(config: Config) -> Iterator[Path]:
    """The file or the package of each function that the config names."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for entry, value in _values(config):
        name = value.replace(":", ".").partition(".")[0]
        is_code = entry.field.name in ("_target_", "transform") and name.isidentifier() and name != "mixtune"
        if is_code and (spec := importlib.util.find_spec(name)):
            path = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
            if path.is_absolute() and name not in sys.stdlib_module_names:
                yield path
