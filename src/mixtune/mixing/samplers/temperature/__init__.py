"""Shares follow size to the power `sampler.alpha`."""

from dataclasses import dataclass

from mixtune.config.keys import key
from mixtune.config.sampler import Sampler
from mixtune.mixing.samplers import Shares, Sources, size_key
from mixtune.mixing.shares import temperature


@dataclass
class Temperature(Sampler):
    alpha: float = key(0.5, "The exponent on size.", minimum=0)
    size_by: str = size_key()

    def shares(self, sources: Sources, notes: list[str]) -> list[Shares]:
        sizes = sources.measured(self.size_by)
        tempered = temperature(list(sizes.values()), self.alpha)
        return [Shares(sources.times_weights(dict(zip(sizes, tempered, strict=True))))]
