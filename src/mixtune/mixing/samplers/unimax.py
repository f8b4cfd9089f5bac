"""UniMax (arXiv 2304.09151): shares as even as they can be while no source passes `sampler.max_epochs`."""

from mixtune.config.sampler import Sampler
from mixtune.mixing.samplers import Sources, Stage, note_unused_size

LIMITS_EPOCHS = True


def stages(sampler: Sampler, sources: Sources, notes: list[str]) -> list[Stage]:
    note_unused_size(sampler, notes)
    return [Stage(sources.weights)]
