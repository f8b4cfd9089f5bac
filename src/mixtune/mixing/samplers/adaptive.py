"""The run chooses its own shares: `training/pilot.py` measures, and `mixing/steering.py` decides.

Until then the schedule has equal shares, which give the run its length.
"""

from collections.abc import Mapping

from mixtune.config.sampler import Sampler
from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError
from mixtune.mixing.samplers import Sources, Stage, note_unused_size

PROVISIONAL = True


def stages(sampler: Sampler, sources: Sources, notes: list[str]) -> list[Stage]:
    note_unused_size(sampler, notes)
    notes.append("sampler=adaptive chooses the shares in a pilot before the first step.")
    if any(sources.stated.values()):
        notes.append("sampler=adaptive ignores the sources' weights, except 0.")
    return [Stage([float(weight != 0) for weight in sources.stated.values()])]


def evaluated(train: Train, sources: Mapping[str, PreparedSource]) -> list[str]:
    """The sources whose mean loss is `eval/loss`, or all if none has a holdout."""
    held_out = [name for name, source in sources.items() if len(source.holdout)]
    return list(dict.fromkeys(train.eval_sources or held_out or sources))


def targets(train: Train, sources: Mapping[str, PreparedSource]) -> list[str]:
    """Those that are `evaluated`, each of which must have examples to steer by."""
    names = evaluated(train, sources)
    for name in names:
        if sources[name].evaluates_all and (train.eval_part == "all" or len(sources[name].holdout) < 2):
            raise UserError(
                f"sampler=adaptive steers by examples that it does not report, and all of '{name}' is "
                f"evaluated. Set mixture.sources.{name}.holdout=0.5, or leave it out of train.eval_sources."
            )
    return names
