"""`--from DIR`: the arguments that stand for what a folder stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixtune.config import chosen, keys, overrides
from mixtune.config.compose import CONF
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.runs import continuing
from mixtune.runs.folder import RunFolder
from mixtune.runs.settings import parse_overrides

_ON_A_MODEL = ("infer", "benchmark", "export", "chat")
# The chosen settings were chosen for these.
_CHOSEN_FOR = ("mixture", "model", "objective", "adapter")


def arguments(path: str, typed: Sequence[str], is_sweep: bool) -> list[str]:
    """All of the command's, with `typed` as the last overrides."""
    folder, given = RunFolder(Path(path).expanduser()), parse_overrides(typed)
    summary = folder.summary()
    if given.get("task") == "report":
        place = "report.runs" if "hydra.run.dir" in given else "hydra.run.dir"
        return overrides.laid_over([overrides.override(place, folder.path)], typed)
    if given.get("task") in _ON_A_MODEL and summary.get("last_training"):
        folder = RunFolder(folder.path / summary["last_training"])
    elif summary.get("kind") in ("sweep", "pipeline"):
        return _of_command(folder, summary["command"][1:], typed, is_sweep)
    if not folder.config_file.exists():
        raise UserError(f"--from: {folder.path} holds no run, as it has no config.yaml.")
    for group in given.keys() & {"experiment", "pipeline"}:
        raise UserError(f"--from gives every key, and so cannot take {group}=. Set single keys instead.")
    is_elsewhere = is_sweep or not _is_here(given.get("hydra.run.dir"), folder)
    stored = _of_config(_config(folder, given, is_elsewhere))
    if not is_sweep:
        stored.append(overrides.override("hydra.run.dir", folder.path))
    return overrides.laid_over(stored, typed)


def _is_here(typed: str | None, folder: RunFolder) -> bool:
    return typed is None or Path(str(overrides.value_of(typed))).resolve() == folder.path.resolve()


def _of_command(folder: RunFolder, words: list[str], typed: Sequence[str], is_sweep: bool) -> list[str]:
    """A sweep or a pipeline is many configs, so its command stands for it."""
    was_sweep = "--multirun" in words
    given = parse_overrides(typed)
    if was_sweep and given.get("task") not in (None, parse_overrides(words).get("task", "run")):
        raise UserError(
            f"--from: {folder.path} holds a sweep, which takes no other task than report. For "
            f"task={given['task']}, name the folder of one of its jobs."
        )
    flags = words[:2] if words[0] == "--config-dir" else []
    kept = [x for x in words[len(flags) :] if not x.startswith(("-", "hydra.run.dir=", "hydra.sweep.dir="))]
    if was_sweep or not is_sweep:
        kept.append(overrides.override("hydra.sweep.dir" if was_sweep else "hydra.run.dir", folder.path))
    if was_sweep:
        flags.append("--multirun")
        typed = [word.replace("hydra.run.dir=", "hydra.sweep.dir=", 1) for word in typed]
    return [*flags, *overrides.laid_over(kept, typed)]


def _config(folder: RunFolder, given: dict[str, str], is_elsewhere: bool) -> Config:
    config, trained = folder.read_config(), folder.training_config()
    task = config.task = given.get("task", config.task)
    is_of_another = config.inference.model or config.inference.server_url  # As a later task=infer may be.
    if trained and (is_of_another or config.inference.name != trained.inference.name):
        is_needed = task in _ON_A_MODEL and not trained.inference.data.location
        config.inference = config.inference if is_needed else trained.inference
    sections = {key.partition(".")[0] for key in given}
    again = ("inference.", "train.") if sections.intersection(_CHOSEN_FOR) else ("inference.",)
    choices = folder.plan().get("settings", {}) if folder.plan_file.exists() else {}
    for entry in keys.entries(config):
        if entry.key.startswith(again) and choices.get(entry.key, {}).get("value", ()) == entry.value:
            setattr(entry.owner, entry.field.name, None)
    if trained and continuing.has_fixed_defaults(trained, folder):
        config = chosen.with_fixed_defaults(config)
    if task in _ON_A_MODEL:
        config.mixture = type(config.mixture)()  # It may lack secrets, which need not be given again.
        config.train = type(config.train)()
    if task != "export":
        config.export = type(config.export)()
    if trained and task in _ON_A_MODEL:
        config.inference.model = config.export.model = None
        if given.keys() & {"model", "model.name"}:
            key = "export.model" if task == "export" else "inference.model"
            raise UserError(f"under --from, task={task} takes that run's model. For another, set {key}.")
        if is_elsewhere:
            (config.export if task == "export" else config.inference).model = str(folder.path)
    if task == "chat":
        config.inference = type(config.inference).of(model=config.inference.model)
    return continuing.pinned(config, folder) if is_elsewhere else config


def _of_config(config: Config) -> list[str]:
    values = _stated(config)
    options = {"task": config.task, "mixture": "none"}
    options |= {name: section.kind for name, section in vars(config).items() if hasattr(section, "kind")}
    values = {name: value for name, value in values.items() if name != "task"}
    groups = overrides.groups([CONF])
    return [
        *(f"{group}={option}" for group, option in options.items()),
        *overrides.from_values(values, groups),
    ]


def _stated(section: keys.Section) -> dict[str, Any]:
    """`keys.stated`, all the way down."""
    values = {}
    for name, value in keys.stated(section).items():
        if isinstance(value, keys.Section):
            if inner := _stated(value):
                values[name] = inner
        elif name == "sources":
            values[name] = {overrides.escaped(source): _stated(x) for source, x in value.items()}
        elif name != "kind":
            values[name] = value
    return values
