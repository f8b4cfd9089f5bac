from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import key
from mixtune.scoring.scorers import ScorerConfig


@dataclass
class OwnConfig(ScorerConfig):
    _target_: str | None = key(None, "Your function of (output, label), giving a number or a dict of them.")
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_`.")

    @property
    def scores_unlabelled(self) -> bool:
        return bool(self._target_)
