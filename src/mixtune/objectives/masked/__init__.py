"""Predict masked tokens from all the others, as BERT does."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import key
from mixtune.config.objective import Format, ModelClass, ObjectiveConfig
from mixtune.errors import UserError


@dataclass
class MaskedConfig(ObjectiveConfig):
    examples = Format.TEXTS
    model = ModelClass.ENCODER
    base_rate = 6e-5

    mask_rate: float = key(0.15, "The share of tokens to predict.", above=0, maximum=1)

    def check_config(self, config: Any) -> None:
        super().check_config(config)
        if (config.train.seq_len or 3) < 3:
            raise UserError("objective=masked needs train.seq_len=3 or more, as each end takes a token.")
