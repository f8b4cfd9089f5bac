"""Several samples for each record, and the scores of free text."""

import itertools
import random
import statistics
from collections import Counter

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from mixtune.errors import JobFailed, UserError


def test_samples_differ_and_do_not_depend_on_the_batch(scoring, workers):
    scoring(samples=3, temperature=1.0)
    scoring(samples=3, temperature=1.0, batch_tokens=1, name="singly")
    lines = scoring.lines()
    assert lines == scoring.lines("singly")
    assert [line["outputs"][0] for line in lines] == scoring.outputs()
    assert all(len(set(line["outputs"])) == 3 for line in lines)


def test_each_sample_answers_its_own_record(scoring, workers):
    assert scoring(samples=2, temperature=1.0, top_p=1e-6)["predictions/records"] == 12
    assert [line["outputs"] for line in scoring.lines()] == [[each] * 2 for each in scoring.stock()]


def test_pass_at_k_and_the_vote_equal_a_count_of_every_case(scoring, answering):
    draw = random.Random(0)
    said = [draw.choice(["Positive", "negative.", "Negative", "who knows"]) for _ in range(12 * 5)]
    answering(lambda at: {"output": said[at]})
    metrics = scoring(samples=5, temperature=1.0)
    read = [[each.lower().strip(".") for each in said[at : at + 5]] for at in range(0, 60, 5)]
    labels = ["negative", "positive"] * 6
    for k in (1, 2, 4, 5):
        passed = [
            label in some
            for own, label in zip(read, labels, strict=True)
            for some in itertools.combinations(own, k)
        ]
        assert metrics[f"predictions/pass_at_{k}"] == pytest.approx(statistics.fmean(passed))
    voted = [Counter(each for each in own if each != "who knows").most_common(1)[0][0] for own in read]
    assert [line["majority"].lower() for line in scoring.lines()] == voted
    assert metrics["predictions/majority_accuracy"] == statistics.fmean(map(str.__eq__, voted, labels))
    assert metrics["predictions/accuracy"] == statistics.fmean(
        own[0] == label for own, label in zip(read, labels, strict=True)
    )


def test_a_record_is_done_only_with_all_of_its_samples(scoring, answering):
    answering(lambda at: at != 7 and {"output": "Positive"})
    with pytest.raises(JobFailed, match="1 of 12 records got no result"):
        scoring(samples=3, temperature=1.0)
    assert [line["id"] for line in scoring.lines() if "owed" in line] == ["r2"]
    answering(lambda at: {"output": "Negative", "unfinished": True})
    scoring(samples=3, temperature=1.0)
    line = scoring.lines()[2]
    assert (line["outputs"], line["unfinished_outputs"]) == (["Positive", "Negative", "Positive"], [1])
    with pytest.raises(UserError, match=r"inference\.samples"):
        scoring(samples=4, temperature=1.0)


def test_errors_are_counted_by_record_and_are_wrong(scoring, answering):
    answering(lambda at: {"error": "no"} if at in (3, 4) else {"output": "Positive"})
    metrics = scoring(samples=3, temperature=1.0, max_errors=1)
    assert (metrics["predictions/errors"], metrics["predictions/pass_at_3"]) == (1, 5 / 12)


def test_an_id_that_repeats_is_refused_with_samples_too(scoring, workers):
    scoring.write([*scoring.records, scoring.records[0]])
    with pytest.raises(UserError, match="r0"):
        scoring(samples=2, temperature=1.0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"samples": 2}, "same greedy output"),
        ({"samples": 2, "temperature": 1, "choices": ["Positive", "Negative"]}, "generates nothing"),
        ({"scoring": {"last_number": True, "pattern": "x"}}, "Choose one"),
        ({"scoring": {"text": ["meteor"]}}, "chrf"),
        ({"scoring": {"text": ["bleu"]}, "data": {"label": None, "values": {}}}, "compares with a label"),
        ({"engine": "native", "tensor_parallel": 2}, "are vLLM's"),
        ({"vllm": {"dtype": "half"}}, "Set inference.precision"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(scoring, workers, settings, message):
    with pytest.raises(UserError, match=message):
        scoring(**settings)
    assert not workers


def test_text_scores_equal_those_of_the_libraries(scoring, answering):
    draw, words = (
        random.Random(1),
        ["The", "cat", "sat", "on", "the", "mat,", "and", "a", "well-fed", "dog", "ran", "3.5", "miles."],
    )
    labels = [" ".join(draw.sample(words, 3) + words[:8]) for _ in range(12)]
    said = [" ".join(word for word in label.split() if draw.random() < 0.8) for label in labels]
    scoring.write([record | {"label": label} for record, label in zip(scoring.records, labels, strict=True)])
    answering(lambda at: {"output": said[at]} if at else {"error": "no"})
    metrics = scoring(data={"values": {}}, scoring={"text": ["chrf", "bleu", "rouge"]}, max_errors=1)
    said[0] = ""
    expected = {
        "bleu": sacrebleu.corpus_bleu(said, [labels]).score,
        "chrf": sacrebleu.corpus_chrf(said, [labels]).score,
    }
    for name in ("rouge1", "rouge2", "rougeL"):
        expected[name] = statistics.fmean(
            each[name].fmeasure for each in map(RougeScorer([name]).score, labels, said)
        )
    assert {name: metrics[f"predictions/{name}"] for name in expected} == pytest.approx(expected)
    assert 10 < expected["bleu"] < 90
