"""Scores of free text: word overlap, chrF and BLEU by sacrebleu, and ROUGE by rouge-score."""

from collections import Counter
from typing import Any

import regex

from mixtune.imports import require_extra
from mixtune.scoring.labels import Kind, Label
from mixtune.scoring.reader import Reader
from mixtune.scoring.scorer import Metric, Output, Record
from mixtune.scoring.scorers.overlap import OverlapConfig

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


class Overlap(Metric):
    optional = ("word_f1", *_ROUGE)

    def __init__(self, config: OverlapConfig, reader: Reader) -> None:
        self._is_free_text, self._rouge = reader.kind is Kind.TEXT, None
        # chrF and BLEU are corpus-level scores, and not means over the records.
        self._of_corpus: dict[str, Any] = {}
        self._outputs: list[str] = []
        self._labels: list[str] = []
        if config.text:
            require_extra("text", "inference.scoring.text")
        if "rouge" in config.text:
            from rouge_score.rouge_scorer import RougeScorer

            self._rouge = RougeScorer(_ROUGE, tokenizer=_Words())
        if wanted := [name for name in ("chrf", "bleu") if name in config.text]:
            from sacrebleu.metrics import BLEU, CHRF

            known = {"chrf": CHRF(), "bleu": BLEU(tokenize=config.bleu_tokenizer, force=True)}
            self._of_corpus = {name: known[name] for name in wanted}

    def score(self, output: Output, record: Record, label: Label | None) -> dict[str, float]:
        reply, scores = output.text or "", {}
        if label and self._is_free_text:
            scores["word_f1"] = word_f1(reply, label.text)
        if label and self._rouge:
            scores |= {name: score.fmeasure for name, score in self._rouge.score(label.text, reply).items()}
        return scores

    def add(self, output: Output, label: Label) -> None:
        if self._of_corpus:
            self._outputs.append(output.text or "")
            self._labels.append(label.text)

    def of_one(self, output: Output, label: Label) -> dict[str, float]:
        for metric in self._of_corpus.values():
            metric.effective_order = True  # Else BLEU is 0 for a reply of under four words.
        pair = output.text or "", [label.text]
        return {name: metric.sentence_score(*pair).score / 100 for name, metric in self._of_corpus.items()}

    def totals(self) -> dict[str, float]:
        return {
            name: metric.corpus_score(self._outputs, [self._labels]).score
            for name, metric in self._of_corpus.items()
            if self._outputs
        }


create = Overlap
