"""Scores of free text: word overlap, chrF and BLEU by sacrebleu, and ROUGE by rouge-score."""

from collections import Counter
from typing import Any

import regex

from mixtune.config.scoring import Scoring
from mixtune.imports import require_extra

_ROUGE = ("rouge1", "rouge2", "rougeL")
# Where a script has no spaces, each character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)


class _Words:
    """The same as rouge-score's on ASCII. That one drops all other letters, and so scores Russian as 0."""

    @staticmethod
    def tokenize(text: str) -> list[str]:
        return _WORD.findall(text.lower())


def word_f1(output: str, label: str) -> float:
    """The F1 of their words, which is ROUGE-1. It needs no extra."""
    predicted, expected = (Counter(_Words.tokenize(text)) for text in (output, label))
    return 2 * (predicted & expected).total() / max(1, predicted.total() + expected.total())


class Rouge:
    def __init__(self) -> None:
        require_extra("text", "inference.scoring.text")
        from rouge_score.rouge_scorer import RougeScorer

        self._scorer = RougeScorer(_ROUGE, tokenizer=_Words())

    def __call__(self, output: str, label: str) -> dict[str, float]:
        return {name: score.fmeasure for name, score in self._scorer.score(label, output).items()}


class Corpus:
    """chrF and BLEU are corpus-level scores, and not means over the records."""

    def __init__(self, scoring: Scoring) -> None:
        self._metrics: dict[str, Any] = {}
        self._outputs: list[str] = []
        self._labels: list[str] = []
        if wanted := [name for name in ("chrf", "bleu") if name in scoring.text]:
            require_extra("text", "inference.scoring.text")
            from sacrebleu.metrics import BLEU, CHRF

            known = {"chrf": CHRF(), "bleu": BLEU(tokenize=scoring.bleu_tokenizer, force=True)}
            self._metrics = {name: known[name] for name in wanted}

    def add(self, output: str, label: str) -> None:
        if self._metrics:
            self._outputs.append(output)
            self._labels.append(label)

    def metrics(self) -> dict[str, float]:
        return {
            name: metric.corpus_score(self._outputs, [self._labels]).score
            for name, metric in self._metrics.items()
            if self._outputs
        }
