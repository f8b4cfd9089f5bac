"""What a run folder records of its training, so that only the same training can resume in it."""

import dataclasses
import re
import uuid
from typing import Any, NoReturn

from mixtune import files
from mixtune.config import chosen, keys
from mixtune.config.changes import changes
from mixtune.config.schema import Config
from mixtune.config.training import Train
from mixtune.data import labels
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.data.prepare import Versions, prepare
from mixtune.data.prepared import PreparedSource
from mixtune.data.store.cache import TOKENS_VERSION
from mixtune.errors import Altered, UserError
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.schedule import Schedule
from mixtune.redaction import public
from mixtune.runs import base, decision, lineage, stored
from mixtune.runs.folder import FORMAT_VERSION, RunFolder

OWN_ENDING = [field.name for field in dataclasses.fields(Train) if keys.rules(field).ending]
_SHAPE = {"id": str, "config": dict, "fingerprints": dict, "stages": list}
_START_ANEW = "start a new run in another hydra.run.dir"


def _recorded(folder: RunFolder) -> dict[str, Any] | None:
    """None until there is a result to protect, so a run that failed to start can be corrected in place."""
    has_result = folder.metrics_file.exists() or any(folder.checkpoints.glob("step-*"))
    if not (folder.training_file.exists() and has_result):
        return None
    return stored.read_json(folder.training_file, FORMAT_VERSION, _SHAPE, _START_ANEW)


def _ancestor(config: Config, folder: RunFolder) -> dict[str, Any] | None:
    """The record of this folder's training, or else of the one that it extends."""
    return _recorded(folder) or (_recorded(RunFolder(config.train.extend)) if config.train.extend else None)


def has_fixed_defaults(config: Config, folder: RunFolder, parent: RunFolder | None = None) -> bool:
    """Whether the training, or the sweep or search that it is part of, began before automatic settings."""
    if recorded := _ancestor(config, folder):
        return recorded["format_version"] == 1 or recorded.get("holdout_version") == 1
    return parent is not None and parent.summary()["format_version"] == 1


def versions(config: Config, folder: RunFolder, parent: RunFolder | None = None) -> Versions:
    """The rules of the release that began this run."""
    recorded = _ancestor(config, folder)
    tokens = TOKENS_VERSION if recorded is None else recorded.get("tokens_version", 1)
    return Versions(tokens, 1) if has_fixed_defaults(config, folder, parent) else Versions(tokens)


def as_begun(config: Config, folder: RunFolder, parent: RunFolder | None = None) -> Config:
    """`config`, in which each key that would be chosen has the value that the training began with."""
    is_old, recorded = has_fixed_defaults(config, folder, parent), _ancestor(config, folder)
    if recorded is None:
        return chosen.with_fixed_defaults(config) if is_old else config
    if config.only_scores:
        return config
    earlier = Config.from_dict(recorded["config"])  # The first release lacked some of these keys.
    began = chosen.values(chosen.with_fixed_defaults(earlier) if is_old else earlier)
    if not _recorded(folder):  # An extension has its own length and decay.
        began = {key: value for key, value in began.items() if key.removeprefix("train.") not in OWN_ENDING}
    if not (is_old or config.train.score_every):  # An inference keeps its own settings, in its ledger.
        began = {key: value for key, value in began.items() if not key.startswith("inference.")}
    return chosen.filled(config, began)


def teachers(config: Config, folder: RunFolder) -> Any:
    """As they were found when the training began, or the one that it extends."""
    return (_ancestor(config, folder) or {}).get("teachers")


def decided(folder: RunFolder) -> decision.Decision | None:
    """What the sampler's pilot chose when this training began."""
    return decision.read(folder) if _recorded(folder) else None


def noted(folder: RunFolder, name: str) -> Any:
    """A field of the training's record, or None."""
    return (_recorded(folder) or {}).get(name)


def record(
    config: Config, folder: RunFolder, sources: dict[str, PreparedSource], schedule: Schedule, **further: Any
) -> tuple[str, Config]:
    """Note what this training depends on. Returns its id, and `config` with the model's commit pinned."""
    heads = labels.heads(config.objective.examples, config.mixture, sources)
    recorded = _recorded(folder) or {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex,
        "config": public(config.to_dict()),
        "fingerprints": {name: source.fingerprint for name, source in sources.items()},
        "tokens_version": versions(config, folder).tokens,
        # An export of a checkpoint needs these two, when the data may have changed or gone.
        "tokenizer": identify_tokenizer(config.model, config.cache_dir)[1],
        "heads": [dataclasses.asdict(head) for head in heads],
        "stages": schedule.stages,
        "ancestors": lineage.of_model(config.model.name),
        **further,
    }
    if "base" not in recorded:  # A run of the first release is held to the base that it has now.
        recorded["base"] = base.identify(config)
        files.write_json(folder.training_file, recorded)
    return recorded["id"], _pinned(config, recorded)


