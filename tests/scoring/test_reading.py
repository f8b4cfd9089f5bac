"""Outputs are read as a person would read them."""

import csv
import json
import random
import re
from fractions import Fraction

import pytest
from scored import Scored, is_right
from support import read_jsonl

from mixtune.config.scoring import Scoring
from mixtune.scoring.reader import Reader
from mixtune.scoring.scorer import Output

MOODS = ["positive", "negative"]

RIGHT = [
    ("Answer: Janet has 16 eggs. She sells 16-7=9. She makes 9*2 = $18.", 18),
    ("Answer: 16 - 7 = 9 eggs are sold. She makes 9*2 = $18.", 18),
    ("Answer: 12\nCheck: 12 / 3 = 4", 12),
    ("Here's the answer:\n1. She has 9 eggs.\n2. She makes $18.", 18),
    ("Answer: In 5 years he will be 18.", 18),
    ("#### Step 1: eggs\n16-7=9\n#### Step 2: money\n9*2=18\nThe final total is **18**.", 18),
    ("The answer is $1.5 million.", 1_500_000),
    ("The answer is 25 percent", 0.25),
    (r"The answer is \(2 \times 9 = 18\).", 18),
    (r"The number of students who like either sport is \boxed{12}.", 12),
    ("The answer is 18. Would you like 2 more examples?", 18),
    ("#### 18\n\nQuestion: If Tom has 3 apples, how many are left?", 18),
    ("The answer is 12. Wait, that's wrong. It is 13.", 13),
    ('{"answer": 18, "confidence": 0.9}', 18),
    ("I'd rate it 4 stars on a scale of 1 to 5.", 4),
    ("It rose from 10 to 12.", 12),
    ("Call Me Maybe is by Carly Rae Jepsen.", "Carly Rae Jepsen"),
    ("December 14, 1972", ["14 December 1972", "December 1972"]),
    ("He was born in Honolulu, Hawaii, on August 4, 1961.", "Honolulu"),
    ("Use `SELECT a FROM t` for that.", "SELECT a FROM t"),
    ("Denver Broncos", [{"text": "Denver Broncos", "answer_start": 1}]),
    ("It is unanswerable.", {"text": [], "answer_start": []}),
    ('{"a": 1}', "{'a': 1}"),
    ("The answer is 12.", 12),
    ("3/4", 0.75),
    ("0.75", "3/4"),
    ("-$40", -40),
    ("$-40", "-40"),
    ("−5", -5),
    (r"\boxed{4{,}300}", 4300),
    (r"\boxed{12\,000}", 12000),
    (r"\boxed{12} (checked in 2 ways)", 12),
    ("12 m^2", 12),
    ("It covers 12 m².", 12),
    (r"$\boxed{12 \text{ m}^2}$", 12),
    (r"\boxed{\frac{1}{2}}", 0.5),
    (r"So $x = \dfrac{3}{4}$.", "0.75"),
    ("1 1/2 cups", 1.5),
    ("1½ cups", 1.5),
    ("0.333333", "1/3"),
    ("25%", 25),
    ("25%", 0.25),
    ("25", "25%"),
    ("1.5 million", 1_500_000),
    ("1e-3", 0.001),
    (r"3 \times 10^{4}", 30_000),
    ("0.3", 0.1 + 0.2),
    ("There are twelve.", 12),
    ("It costs $1,250.50 in all", "1250.5"),
    ("It is 12, not 13.", 12),
    ("It is not 13. It is 12.", 12),
    ("The number who did not pass is 12.", 12),
    ("She makes $18 in 2 days.", 18),
    ("She makes **$18** selling 9 eggs.", 18),
    ("12, because 3 x 4 is that", 12),
    ("12\n\nI multiplied 3 and 4.", 12),
    ("1. Add 3 and 4.\n2. That gives 7.", 7),
    ("The answer is 3 x 4 = 12.", 12),
    ("The answer is:\n12\nChecked against 3 others.", 12),
    ("Maybe 11? Let me check: 3 x 4 = 12. The answer is 12.", 12),
    ("I give it 4 out of 5.", 4),
    ("3/4, or 0.75", 0.75),
    ("答案是12。", 12),
    ("The answer is 18.", "She sells 9 eggs at $2.\n#### 18"),
    ("#### 1200", "So 600 * 2.\n#### 1,200"),
    ("It is 1/2.", r"Halve it, so the chance is $\boxed{\frac{1}{2}}$."),
    (r"$\sqrt{8}$", r"2\sqrt{2}"),
    (r"The answer is $\boxed{1 + x^2}$", "x^2+1"),
    ("1+x^2", "$x^2+1$"),
    (r"It is $\frac{\pi}{2}$.", r"\pi/2"),
    ("B", "The others cannot hold water. The answer is B."),
    ("Dunmore", ["Dunmore", "Dunmore harbour"]),
    ("It was built at dunmore harbour.", ["Dunmore", "Dunmore harbour"]),
    ("Dunmore", '["Dunmore", "Dunmore harbour"]'),
    ("Dunmore", "['Kells' 'Dunmore']"),
    ("Dunmore", {"text": ["Dunmore"], "answer_start": [4]}),
    ("In 1972.", ["14 December 1972", "1972"]),
    ("On December 14 1972", ["December 14, 1972"]),
    ("Beatles", ["The Beatles"]),
    ("It is Malmo.", "Malmö"),
    ("the US", "U.S."),
    ("Paris, France", "Paris"),
    ("Mumbai, or Bombay", ["Bombay", "Mumbai"]),
    ("It is Paris, not Rome.", "Paris"),
    ("It was No Country for Old Men.", "No Country for Old Men"),
    ('{"b": 2, "a": 1}', {"a": 1, "b": 2}),
]
WRONG = [
    ("Answer: Janet has 16 eggs. She makes 9*2 = $18.", 16),
    ("2 million", "2 billion"),
    ("10 to 12", 12),
    ("12, maybe", 12),
    (r"\boxed{x=3 \text{ or } x=5}", 5),
    ("SELECT a FROM t WHERE x > 1", "SELECT a FROM t"),
    ("ls -la", "ls"),
    ("West Virginia", "Virginia"),
    ("The capital is Sydney, although many think it is Canberra.", "Canberra"),
    ("It is Canada, who won.", "WHO"),
    ("It is not 12", 12),
    ("I don't think the answer is 12.", 12),
    ("12 is not the answer.", 12),
    ("The answer is 12. No, wait, it is not 12.", 12),
    ("12 or 13", 12),
    ("12 or 13", 13),
    ("It is 12 apples or maybe 13 apples.", 13),
    ("The answer is 12. Or maybe 13.", 12),
    ("Maybe 12", 12),
    ("Is it 12?", 12),
    ("12, but I am not sure.", 12),
    ("Between 10 and 12.", 12),
    ("10-12", 12),
    ("More than 12.", 12),
    (r"\boxed{12} or \boxed{13}", 13),
    ("1/4", "3/4"),
    ("1/4", 4),
    (r"\boxed{\frac{1}{2}}", 2),
    ("−5", 5),
    ("12 m^2", 2),
    ("0.33", "1/3"),
    ("0.0000001", "0.0000002"),
    ("120", 12),
    ("1.2", 12),
    ("At 3:30", 30),
    ("12345678901234567890123456789012", "12345678901234567890123456789013"),
    ("The answer is 9.", "She sells 9 eggs at $2.\n#### 18"),
    (r"\sqrt{2}", 2),
    (r"\boxed{x^2}", "x^2+1"),
    ("Not Dunmore.", ["Dunmore", "Dunmore harbour"]),
    ("Dunmore or Kells", ["Dunmore"]),
    ("Kells or Dunmore", ["Dunmore"]),
    ("Kells, Dunmore, Cork, Sligo", ["Dunmore"]),
    ("Perhaps Dunmore.", ["Dunmore"]),
    ("Dunmoreland", ["Dunmore"]),
    ("Paris is lovely. The answer is Rome.", "Paris"),
    ("Rome is larger than Paris.", "Paris"),
    ('{"a": 2}', {"a": 1}),
    ("", 0),
]


