"""The keys of `inference.scoring`: those that say how an answer is read, and those of each scorer."""

import re
from dataclasses import dataclass, fields
from typing import Any

from mixtune.config.keys import Section, key, stated
from mixtune.config.parts import discover
from mixtune.errors import UserError

_SCORERS = list(discover("mixtune.scoring.scorers").values())


@dataclass
class Reading(Section):
    classes: list[str] | None = key(None, "The possible answers; else `choices`, else as the labels show.")
    pattern: str | None = key(None, "A regular expression whose last match (its group 1) is the answer.")
    last_number: bool = key(False, "The answer is the final number, in the output and in any label.")


@dataclass
class Scoring(*reversed(_SCORERS), Reading):  # type: ignore[misc]
    def scorers(self) -> list[Any]:
        """Each `ScorerConfig`, with its own keys."""
        return [cls(**{field.name: getattr(self, field.name) for field in fields(cls)}) for cls in _SCORERS]

    def check(self, where: str) -> None:
        if self.last_number and self.pattern:
            raise UserError(f"{where}.last_number and {where}.pattern each find the answer. Choose one.")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UserError(f"{where}.pattern is not a regular expression: {error}.") from None
        for scorer in self.scorers():
            scorer.check(where)


@dataclass
class Reward(Scoring):
    """One term of a source's reward. Unless a scorer is turned on, it is whether the answer is right."""

    weight: float = key(1.0, "A factor on this reward.")

    def check(self, where: str) -> None:
        super().check(where)
        sections = [Reading(self.classes, self.pattern, self.last_number), *self.scorers()]
        if len(used := [next(iter(given)) for section in sections if (given := stated(section))]) > 1:
            raise UserError(f"{where}: {' and '.join(used)} are separate rewards. Give them as a list.")
        if self.args and not self._target_:
            raise UserError(f"{where}.args has no effect without {where}._target_. Remove it.")

    @property
    def needs_label(self) -> bool:
        return not (self.pattern or any(scorer.scores_unlabelled for scorer in self.scorers()))
