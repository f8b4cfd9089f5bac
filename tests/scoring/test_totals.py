import random
import sys

import pytest
from scipy.stats import binomtest
from scored import Scored
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score
from support import read_jsonl

from mixtune.errors import UserError
from mixtune.scoring.totals import UNREADABLE


@pytest.mark.parametrize("seed", range(20))
def test_metrics_equal_scikit_learns(seed):
    rng = random.Random(seed)
    classes = ["red", "green", "blue", "grey"][: rng.randint(2, 4)]
    labels = rng.choices(classes, k=rng.randint(1, 60))
    outputs = [rng.choice([label, rng.choice(classes), label, "no idea", None]) for label in labels]
    scorer = Scored(list(zip(outputs, labels, strict=True)), classes=classes)
    answers = [output if output in classes else UNREADABLE for output in outputs]
    right = sum(map(str.__eq__, answers, labels))
    interval = binomtest(right, len(labels)).proportion_ci(method="wilson")
    assert scorer.metrics == pytest.approx(
        {
            "accuracy": accuracy_score(labels, answers),
            "accuracy_low": interval.low,
            "accuracy_high": interval.high,
            "macro_f1": f1_score(
                labels, answers, labels=list({*labels, *answers} - {UNREADABLE}), average="macro"
            ),
            "unreadable": outputs.count("no idea") / len(labels),
            "cut_off": 0,
        },
        abs=1e-6,
    )
    expected = confusion_matrix(labels, answers, labels=[*classes, UNREADABLE])[:-1]
    assert scorer.confusion["counts"] == expected.tolist()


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
    metrics = Scored([(output, label)], pattern=r"####\s*(\S+)").metrics
    assert metrics["accuracy"] == right and metrics["unreadable"] == (output in ("18", "#### 1,2"))
    assert "macro_f1" not in metrics


def test_gsm8k_answers_match_themselves_without_commas(shared_data):
    answers = [record["answer"] for record in read_jsonl(shared_data / "gsm8k_test.jsonl")]
    plain = [f"#### {int(answer.rpartition('####')[2].replace(',', ''))}" for answer in answers]
    assert Scored(list(zip(plain, answers, strict=True)), pattern=r"####\s*(\S+)").metrics["accuracy"] == 1


def own(monkeypatch, function):
    monkeypatch.setattr(sys, "own_score", function, raising=False)
    return "sys.own_score"


def test_the_users_own_function_is_averaged_with_errors_as_zero(monkeypatch):
    target = own(
        monkeypatch, lambda output, label, scale: {"length": scale * len(output), "same": output == label}
    )
    metrics = Scored([("ab", "ab"), ("abcd", "x"), (None, "x")], _target_=target, args={"scale": 2}).metrics
    assert (metrics["length"], metrics["same"]) == (4, 1 / 3)


@pytest.mark.parametrize("value", [None, "high", float("nan"), {"c++": 1}, {"accuracy": 1}])
def test_a_score_that_cannot_be_logged_is_refused(monkeypatch, value):
    with pytest.raises(UserError, match=r"inference\.scoring\._target_, on id 0"):
        Scored([("a", "a")], _target_=own(monkeypatch, lambda output, label: value))


@pytest.mark.parametrize(("output", "label"), [("Кошка спит дома", "кошка спит там"), ("猫在家", "猫在外")])
def test_rouge_reads_other_scripts(output, label):
    assert Scored([(output, label)], text=["rouge"]).metrics["rouge1"] == pytest.approx(2 / 3)


def test_numbered_classes_get_a_confusion_matrix():
    scored = Scored([("It is 1.", 1), ("1.0", 1), ("0", 0), ("1", 0), ("7", 0)])
    assert scored.confusion["counts"] == [[1, 1, 1], [0, 2, 0]]
