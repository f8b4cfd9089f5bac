"""Shares follow size to the power `sampler.alpha`."""

from mixtune.config.sampler import Sampler
from mixtune.mixing import shares
from mixtune.mixing.samplers import Sources, Stage


def stages(sampler: Sampler, sources: Sources, notes: list[str]) -> list[Stage]:
    sizes = sources.measured(sampler.size_by)
    tempered = shares.temperature(list(sizes.values()), sampler.alpha)
    return [Stage(sources.times_weights(dict(zip(sizes, tempered, strict=True))))]
