"""chrF and BLEU by sacrebleu, and ROUGE by rouge-score."""

import statistics
from typing import Any

import regex

from mixtune.config.inference import Scoring
from mixtune.imports import require_extra

_ROUGE = ("rouge1", "rouge2", "rougeL")
# Where a script has no spaces, each character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)


class _Words:
    """The same as rouge-score's on ASCII. That one drops all other letters, and so scores Russian as 0."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


class TextScores:
    def __init__(self, scoring: Scoring) -> None:
        require_extra("text", "inference.scoring.text")
        from sacrebleu.metrics import BLEU, CHRF

        of_corpus = {"chrf": CHRF(), "bleu": BLEU(tokenize=scoring.bleu_tokenizer, force=True)}
        self._of_corpus: dict[str, Any] = {
            name: of_corpus[name] for name in of_corpus if name in scoring.text
        }
        self._rouge = None
        if "rouge" in scoring.text:
            from rouge_score.rouge_scorer import RougeScorer

            self._rouge = RougeScorer(_ROUGE, tokenizer=_Words())
        self.names = [*self._of_corpus, *_ROUGE * bool(self._rouge)]
        self._outputs: list[str] = []
        self._labels: list[str] = []
        self._sums: dict[str, float] = {}
        self._records = 0

    def add(self, outputs: list[str], label: str) -> dict[str, float]:
        """Count a record's samples. Returns those of its scores whose mean is the metric."""
        self._records += 1
        if self._of_corpus:
            self._outputs += outputs
            self._labels += [label] * len(outputs)
        if not self._rouge:
            return {}
        scored = [self._rouge.score(label, output) for output in outputs]
        own = {name: statistics.fmean(each[name].fmeasure for each in scored) for name in _ROUGE}
        self._sums = {name: self._sums.get(name, 0.0) + value for name, value in own.items()}
        return own

    def metrics(self) -> dict[str, float]:
        scores = {name: total / self._records for name, total in self._sums.items()}
        return scores | {
            name: metric.corpus_score(self._outputs, [self._labels]).score
            for name, metric in self._of_corpus.items()
        }
