"""Keys that say how outputs are scored."""

import re
from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Section, key
from mixtune.config.training import absolute_if_local
from mixtune.errors import UserError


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
class Scoring(Section):
    classes: list[str] | None = key(None, "The possible answers; else `choices`, else as the labels show.")
    pattern: str | None = key(None, "A regular expression whose last match (its group 1) is the answer.")
    last_number: bool = key(False, "The answer is the final number, in the output and in any label.")
    text: list[str] = key([], "Scores of free text against the label.", choices=("chrf", "bleu", "rouge"))
    bleu_tokenizer: str = key("13a", "How BLEU finds words.", choices=("13a", "intl", "zh", "char", "none"))
    _target_: str | None = key(None, "Your function of (output, label), giving a number or a dict of them.")
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_`.")
    judge: Judge = key(Judge(), "A model that grades each output.")

    def check(self, where: str) -> None:
        if self.last_number and self.pattern:
            raise UserError(f"{where}.last_number and {where}.pattern each find the answer. Choose one.")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UserError(f"{where}.pattern is not a regular expression: {error}.") from None
