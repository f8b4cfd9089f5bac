"""UniMax (arXiv 2304.09151): shares as even as they can be while no source passes `sampler.max_epochs`."""

from dataclasses import dataclass

from mixtune.config.keys import key
from mixtune.config.sampler import Sampler
from mixtune.mixing.samplers import Shares, Sources


@dataclass
class UniMax(Sampler):
    max_epochs: float = key(4.0, "The most passes over any source.", above=0)

    @property
    def epoch_limit(self) -> float:
        return self.max_epochs

    def shares(self, sources: Sources, notes: list[str]) -> list[Shares]:
        return [Shares(sources.weights)]
