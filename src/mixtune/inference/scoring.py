"""Read an answer out of each output, and compare it with the label.

The interval and F1 come from running counts, and the tests hold them to scipy's and scikit-learn's. Those
libraries take seconds to import, and scikit-learn would need every record in memory.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from mixtune.config.inference import Inference
from mixtune.errors import UserError
from mixtune.imports import load_target
from mixtune.inference.ledger import Ledger
from mixtune.inference.text_scores import TextScores
from mixtune.runs.samples import pass_at
from mixtune.runs.text import as_text

# With more different labels than this, they are free text rather than classes.
MAX_CLASSES = 100
UNREADABLE = "(unreadable)"

_NUMBER = re.compile(r"[-+]?(\d+|\d{1,3}(,\d{3})+)?(\.\d+)?")
_METRIC_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_ -]{0,79}")
_OWN_METRICS = ("accuracy", "accuracy_low", "accuracy_high", "macro_f1", "unreadable", "records", "errors")
_Z = 1.959964  # 95%


def normalise(text: str) -> str:
    """Equal for answers that differ only in case, spacing, enclosing marks or the writing of a number."""
    text = " ".join(text.casefold().split())
    bare = text.lstrip("\"'`*$ ").rstrip("\"'`*.!, ") or text
    if _NUMBER.fullmatch(bare) and any(map(str.isdigit, bare)):
        digits = format(Decimal(bare.replace(",", "")), "f")
        digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
        return "0" if digits == "-0" else digits
    return bare


def wilson(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it holds near 0 and 1 and on few records."""
    centre = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    return max(0.0, (centre - spread) / (total + _Z**2)), min(1.0, (centre + spread) / (total + _Z**2))


def tries(samples: int) -> list[int]:
    """The k of each pass@k that is reported."""
    return sorted({k for k in (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256, 512, samples) if k <= samples})


