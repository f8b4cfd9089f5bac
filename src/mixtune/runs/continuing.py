"""What a run folder remembers of its training, so that only the same training continues in it."""

import dataclasses
import uuid
from typing import Any, NoReturn

from mixtune import files
from mixtune.config.changes import changes
from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.data.prepared import PreparedSource
from mixtune.data.store.cache import TOKENS_VERSION
from mixtune.errors import UserError
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.schedule import Schedule
from mixtune.runs import base, decision
from mixtune.runs.folder import FORMAT_VERSION, RunFolder

_SHAPE_TRAINING = ("seed", "objective", "model", "adapter", "mixture", "sampler", "train")
_FIELDS = {"format_version", "id", "config", "fingerprints", "stages"}


def _recorded(folder: RunFolder) -> dict[str, Any] | None:
    """None until there is a result to protect, so a run that failed to start can be corrected in place."""
    has_result = folder.metrics_file.exists() or any(folder.checkpoints.glob("step-*"))
    if not (folder.training_file.exists() and has_result):
        return None
    recorded = files.read_json(folder.training_file)
    if not (isinstance(recorded, dict) and recorded.keys() >= _FIELDS):
        raise UserError(
            f"{folder.training_file} is damaged, so there is no telling which training this is. Restore it, "
            "or start a new run in another hydra.run.dir."
        )
    files.check_version(recorded, FORMAT_VERSION, folder.training_file)
    return recorded


def tokens_version(folder: RunFolder) -> int:
    """The rules under which this run's records become tokens: those of the release that began it."""
    recorded = _recorded(folder)
    return TOKENS_VERSION if recorded is None else recorded.get("tokens_version", 1)


def decided(folder: RunFolder) -> decision.Decision | None:
    """What `sampler=adaptive` chose when this training began."""
    return decision.read(folder) if _recorded(folder) else None


def record(
    config: Config, folder: RunFolder, sources: dict[str, PreparedSource], schedule: Schedule
) -> tuple[str, Config]:
    """Note what this training depends on. Returns its id, and `config` with the model's commit pinned."""
    recorded = _recorded(folder) or {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex,
        "config": config.to_dict(),
        "fingerprints": {name: source.fingerprint for name, source in sources.items()},
        "tokens_version": TOKENS_VERSION,
        "stages": schedule.stages,
    }
    if "base" not in recorded:  # A run of the first release is held to the base that it has now.
        recorded["base"] = base.identify(config.model, config.adapter, config.objective, config.cache_dir)
        files.write_json(folder.training_file, recorded)
    return recorded["id"], _pinned(config, recorded)


def pinned(config: Config, folder: RunFolder) -> Config:
    """`config` at the hub commit that this folder's training started from, wherever the branch is now."""
    recorded = _recorded(folder)
    return _pinned(config, recorded) if recorded else config


def _pinned(config: Config, recorded: dict[str, Any]) -> Config:
    commit, model = recorded.get("base", {}).get("revision"), recorded["config"]["model"]
    if not commit or (config.model.name, config.model.revision) != (model["name"], model["revision"]):
        return config
    return dataclasses.replace(config, model=dataclasses.replace(config.model, revision=commit))


def check(config: Config, folder: RunFolder) -> None:
    recorded = _recorded(folder)
    if recorded is None:
        if folder.model.exists():
            raise UserError(f"{folder.model} exists and is not this run's. Choose another hydra.run.dir.")
        return
    old, config = _pinned(Config.from_dict(recorded["config"]), recorded), _pinned(config, recorded)
    found = [
        line for name in _SHAPE_TRAINING for line in changes(getattr(old, name), getattr(config, name), name)
    ]
    if not found and list(old.mixture.sources) != list(config.mixture.sources):
        found = ["mixture.sources: their order changed"]
    if found:
        _refuse(folder, found)
    if not folder.model.exists():
        base.check(config.model, config.adapter, config.objective, config.cache_dir, folder)
    sources = prepare(config, tokens_version(folder))
    for name, source in sources.items():
        if source.fingerprint != recorded["fingerprints"][name]:
            older = ", or the cache has lost the tokens that an earlier release made of it"
            cause = "its data or the tokenizer changed" + older * (tokens_version(folder) < TOKENS_VERSION)
            _refuse(folder, [f"mixture.sources.{name}: {cause}"])
    if (
        config.sampler._target_
        and make_schedule(config.sampler, config.mixture, config.train, config.seed, sources).stages
        != recorded["stages"]
    ):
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
