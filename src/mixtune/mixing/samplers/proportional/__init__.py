"""Shares follow size."""

from dataclasses import dataclass

from mixtune.config.sampler import Sampler
from mixtune.mixing.samplers import Shares, Sources, size_key


@dataclass
class Proportional(Sampler):
    size_by: str = size_key()

    def shares(self, sources: Sources, notes: list[str]) -> list[Shares]:
        return [Shares(sources.times_weights(sources.measured(self.size_by)))]