class Scorer:
    """Sees each prediction once, and keeps only counts. `labels` are the different ones in the data."""

    def __init__(self, inference: Inference, labels: Sequence[Any]) -> None:
        scoring = inference.scoring
        self._pattern = re.compile(scoring.expression) if scoring.expression else None
        self._function = scoring._target_ and load_target(scoring._target_, "inference.scoring._target_")
        self._args, self._samples = scoring.args, inference.samples
        self._text = TextScores(scoring) if scoring.text else None
        self.classes: dict[str, str] = {}  # By their normal form.
        names = [as_text(label) for label in labels]
        if stated := scoring.classes or inference.choices:
            self.classes = {normalise(name): name for name in stated}
            key = "inference.scoring.classes" if scoring.classes else "inference.choices"
            if len(self.classes) < len(stated):
                raise UserError(f"{key}: some of {stated} differ only in case or marks. Tell them apart.")
            for name in names:
                if normalise(self._extract(name) or name) not in self.classes:
                    raise UserError(
                        f"the label {name!r} is not among {key} ({', '.join(stated)}). Add it there, or map "
                        "the labels with inference.data.values."
                    )
        elif not (self._pattern or self._text) and 0 < len(names) <= MAX_CLASSES:
            mapped = inference.data.values.get(inference.data.label or "", {}).values()
            self.classes = {normalise(name): name for name in sorted({*names, *mapped}) if name.strip()}
        self._mentions = _mentions(list(self.classes.values()))
        self._pairs: Counter[tuple[str, str]] = Counter()
        self._sums: dict[str, float] = {}
        sampled = ["majority_accuracy", *(f"pass_at_{k}" for k in tries(self._samples))] * (self._samples > 1)
        self._taken = {*_OWN_METRICS, *sampled, *(self._text.names if self._text else ())}
        self._times_right: Counter[int] = Counter()  # Records, by how many of their samples are right.
        self._right_by_vote = self._seen = self._labelled = self._right = self._unreadable = 0

    @staticmethod
    def for_ledger(inference: Inference, ledger: Ledger) -> "Scorer":
        stated = inference.scoring.classes or inference.choices or ()
        return Scorer(inference, ledger.labels(len(stated) + MAX_CLASSES + 1))

    def _extract(self, text: str) -> str | None:
        if not self._pattern:
            return text
        matches = list(self._pattern.finditer(text))
        return matches[-1][min(1, self._pattern.groups)] if matches else None

    def read(self, output: str) -> str | None:
        """The answer in `output`, or None where it is unreadable."""
        text = (self._extract(output) or "").strip()
        if not text or not self.classes:
            return text or None
        if normalise(text) in self.classes:
            return self.classes[normalise(text)]
        named = {self.classes.get(normalise(found)) for found in self._mentions.findall(text)}
        return named.pop() if len(named) == 1 else None

    def add(self, line: dict[str, Any]) -> None:
        """Count a prediction, and note in it what was read. One that ended in an error counts as wrong."""
        self._seen += 1
        if self._function and "error" not in line:
            self._add_own(line)
        if "label" not in line:
            return
        label = as_text(line["label"])
        expected = normalise(self._extract(label) or label)
        answer = None if "error" in line else self.read(line["output"])
        correct = answer is not None and normalise(answer) == expected
        line |= {"answer": answer, "correct": correct}
        self._labelled += 1
        self._right += correct
        self._unreadable += answer is None and "error" not in line
        if self._text:
            line["scores"] = line.get("scores", {}) | self._text.add(self._outputs(line), label)
        if self._samples > 1:
            self._add_samples(line, expected)
        if self.classes:
            self._pairs[self.classes.get(expected, label), answer or UNREADABLE] += 1

    def _outputs(self, line: dict[str, Any]) -> list[str]:
        return line.get("outputs") or [line["output"] or ""] * self._samples

    def _add_samples(self, line: dict[str, Any], expected: str) -> None:
        """Unreadable outputs have no vote, and of answers that tie the earliest wins."""
        answers = [self.read(output) for output in self._outputs(line)]
        votes = Counter(normalise(answer) for answer in answers if answer is not None)
        winner = max(votes, key=votes.__getitem__, default=None)
        majority = next((each for each in answers if each is not None and normalise(each) == winner), None)
        line |= {"answers": answers, "times_correct": votes[expected]}
        line |= {"majority": majority, "majority_correct": winner == expected}
        self._times_right[votes[expected]] += 1
        self._right_by_vote += winner == expected

    def _add_own(self, line: dict[str, Any]) -> None:
        scores: dict[str, float] = {}
        for output in self._outputs(line):
            for name, number in self._own(output, line).items():
                scores[name] = scores.get(name, 0.0) + number / self._samples
        for name, number in scores.items():
            self._sums[name] = self._sums.get(name, 0.0) + number
        line["scores"] = scores

    def _own(self, output: str, line: dict[str, Any]) -> dict[str, float]:
        assert self._function
        where = f"inference.scoring._target_, on id {line['id']!r},"
        try:
            value = self._function(output, line.get("label"), **self._args)
            given = value if isinstance(value, Mapping) else {"score": value}
            scores = {name: float(number) for name, number in given.items()}
        except Exception as error:
            raise UserError(
                f"{where} failed or gave no number: {error!r}. Fix it and run again; the outputs are kept."
            ) from None
        for name, number in scores.items():
            if not (isinstance(name, str) and _METRIC_NAME.fullmatch(name)) or name in self._taken:
                raise UserError(
                    f"{where} gave a score named {name!r}, which is taken or not plain. Rename it."
                )
            if not math.isfinite(number):
                raise UserError(f"{where} gave {name} = {number}. Return a finite number.")
        return scores

    def metrics(self) -> dict[str, float]:
        metrics = {name: total / self._seen for name, total in self._sums.items()}
        if self._labelled:
            low, high = wilson(self._right, self._labelled)
            metrics |= {"accuracy": self._right / self._labelled, "accuracy_low": low, "accuracy_high": high}
            metrics["unreadable"] = self._unreadable / self._labelled
            metrics |= self._text.metrics() if self._text else {}
        if self._times_right:
            metrics["majority_accuracy"] = self._right_by_vote / self._labelled
            for k in tries(self._samples):
                passed = (
                    pass_at(k, self._samples, right) * count for right, count in self._times_right.items()
                )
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
        if not self._pairs:
            return None
        labels = list(self.classes.values())
        answers = [*labels, UNREADABLE]
        counts = [[self._pairs[label, answer] for answer in answers] for label in labels]
        return {"labels": labels, "answers": answers, "counts": counts}


def _mentions(classes: list[str]) -> re.Pattern[str]:
    """Finds classes as whole words, the longest first, so that "very good" is not also "good"."""
    forms = []
    for name in sorted(classes, key=len, reverse=True):
        form = re.escape(name.strip())
        # The class "A" is not the word "a".
        form = form if len(name) == 1 else f"(?i:{form})"
        # "1" is not in "1.5" or "-1". Scripts without spaces have no word boundaries to ask for.
        spaced = max(name) < "\u0e00"
        forms.append(rf"(?<![\w-])(?<!\d[.,]){form}(?!\w|[.,]\d)" if spaced else form)
    return re.compile("|".join(forms))
