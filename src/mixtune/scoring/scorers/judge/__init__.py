from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Section, key
from mixtune.config.training import absolute_if_local
from mixtune.errors import UserError
from mixtune.scoring.scorers import ScorerConfig


@dataclass
class Judge(Section):
    rubric: str | None = key(None, "What makes a reply good, as text or a file. It turns the judge on.")
    model: str | None = key(None, "The judge: a hub id or folder, or its name on a server.")
    url: str | None = key(
        None, "An OpenAI-compatible server; else the judge runs on this inference's target."
    )
    scale: list[int] = key([1, 5], "The worst and the best score.", minimum=0, maximum=100)
    inference: dict[str, Any] = key({}, "Further keys of `inference` for the judge, such as `{kind: local}`.")

    def __post_init__(self) -> None:
        if self.rubric:
            self.rubric = absolute_if_local(self.rubric)

    def check(self, where: str) -> None:
        if not self.rubric and self != Judge():
            raise UserError(f"{where} has no effect without {where}.rubric. Say what makes a reply good.")
        if len(self.scale) != 2 or self.scale[0] >= self.scale[1]:
            raise UserError(f"{where}.scale must be the worst score and then the best, such as [1,5].")
        for name in self.inference.keys() & {"name", "data", "scoring", "samples", "choices", "baseline"}:
            raise UserError(f"{where}.inference.{name} is not for the judge. Remove it.")


@dataclass
class JudgeConfig(ScorerConfig):
    judge: Judge = key(Judge(), "A model that grades each output.")

    @property
    def scores_unlabelled(self) -> bool:
        return bool(self.judge.rubric)
