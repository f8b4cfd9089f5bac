"""Shares follow size."""

from mixtune.config.sampler import Sampler
from mixtune.mixing.samplers import Sources, Stage


def stages(sampler: Sampler, sources: Sources, notes: list[str]) -> list[Stage]:
    return [Stage(sources.times_weights(sources.measured(sampler.size_by)))]