@pytest.mark.parametrize(("output", "label"), RIGHT)
def test_right(output, label):
    assert is_right(output, label)


@pytest.mark.parametrize(("output", "label"), WRONG)
def test_wrong(output, label):
    assert not is_right(output, label)


@pytest.mark.parametrize(
    ("output", "label", "right"),
    [
        *[(output, label, True) for output, label in RIGHT[:11]],
        *[
            (output, label, False)
            for output, label in WRONG[:21]
            if isinstance(label, int) and "10" not in output
        ],
        ("1,2,3", 3, True),
        ("half, or .5", "First 99, and then .5", True),
    ],
)
def test_asking_for_the_last_number_reads_it_as_well(output, label, right):
    assert is_right(output, label, last_number=True) == right


@pytest.mark.parametrize(
    ("classes", "output", "answer"),
    [
        (["Positive", "Negative"], " **positive.**\n", "Positive"),
        (["Positive", "Negative"], "The review is NEGATIVE, very negative", "Negative"),
        (MOODS, "not positive", None),
        (MOODS, "It isn’t positive.", None),
        (MOODS, "I would not say that this review is positive.", None),
        (MOODS, "Neither positive nor negative.", None),
        (MOODS, "Negative, not positive.", "negative"),
        (MOODS, "Not positive, but negative.", "negative"),
        (MOODS, "Negative rather than positive", "negative"),
        (MOODS, 'The words "not good" make it negative.', "negative"),
        (MOODS, "He does not like it so it is negative.", "negative"),
        (MOODS, "Negative. The positive words are sarcastic.", "negative"),
        (MOODS, "It has positive and negative parts.\nSentiment: negative", "negative"),
        (MOODS, "Positive or negative", None),
        (MOODS, "positive, negative", None),
        (MOODS, "The answer is positive or negative.", None),
        (MOODS, "It might be positive.", None),
        (MOODS, "Positively dull", None),
        (MOODS, "non-negative", None),
        (MOODS, "", None),
        (["yes", "no"], "I have no idea", None),
        (["yes", "no"], "There is no way to tell.", None),
        (["yes", "no"], "Yes, no doubt.", "yes"),
        (["yes", "no"], "No, it is not.", "no"),
        (["yes", "no"], "No it is not", "no"),
        (["yes", "no"], "Yes and no.", None),
        (["yes", "no", "maybe"], "Maybe.", "maybe"),
        (["spam", "not spam"], "This is not spam.", "not spam"),
        (["spam", "not spam"], "This is spam.", "spam"),
        (["card_arrival", "card_lost"], "It is about card arrival.", "card_arrival"),
        (["good", "very good"], "It is very good", "very good"),
        (["A", "B"], "It is a B.", "B"),
        (["A", "B"], "A cat fits B.", "B"),
        (["A", "B"], "(B) Paris", "B"),
        (["A", "B"], "a", "A"),
        (["C", "C++"], "Use C++ here", "C++"),
        ([1, -1], "I say -1.", "-1"),
        ([True, False], "True", "true"),
        (["正面", "负面"], "这是正面的", "正面"),
        (["正面", "负面"], "这不是正面的", None),
    ],
)
def test_reading_a_class(classes, output, answer):
    assert Scored([(output, label) for label in classes * 2]).verdicts[0].answer == answer


