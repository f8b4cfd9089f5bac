"""Group relative policy optimisation (Shao et al., 2024), with DAPO's clip and refills."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Affects, key
from mixtune.config.objective import Format, SamplingConfig
from mixtune.config.sources import Source
from mixtune.errors import UserError

OF_REPLIES = ("reward", "length", "entropy", "cut_off")
OF_TOKENS = ("logprob_gap", "clipped", "kl")


@dataclass
class GrpoConfig(SamplingConfig):
    examples = Format.PROMPTS
    base_rate = 1.5e-5
    measures = (*OF_REPLIES, *OF_TOKENS)
    most_epochs = 1

    group_size: int = key(8, "Replies to each prompt.", minimum=2, maximum=1024)
    refills: int = key(3, "How often a group of equal rewards is replaced.", minimum=0, maximum=100)
    clip: list[float] = key([0.2, 0.28], "How far a token's probability ratio may fall and rise.", above=0)
    kl: float = key(0.0, "A factor on the KL divergence from the model that the run began with.", minimum=0)
    updates: int = key(1, "Updates on each batch of replies.", minimum=1)
    supervised_weight: float = key(1.0, "A factor on the loss of supervised sources.", above=0)
    reward_timeout: float = key(
        300.0, "Seconds that your reward may take for one group.", above=0, affects=Affects.SPEED
    )

    def format_of(self, source: Source) -> Format:
        return Format.PROMPTS if source.is_rewarded or source.has_taught_prompts else Format.CHATS

    @property
    def updates_per_step(self) -> int:
        return self.updates

    @property
    def replies_per_row(self) -> int:
        return self.group_size

    @property
    def keeps_initial_model(self) -> bool:
        return self.kl > 0

    def check(self, where: str) -> None:
        super().check(where)
        if len(self.clip) > 2 or not self.clip:
            raise UserError(f"{where}.clip takes one number, or two for down and up, such as [0.2,0.28].")

    def check_config(self, config: Any) -> None:
        super().check_config(config)
        sources = config.mixture.sources
        if sources and not any(source.is_rewarded for source in config.mixture.trained.values()):
            where = f"mixture.sources.{next(iter(config.mixture.trained or sources))}"
            raise UserError(
                f"objective={self.kind} needs a source of prompts. Set {where}.label to the field with the "
                f"right answer, or {where}.reward."
            )
