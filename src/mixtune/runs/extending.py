"""`train.extend`: a new run that goes on from another's weights, optimizer state and place in the data."""

import dataclasses
from typing import Any, NoReturn

from mixtune.config.schema import Config
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.schedule import Schedule
from mixtune.runs import base, continuing
from mixtune.runs.folder import RunFolder


@dataclasses.dataclass
class Origin:
    """The run that is extended."""

    checkpoints: str
    last: int  # The last step before either run's learning rate decays.
    warmup: int
    id: str | None = None  # The second release recorded none.


def origin(
    config: Config, folder: RunFolder, sources: dict[str, PreparedSource], schedule: Schedule
) -> Origin | None:
    if config.train.extend is None:
        return None
    if known := continuing.noted(folder, "origin"):
        return Origin(**known)
    other = RunFolder(config.train.extend)
    if other.path == folder.path:
        raise UserError("train.extend starts a new run, and leaves the old one as it is. Set hydra.run.dir.")
    if not (earlier := other.training_config()) or not other.metrics_file.exists():
        raise UserError(f"train.extend: {other.path} holds no training. Give the folder of a run.")
    _check_same(config, earlier, other, sources)
    old = make_schedule(earlier.sampler, earlier.mixture, earlier.train, earlier.seed, sources)
    if old.provisional or len(old.ends + schedule.ends) > 2 or _draws(old) != _draws(schedule):
        _refuse(other, "its shares or its batches depend on the length of the run")
    if earlier.train.schedule not in ("constant", "wsd"):
        _refuse(other, f"its rate has decayed throughout, under train.schedule={earlier.train.schedule}")
    if config.train.schedule not in ("constant", "wsd"):
        reason = f"train.schedule={config.train.schedule} would have decayed by now. Use constant or wsd"
        _refuse(other, reason)
    warmup = (continuing.noted(other, "origin") or {}).get("warmup", earlier.train.warmup_steps(old.steps))
    steady = [
        dataclasses.replace(train, warmup=warmup).steady_steps(steps)
        for train, steps in ((earlier.train, old.steps), (config.train, schedule.steps))
    ]
    if schedule.steps <= steady[0]:
        _refuse(other, f"this run has only {schedule.steps} steps. Raise train.steps or train.epochs")
    location = other.checkpoint_location(earlier.train)
    return Origin(location, min(steady), warmup, continuing.noted(other, "id"))


def _draws(schedule: Schedule) -> tuple[Any, ...]:
    return schedule.shares_at(1), schedule.batch_size


def _check_same(
    config: Config, earlier: Config, other: RunFolder, sources: dict[str, PreparedSource]
) -> None:
    ending = {name: getattr(earlier.train, name) for name in continuing.OWN_ENDING}
    same_ending = dataclasses.replace(config, train=dataclasses.replace(config.train, **ending))
    lines = continuing.differences(continuing.pinned(earlier, other), same_ending)
    then = continuing.noted(other, "fingerprints")
    lines = lines or [
        f"mixture.sources.{name}: its data or the tokenizer changed"
        for name, source in sources.items()
        if source.fingerprint != then[name]
    ]
    if lines:
        _refuse(other, "this command differs from that run's:\n  " + "\n  ".join(lines) + "\nUndo that")
    base.check(config.model, config.cache_dir, other)


def _refuse(other: RunFolder, reason: str) -> NoReturn:
    raise UserError(
        f"train.extend: {other.path} cannot be extended so, as {reason}. A run with a new optimizer and any "
        f"settings can start from model.name={other.model}."
    )