@pytest.mark.parametrize(
    ("output", "label"), [("I have no idea", "no"), ("positive and negative", "positive")]
)
def test_a_set_with_one_label_still_knows_its_rivals(output, label):
    assert not is_right(output, label)


def test_the_questions_own_numbers_and_words_are_no_answer():
    assert is_right("So 18 eggs go to the 3 shops.", 18, prompt="She has 3 shops. How many eggs?")
    asked = "The ferry leaves from Dunmore. Where does it leave from, do you think"
    assert not is_right(asked, "Dunmore", prompt=asked) and is_right("From Dunmore.", "Dunmore", prompt=asked)


@pytest.mark.parametrize(
    ("output", "label"),
    [("The review starts positive, but", "positive"), ("3 x 4 = 12, and then we", 12), ("12", 12)],
)
def test_an_output_that_was_cut_off_is_never_right(output, label):
    metrics = Scored([(Output(output, cut_off=True), label), (str(label), label)]).metrics
    assert (metrics["accuracy"], metrics["cut_off"], metrics["unreadable"]) == (0.5, 0.5, 0)


@pytest.mark.parametrize(
    ("label_of", "name"),
    [
        (lambda n: n, "numbers"),
        (lambda n: n % 7, "numbers"),
        (lambda n: f"city {n}", "short answers"),
        (lambda n: f"team {n // 3}", "classes"),
        (lambda n: [f"port {n}", "Dunmore"], "lists of accepted answers"),
        (lambda n: f"Add {n} and 0.\n#### {n}", "worked solutions"),
    ],
)
@pytest.mark.parametrize("records", [30, 100, 400])
def test_the_number_of_records_changes_neither_the_scorer_nor_the_score(label_of, name, records):
    labels = [label_of(n) for n in range(records)]
    said = [label[0] if isinstance(label, list) else str(label).rpartition("# ")[2] for label in labels]
    scored = Scored([(f"The answer is {each}.", label) for each, label in zip(said, labels, strict=True)])
    assert (scored.reader.name, scored.metrics["accuracy"]) == (name, 1)
    shifted = Scored(
        [(f"The answer is {each}.", label) for each, label in zip(said, labels[3:], strict=False)]
    )
    assert shifted.metrics["accuracy"] == 0


@pytest.mark.parametrize("seed", range(5))
def test_any_way_of_writing_a_number_is_that_number(seed):
    draw = random.Random(seed)
    for _ in range(60):
        number = Fraction(draw.randint(-(10**7), 10**7), draw.choice([1, 1, 2, 4, 100]))
        sign, size = "-" * (number < 0), abs(number)
        written = draw.choice(
            [
                f"{float(number):.2f}",
                f"{sign}${float(size):,.2f}",
                f"{sign.replace('-', '−')}{size.numerator}/{size.denominator}",
                rf"\boxed{{{float(number):,.2f}}}".replace(",", "{,}"),
            ]
        )
        output = draw.choice(["{}", "So 2 + 2 is 4. The total is {}.", "**{}** metres", "Answer: {}"]).format(
            written
        )
        assert is_right(output, float(number)), output
        assert not is_right(output, float(number + Fraction(1, 100))), output
        assert not is_right(f"It is not {written}.", float(number))


