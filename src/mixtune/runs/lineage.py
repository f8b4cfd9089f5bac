"""Which trainings a model has been through."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from mixtune import files
from mixtune.config.training import model_in
from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder, trainer_of

_ORIGIN_VERSION = 1


class Ancestor(TypedDict):
    """An earlier training. Those that follow it keep this, so it outlasts its folder."""

    id: str
    folder: str
    stage: str | None  # Its name in a pipeline.
    model: str  # What it began from.
    init: str
    objective: str
    adapter: str
    sources: dict[str, str | None]  # Those that it trained on, each with its name on the hub.


def _origin_file(export: Path) -> Path:
    return export.with_name(f".{export.name}.origin")


def note_origin(export: Path, trainer: Path | None) -> None:
    """For what lies in a folder's export/, which need not be that folder's own model."""
    run = trainer and os.path.relpath(trainer, export.parent)
    files.write_json(_origin_file(export), {"format_version": _ORIGIN_VERSION, "run": run})


def run_of(model: str) -> RunFolder | None:
    """The run that trained it. `model` is a run or a pipeline, or a model, adapter or export in one."""
    path = Path(model).absolute()
    if path.name and _origin_file(path).exists():
        files.check_version(origin := files.read_json(_origin_file(path)), _ORIGIN_VERSION, path)
        if not origin["run"]:
            return None
        path = Path(os.path.normpath(path.parent / origin["run"]))
    elif path.parent.name == "export":  # Of an earlier release.
        path = path.parent.parent
    if RunFolder(path).training_file.exists():
        return RunFolder(path)
    with suppress(UserError):
        return trainer_of(model_in(str(path), ""))
    return None


def training_id(run: RunFolder) -> str:
    return files.read_json(run.training_file)["id"]


def _describe(run: RunFolder) -> Ancestor:
    config = run.training_config()
    assert config
    return Ancestor(
        id=training_id(run),
        folder=str(run.path),
        stage=run.summary().get("stage", {}).get("name"),
        model=config.model.name,
        init=config.model.init,
        objective=config.objective.kind,
        adapter=config.adapter.kind,
        sources={name: source.hub for name, source in config.mixture.trained.items()},
    )


def through(run: RunFolder, visited: tuple[Path, ...] = ()) -> list[Ancestor]:
    """The trainings of its model, from the first to its own."""
    return [*before(run, visited), _describe(run)]


def of_model(model: str, visited: tuple[Path, ...] = ()) -> list[Ancestor]:
    run = run_of(model)
    return through(run, visited) if run and run.path not in visited else []


def before(folder: RunFolder, visited: tuple[Path, ...] = ()) -> list[Ancestor]:
    """The trainings of the model that the work in `folder` began from."""
    if folder.training_file.exists():
        recorded = files.read_json(folder.training_file)
        if "ancestors" in recorded:
            return recorded["ancestors"]
        return of_model(recorded["config"]["model"]["name"], (*visited, folder.path))
    if not folder.config_file.exists():
        return []
    config = folder.read_config()
    return of_model(
        config.export.model or (config.only_scores and config.inference.model) or config.model.name
    )


def find(ancestor: Ancestor, descendant: RunFolder) -> RunFolder | None:
    """Its folder: where it was, or beside `descendant` if they were moved together."""
    was = Path(ancestor["folder"])
    for run in (RunFolder(descendant.path.with_name(was.name)), RunFolder(was)):
        with suppress(UserError, OSError):
            if files.read_json(run.training_file).get("id") == ancestor["id"]:
                return run
    return None


def nearest(folder: RunFolder) -> RunFolder | None:
    """The run that the work in `folder` extends, or whose model it began from."""
    if (config := folder.training_config()) and config.train.extend:
        return RunFolder(config.train.extend)
    return find(ancestors[-1], folder) if (ancestors := before(folder)) else None


def has_moved(folder: RunFolder, model: str) -> bool:
    """Whether `model` is the one that the training in `folder` began from, under another path."""
    recorded = files.read_json(folder.training_file)
    was, ancestors = Path(recorded["config"]["model"]["name"]), recorded.get("ancestors")
    if not ancestors or was == Path(model) or not (run := run_of(model)):
        return False
    is_same_part = was.parent == Path(ancestors[-1]["folder"]) and run.path / was.name == Path(model)
    return is_same_part and training_id(run) == ancestors[-1]["id"]