def pinned(config: Config, folder: RunFolder) -> Config:
    """`config` at the hub commit that this folder's training started from, wherever the branch is now."""
    recorded = _ancestor(config, folder)
    return _pinned(config, recorded) if recorded else config


def _pinned(config: Config, recorded: dict[str, Any]) -> Config:
    commit, model = recorded.get("base", {}).get("revision"), recorded["config"]["model"]
    # An extension has recorded the commit in the place of the branch that its command names.
    is_branch = not re.fullmatch("[0-9a-f]{40}", config.model.revision or "")
    is_extension = config.train.extend and is_branch and model["revision"] == commit
    same = config.model.revision == model["revision"] or is_extension
    if not (commit and same and config.model.name == model["name"]):
        return config
    return dataclasses.replace(config, model=dataclasses.replace(config.model, revision=commit))


def check(config: Config, folder: RunFolder) -> None:
    recorded = _recorded(folder)
    if recorded is None:
        if folder.model.exists():
            raise UserError(f"{folder.model} exists and is not this run's. Choose another hydra.run.dir.")
        return
    old = _pinned(folder.training_config() or config, recorded)
    config = _pinned(as_begun(config, folder), recorded)
    if lineage.has_moved(folder, config.model.name):
        old.model.name = config.model.name
    if changed := differences(old, config):
        _refuse(folder, changed)
    if not folder.model.exists():
        base.check(config.model, config.cache_dir, folder)
    sources = unchanged_sources(config, folder)
    if config.sampler.runs_own_code:
        schedule = make_schedule(config.sampler, config.mixture, config.train, config.seed, sources)
        if schedule.stages != recorded["stages"]:
            _refuse(folder, ["sampler._target_: it now gives other weights"])


def unchanged_sources(config: Config, folder: RunFolder) -> dict[str, PreparedSource]:
    sources = prepare(config, rules := versions(config, folder))
    for name, source in sources.items():
        if source.fingerprint != noted(folder, "fingerprints")[name]:
            cause = "its data or the tokenizer changed"
            if rules.tokens < TOKENS_VERSION:
                cause += ", or the cache has lost the tokens that an earlier release made of it"
            _refuse(folder, [f"mixture.sources.{name}: {cause}"])
    return sources


def check_scoring(digest: str | None, folder: RunFolder) -> None:
    """`digest` is the hash of the inference whose scores select the best step."""
    if noted(folder, "scoring") not in (None, digest):
        _refuse(folder, ["inference: its settings or its records changed, and they decide the best step"])


def differences(old: Config, new: Config) -> list[str]:
    """A line for each key that makes them two trainings."""
    lines = changes(old, new)
    # `eval_every` then decides which steps can be best.
    if new.train.tracks_best_step and new.train.select_by.startswith("eval/"):
        lines += changes(old.train.eval_every, new.train.eval_every, "train.eval_every")
    if not lines and list(old.mixture.sources) != list(new.mixture.sources):
        return ["mixture.sources: their order changed"]
    return lines


def _refuse(folder: RunFolder, lines: list[str]) -> NoReturn:
    onward = f" (from this one's result: model.name={folder.path})" if folder.model.exists() else ""
    if all(line.startswith(("train.steps:", "train.epochs:")) for line in lines):
        onward += f". With train.extend={folder.path} that run takes over this one's steps"
    advice = f"Undo the change to continue it, or {_START_ANEW}{onward}."
    raise Altered(f"{folder.path} holds a training", lines, advice)


def to_record(config: Config, folder: RunFolder) -> Config:
    """What config.yaml should say. Scoring a trained run leaves the record of its training alone."""
    if not config.only_scores or not folder.training_file.exists():
        return config
    earlier = folder.read_config()
    tracking = earlier.tracking if config.tracking == Config().tracking else config.tracking
    if config.benchmarks:
        return dataclasses.replace(earlier, tracking=tracking, benchmark=config.benchmark)
    return dataclasses.replace(earlier, tracking=tracking, inference=config.inference)
