"""What a run folder remembers of its training, so that only the same training continues in it."""

import dataclasses
import uuid
from typing import Any, NoReturn

from mixtune import files
from mixtune.config.changes import changes
from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.schedule import Schedule
from mixtune.tracking.folder import FORMAT_VERSION, RunFolder

_SHAPE_TRAINING = ("seed", "model", "adapter", "mixture", "sampler", "train")


def _recorded(folder: RunFolder) -> dict[str, Any] | None:
    """None until there is a result to protect, so a run that failed to start can be corrected in place."""
    if not (folder.training_file.exists() and folder.metrics_file.exists()):
        return None
    recorded = files.read_json(folder.training_file)
    files.check_version(recorded, FORMAT_VERSION, folder.training_file)
    return recorded


def record(config: Config, folder: RunFolder, sources: dict[str, PreparedSource], schedule: Schedule) -> str:
    """Note what this training depends on, and return its id."""
    recorded = _recorded(folder)
    if recorded is None:
        recorded = {
            "format_version": FORMAT_VERSION,
            "id": uuid.uuid4().hex,
            "config": config.to_dict(),
            "fingerprints": {name: source.fingerprint for name, source in sources.items()},
            "stages": schedule.stages,
        }
        files.write_json(folder.training_file, recorded)
    return recorded["id"]


def check(config: Config, folder: RunFolder) -> None:
    recorded = _recorded(folder)
    if recorded is None:
        if folder.model.exists():
            raise UserError(f"{folder.model} exists and is not this run's. Choose another hydra.run.dir.")
        return
    old = Config.from_dict(recorded["config"])
    found = [
        line for name in _SHAPE_TRAINING for line in changes(getattr(old, name), getattr(config, name), name)
    ]
    if not found and list(old.mixture.sources) != list(config.mixture.sources):
        found = ["mixture.sources: their order changed"]
    if found:
        _refuse(folder, found)
    sources = prepare(config)
    for name, source in sources.items():
        if source.fingerprint != recorded["fingerprints"][name]:
            _refuse(folder, [f"mixture.sources.{name}: its data or the tokenizer changed"])
    if config.sampler._target_ and make_schedule(config, sources).stages != recorded["stages"]:
        _refuse(folder, ["sampler._target_: it now gives other weights"])


def _refuse(folder: RunFolder, found: list[str]) -> NoReturn:
    onward = f" (from this one's result: model.name={folder.model})" if folder.model.exists() else ""
    raise UserError(
        f"{folder.path} holds a training that this command would alter:\n  "
        + "\n  ".join(found)
        + f"\nUndo the change to continue it, or start a new run in another hydra.run.dir{onward}."
    )


def to_record(config: Config, folder: RunFolder) -> Config:
    """What config.yaml should say. Scoring a trained run leaves the record of its training alone."""
    if config.task != "infer" or not folder.training_file.exists():
        return config
    earlier = folder.read_config()
    tracking = earlier.tracking if config.tracking == Config().tracking else config.tracking
    return dataclasses.replace(earlier, inference=config.inference, tracking=tracking)
