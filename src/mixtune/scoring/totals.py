"""From each record's scores to the metrics of a set.

The interval and F1 come from running counts, and the tests hold them to scipy's and scikit-learn's. Those
libraries take seconds to import, and scikit-learn would need every record in memory.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mixtune.scoring.labels import Kind
from mixtune.scoring.scorer import Output, Score, Scorer

UNREADABLE = "(unreadable)"  # Or no class of these labels.
_MAX_MATRIX = 200  # Classes. More still get their F1.
_Z = 1.959964  # 95%


def wilson(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it holds near 0 and 1 and on few records."""
    centre = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    return max(0.0, (centre - spread) / (total + _Z**2)), min(1.0, (centre + spread) / (total + _Z**2))


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples include a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _reported_ks(samples: int) -> list[int]:
    """The k of each pass@k that is reported."""
    return sorted({k for k in (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256, 512, samples) if k <= samples})


def describe(scores: Sequence[Score]) -> dict[str, Any]:
    """The fields of a prediction, from the scores of its samples."""
    names = dict.fromkeys(name for score in scores for name in score.scores)
    means = {name: sum(score.scores.get(name, 0.0) for score in scores) / len(scores) for name in names}
    fields: dict[str, Any] = {}
    if verdicts := [score.verdict for score in scores if score.verdict]:
        fields = {"answer": verdicts[0].answer, "correct": verdicts[0].correct}
    if len(verdicts) > 1:
        # Unreadable outputs have no vote, and of answers that tie the earliest wins.
        readable = [verdict for verdict in verdicts if verdict.answer is not None]
        votes = Counter(verdict.vote for verdict in readable)
        winner = max(readable, key=lambda verdict: votes[verdict.vote], default=verdicts[0])
        fields["answers"] = [verdict.answer for verdict in verdicts]
        fields["verdicts"] = [verdict.correct for verdict in verdicts]
        fields["times_correct"] = sum(verdict.correct for verdict in verdicts)
        fields |= {"majority": winner.answer, "majority_correct": winner.correct}
    if means and len(scores) > 1:
        fields["sample_scores"] = [score.scores for score in scores]
    return fields | ({"scores": means} if means else {})


class Totals:
    """Sees each record once, and keeps only counts. A record that ended in an error counts as wrong."""

    def __init__(self, scorer: Scorer, samples: int = 1) -> None:
        self._reader, self._samples, self._metrics = scorer.reader, samples, scorer.metrics
        self._pairs: Counter[tuple[str, str]] = Counter()  # Records, by class and answer.
        self._sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._times_right: Counter[int] = Counter()  # Records, by how many of their samples are right.
        self.records = self._labelled = self._right = self._right_by_vote = self._unreadable = (
            self._cut_off
        ) = 0

    def add(self, outputs: Sequence[Output], scores: Sequence[Score]) -> None:
        """The samples of one record."""
        fields, (label, verdict, _) = describe(scores), scores[0]
        self.records += 1
        self._cut_off += sum(output.cut_off for output in outputs)
        for name, value in fields.get("scores", {}).items():
            self._sums[name] = self._sums.get(name, 0.0) + value
            self._counts[name] += 1
        if not (label and verdict):
            return
        self._labelled += 1
        self._right += verdict.correct
        self._unreadable += verdict.answer is None and outputs[0].text is not None and not outputs[0].cut_off
        for metric, output in itertools.product(self._metrics, outputs):
            metric.add(output, label)
        if self._samples > 1:
            self._times_right[fields["times_correct"]] += 1
            self._right_by_vote += fields["majority_correct"]
        if self._reader.classes and (expected := self._reader.class_of(label)):
            given = expected if verdict.correct else self._reader.classes.get(verdict.answer or "")
            self._pairs[expected, given or UNREADABLE] += 1

    def metrics(self) -> dict[str, float]:
        optional = {name for metric in self._metrics for name in metric.optional}
        metrics = {name: value for metric in self._metrics for name, value in metric.totals().items()}
        metrics |= {
            name: total / (self._counts[name] if name in optional else self.records)
            for name, total in self._sums.items()
        }
        if self._labelled and self._reader.kind is Kind.TEXT:  # There are many right ways to say it.
            metrics.setdefault("exact_match", self._right / self._labelled)
        elif self._labelled:
            metrics |= self._accuracies()
        cut_off = self._cut_off / max(1, self.records * self._samples)
        return metrics | {"cut_off": cut_off}

    def _accuracies(self) -> dict[str, float]:
        low, high = wilson(self._right, self._labelled)
        metrics = {"accuracy": self._right / self._labelled, "accuracy_low": low, "accuracy_high": high}
        metrics["unreadable"] = self._unreadable / self._labelled
        if self._times_right:
            metrics["majority_accuracy"] = self._right_by_vote / self._labelled
            for k in _reported_ks(self._samples):
                passed = (pass_at(k, self._samples, right) * n for right, n in self._times_right.items())
                metrics[f"pass_at_{k}"] = sum(passed) / self._labelled
        if self._pairs:
            sizes: Counter[str] = Counter()
            for (label, answer), count in self._pairs.items():
                sizes[label] += count
                sizes[answer] += count
            f1 = [2 * self._pairs[name, name] / size for name, size in sizes.items() if name != UNREADABLE]
            metrics["macro_f1"] = sum(f1) / len(f1)
        return metrics

    def confusion(self) -> dict[str, Any] | None:
        """`counts[i][j]` records have `labels[i]` and were given `answers[j]`."""
        labels = self._reader.classes.names if self._reader.classes else []
        if not self._pairs or len(labels) > _MAX_MATRIX:
            return None
        answers = [*labels, UNREADABLE]
        counts = [[self._pairs[label, answer] for answer in answers] for label in labels]
        return {"labels": labels, "answers": answers, "counts": counts}
