"""The run chooses its own shares: `pilot.py` measures, and `steering.py` decides.

Until then the schedule has equal shares, which give the run its length.
"""

from dataclasses import dataclass
from typing import Any

from mixtune.config.sampler import Sampler
from mixtune.errors import UserError
from mixtune.mixing.samplers import Shares, Sources


@dataclass
class Adaptive(Sampler):
    calibrates = True

    def check_config(self, config: Any) -> None:
        super().check_config(config)
        if config.train.until and not config.train.steps:
            raise UserError(
                "sampler=adaptive needs the run's length before it chooses the shares, so it cannot take "
                "train.until. Set train.steps or train.epochs."
            )

    def shares(self, sources: Sources, notes: list[str]) -> list[Shares]:
        notes.append("sampler=adaptive chooses the shares in a pilot before the first step.")
        if any(sources.stated.values()):
            notes.append("sampler=adaptive ignores the sources' weights, except 0.")
        return [Shares([float(weight != 0) for weight in sources.stated.values()])]