def test_gsm8k_needs_no_key(shared_data):
    solutions = [record["answer"] for record in read_jsonl(shared_data / "gsm8k_test.jsonl")]
    finals = [int(each.rpartition("#### ")[2].replace(",", "")) for each in solutions]
    for outputs, accuracy in [
        (solutions, 1),
        ([f"The answer is {final}." for final in finals], 1),
        ([f"The answer is {final + 1}." for final in finals], 0),
    ]:
        scored = Scored(list(zip(outputs, solutions, strict=True)))
        assert (scored.reader.name, scored.metrics["accuracy"]) == ("worked solutions", accuracy)


def test_peoples_own_solutions_are_read_without_their_final_line(shared_data):
    records = read_jsonl(shared_data / "gsm8k_test.jsonl")[:400]
    right = [
        is_right(each["answer"].rpartition("\n####")[0], each["answer"], prompt=each["question"])
        for each in records
    ]
    assert sum(right) / len(right) > 0.95


def test_free_text_has_an_overlap_and_no_accuracy(shared_data):
    replies = [record["response"] for record in json.loads((shared_data / "dolly_test.json").read_bytes())]
    scored = Scored([(" ".join(reply.split()[::-1]), reply) for reply in replies])
    assert scored.reader.name.startswith("free text") and "accuracy" not in scored.metrics
    assert scored.metrics["word_f1"] == 1 and scored.metrics["exact_match"] < 0.2


@pytest.mark.slow
def test_no_real_text_breaks_the_reader(shared_data):
    with (shared_data / "amazon_cells_labelled.txt").open(encoding="cp1252") as file:
        texts = [row[0] for row in csv.reader(file, delimiter="\t")][:150]
    texts += [
        "1 " * 2000,
        "{" * 5000,
        "\\boxed{" * 3000,
        "not " * 2000,
        "9" * 9000,
        "$" * 2000,
        "1/0",
        "\ud800 1",
    ]
    for text in texts:
        assert is_right(text, text)
        assert not any(is_right(text, label) for label in (31415, ["Dunmore"], "maybe"))


def test_what_a_model_writes_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert not any(is_right(output, "x^2") for output in (code, rf"\boxed{{{code}}}", f"${code}$"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("classes", "output", "answer"),
    [
        (["yes", "no"], "Yes, you can use either card.", "yes"),
        (["yes", "no"], "No, it does not matter whether you pay.", "no"),
        (["yes", "no"], "The answer is no based on the passage.", "no"),
        (MOODS, "Negative. The customer is unsure how to charge it.", "negative"),
        (MOODS, "Negative\n\nReview: Great phone\nSentiment: Positive", "negative"),
        (MOODS, '{"sentiment": "negative", "reason": "it might break"}', "negative"),
        (MOODS, "There is nothing positive here.", None),
        ([*"ABCD"], "Option A seems correct.", "A"),
        ([*"ABCD"], "The answer is A based on the passage, while B is too small.", "A"),
        ([*"ABCD"], "The correct answer is (b)", "B"),
        ([*"ABCD"], "A 5 kg mass melts at 100 °C.", None),
        (["spam", "ham"], '{"spam": false}', None),
        (["spam", "ham"], "Spam: no", None),
        (["spam", "ham"], "This is unlikely to be spam.", None),
    ],
)
def test_what_is_around_a_class(classes, output, answer):
    reader = Reader(Scoring(), [(each, 5) for each in classes])
    assert reader(output, reader.label(classes[0])).answer == answer


@pytest.mark.parametrize(
    ("output", "label", "prompt"),
    [
        ("It was released on December 18, 2009.", ["2009"], "when did avatar come out"),
        ("It came out in 1997 and won 11 Oscars.", ["1997"], "In what year was Titanic made?"),
        ("Rating: 4/5", 4, ""),
    ],
)
def test_years_and_ratings(output, label, prompt):
    reader = Reader(Scoring(), [(label, 1)] if prompt else [(each, 5) for each in range(1, 6)])
    assert reader(output, reader.label(label), prompt).correct


def test_a_heading_before_the_working_changes_little(shared_data):
    solutions = [each["answer"] for each in read_jsonl(shared_data / "gsm8k_test.jsonl")[:300]]
    outputs = ["Answer: " + re.sub("<<.*?>>", "", each).partition("####")[0] for each in solutions]
    assert sum(map(is_right, outputs, solutions)) > 290
