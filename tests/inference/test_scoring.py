import random
import sys

import pytest
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score
from support import read_jsonl

from mixtune.config.inference import Inference, Scoring
from mixtune.errors import UserError
from mixtune.inference.scoring import UNREADABLE, Scorer


def score(pairs, **scoring):
    scorer = Scorer(Inference(scoring=Scoring(**scoring)), list(dict.fromkeys(label for _, label in pairs)))
    for id, (output, label) in enumerate(pairs):
        scorer.add({"id": id, "output": output, "label": label} | ({"error": "!"} if output is None else {}))
    return scorer


@pytest.mark.parametrize("seed", range(20))
def test_metrics_equal_scikit_learns(seed):
    rng = random.Random(seed)
    classes = ["red", "green", "blue", "grey"][: rng.randint(2, 4)]
    labels = rng.choices(classes, k=rng.randint(1, 60))
    outputs = [rng.choice([label, rng.choice(classes), label, "no idea", None]) for label in labels]
    scorer = score(list(zip(outputs, labels, strict=True)), classes=classes)
    answers = [output if output in classes else UNREADABLE for output in outputs]
    right = sum(map(str.__eq__, answers, labels))
    interval = binomtest(right, len(labels)).proportion_ci(method="wilson")
    assert scorer.metrics() == pytest.approx(
        {
            "accuracy": accuracy_score(labels, answers),
            "accuracy_low": interval.low,
            "accuracy_high": interval.high,
            "macro_f1": f1_score(
                labels, answers, labels=list({*labels, *answers} - {UNREADABLE}), average="macro"
            ),
            "unreadable": outputs.count("no idea") / len(labels),
        },
        abs=1e-6,
    )
    expected = confusion_matrix(labels, answers, labels=[*classes, UNREADABLE])[:-1]
    assert scorer.confusion()["counts"] == expected.tolist()


@pytest.mark.parametrize(
    ("classes", "output", "answer"),
    [
        (["Positive", "Negative"], " **positive.**\n", "Positive"),
        (["Positive", "Negative"], "The review is NEGATIVE, very negative", "Negative"),
        (["Positive", "Negative"], "Positive or Negative", None),
        (["Positive", "Negative"], "Positively dull", None),
        (["Positive", "Negative"], "non-negative", None),
        (["Positive", "Negative"], "", None),
        (["good", "very good"], "It is very good", "very good"),
        (["A", "B"], "It is a B.", "B"),
        (["A", "B"], "a", "A"),
        (["C", "C++"], "Use C++ here", "C++"),
        ([1, 5], "1.5 stars", None),
        ([1, -1], "I say -1.", "-1"),
        ([0, 1], "1.0", "1"),
        ([True, False], "True", "true"),
        (["正面", "负面"], "这是正面的", "正面"),
    ],
)
def test_reading_a_class(classes, output, answer):
    assert Scorer(Inference(), classes).read(output) == answer


@pytest.mark.parametrize(
    ("output", "label", "right"),
    [
        ("#### 3\nNo, wait.\n#### $1,200.00", "so 1200\n#### 1200", True),
        ("#### 18.", 18, True),
        ("#### -3", "#### 3", False),
        ("#### .5", "#### 5", False),
        ("#### 1,2", "#### 12", False),
        ("#### 100", "#### 1", False),
        ("#### 12345678901234567890123456789012", "#### 12345678901234567890123456789013", False),
        ("18", "#### 18", False),
    ],
)
def test_exact_match_after_a_pattern(output, label, right):
    metrics = score([(output, label)], pattern=r"####\s*(\S+)").metrics()
    assert metrics["accuracy"] == right and metrics["unreadable"] == ("#" not in output)
    assert "macro_f1" not in metrics


def test_gsm8k_answers_match_themselves_without_commas(shared_data):
    answers = [record["answer"] for record in read_jsonl(shared_data / "gsm8k_test.jsonl")]
    plain = [f"#### {int(answer.rpartition('####')[2].replace(',', ''))}" for answer in answers]
    assert score(list(zip(plain, answers, strict=True)), pattern=r"####\s*(\S+)").metrics()["accuracy"] == 1


def test_many_different_labels_are_matched_whole():
    pairs = [
        (f"It is city {index}" if index % 2 else f"City {index}.", f"city {index}") for index in range(102)
    ]
    scorer = score(pairs)
    assert scorer.metrics()["accuracy"] == 0.5 and scorer.confusion() is None


def own(monkeypatch, function):
    monkeypatch.setattr(sys, "own_score", function, raising=False)
    return "sys.own_score"


def test_the_users_own_function_is_averaged_with_errors_as_zero(monkeypatch):
    target = own(
        monkeypatch, lambda output, label, scale: {"length": scale * len(output), "same": output == label}
    )
    metrics = score([("ab", "ab"), ("abcd", "x"), (None, "x")], _target_=target, args={"scale": 2}).metrics()
    assert (metrics["length"], metrics["same"]) == (4, 1 / 3)


@pytest.mark.parametrize("value", [None, "high", float("nan"), {"c++": 1}, {"accuracy": 1}])
def test_a_score_that_cannot_be_logged_is_refused(monkeypatch, value):
    with pytest.raises(UserError, match=r"inference\.scoring\._target_, on id 0"):
        score([("a", "a")], _target_=own(monkeypatch, lambda output, label: value))
