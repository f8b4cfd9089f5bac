from dataclasses import dataclass

from mixtune.config.keys import key
from mixtune.errors import UserError
from mixtune.scoring.scorers import ScorerConfig


@dataclass
class OverlapConfig(ScorerConfig):
    text: list[str] = key([], "Scores of free text against the label.", choices=("chrf", "bleu", "rouge"))
    bleu_tokenizer: str = key("13a", "How BLEU finds words.", choices=("13a", "intl", "zh", "char", "none"))

    def check_unlabelled(self, where: str) -> None:
        if self.text:
            raise UserError(f"{where}.scoring.text compares with a label. Set {where}.data.label.")
