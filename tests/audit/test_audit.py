"""`task=audit`, on real records with planted faults."""

import json
import random
import re
import shlex
from collections import defaultdict

import numpy as np
import planted
import pytest
from support import write_jsonl

from mixtune.audit import checks, doubts, sensitive
from mixtune.config import keys
from mixtune.config.schema import Config

KEY = "ghp_" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dF3hJ5"


def records(pairs):
    return [{"prompt": prompt, "completion": reply} for prompt, reply in pairs]


@pytest.fixture
def found(tmp_path):
    """By kind and source, the records that the checks without a model find in these sources."""

    def run(objective="causal", more=None, **sources):
        paths = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", x)) for name, x in sources.items()}
        mixture = {"sources": {name: {"path": path, **(more or {})} for name, path in paths.items()}}
        values = {"objective": {"kind": objective}, "mixture": mixture, "cache_dir": str(tmp_path / "cache")}
        checks.run(audit := checks.read(keys.build(Config, values)))
        run.findings, result = audit.findings, defaultdict(set)
        for finding in audit.findings:
            result[finding.kind, finding.source.name].update(finding.records)
        return dict(result)

    return run


def test_the_lists_take_out_what_it_finds_and_only_of_that_file(mixtune, shared_data):
    chance, pairs = random.Random(0), planted.real(shared_data, "gsm8k")[:260]
    own, other, test = pairs[:120], pairs[120:220], pairs[220:]
    hostile = (
        f"What is my key {KEY}?",
        "<script>alert(1)</script> {{7*7}} Ask jo.doe@example.org.",
    )
    added = [planted.retyped(x, chance) for x in own[:10] + other[:5] + test[:7] + test[30:33]]
    added += [("Say it.", "It is done. " * 9), ("Say nothing.", " "), hostile]
    write_jsonl(mixtune.folder / "a.jsonl", records(own))
    write_jsonl(mixtune.folder / "b.jsonl", records(other + added))
    write_jsonl(mixtune.folder / "test.jsonl", records(test[:30]))
    write_jsonl(mixtune.folder / "eval.jsonl", records(test[30:]))
    given = ["mixture=none", "mixture.sources.a.path=a.jsonl", "mixture.sources.b.path=b.jsonl"]
    given += ["mixture.sources.a.eval_path=eval.jsonl", "inference.data.path=test.jsonl"]
    printed = mixtune(
        "task=audit", *given, "audit.sample=0", "model.name=not/needed", "hydra.run.dir=my audit"
    )
    findings = json.loads((mixtune.folder / "my audit" / "audit.json").read_text())["findings"]
    # A solution that lost its "####" in retyping looks cut off.
    findings = [x for x in findings if x["kind"] != "cut_off" or x["records"][0] < 100 or x["source"] != "b"]
    assert {(x["kind"], x["source"], x["other"]): x["records"] for x in findings} == {
        ("duplicate", "b", "a"): list(range(100, 110)),
        ("duplicate", "b", "b"): list(range(110, 115)),
        ("leak", "b", "predictions"): list(range(115, 122)),
        ("leak", "b", "a/eval"): list(range(122, 125)),
        ("looping", "b", None): [125],
        ("empty", "b", None): [126],
        ("secret", "b", None): [127],
        ("personal", "b", None): [127],
    }
    written = "".join(file.read_text() for file in (mixtune.folder / "my audit").rglob("*.*")) + printed
    assert "&lt;script&gt;alert(1)" in written and "{{7*7}}" in written
    assert not re.search(f"<script|{KEY[4:]}|jo.doe", written)
    (override,) = shlex.split(printed.rpartition("add:")[2])
    given += [override, "mixture.sources.b.holdout=0"]
    assert "Nothing was found." in mixtune("task=plan", *given, "hydra.run.dir=plan")
    plan = json.loads((mixtune.folder / "plan" / "plan.json").read_text())["sources"]["b"]
    assert plan["examples"] == 100 and plan["dropped"]["named in mixture.sources.b.exclude"] == 27
    write_jsonl(mixtune.folder / "b.jsonl", records(added + other))
    assert "was made for another version" in mixtune("task=prepare", *given, ok=False)


def test_the_plan_shows_the_quick_checks(mixtune, shared_data):
    pairs = planted.real(shared_data, "gsm8k")[:40]
    write_jsonl(mixtune.folder / "a.jsonl", records(pairs + pairs[:4]))
    write_jsonl(mixtune.folder / "test.jsonl", records(pairs[10:13]))
    given = ["mixture=file", "mixture.sources.data.path=a.jsonl", "mixture.sources.data.holdout=0"]
    printed = mixtune(
        "task=plan", *given, "inference.data.path=test.jsonl", "inference.data.label=completion"
    )
    assert re.search(r"data: Duplicates +4\n", printed) and "would see 3 of the records" in printed


@pytest.mark.parametrize(("name", "least"), [("gsm8k", 57), ("dolly", 15), ("chats", 30)])
def test_cuts_and_loops_are_found_and_clean_records_are_left(found, shared_data, name, least):
    chance, pairs = random.Random(0), [x for x in planted.real(shared_data, name)[:1200] if len(x[1]) > 100]
    cut = [(a, b[: chance.randrange(60, len(b) - 20)]) for a, b in pairs[:60]]
    looped = [(a, f"{b[:50]} {(b[50:90] + ' ') * 5}") for a, b in pairs[60:80]]
    result = found(data=records(cut + looped + pairs[80:]))
    assert len(result["cut_off", "data"] & set(range(60))) >= least
    assert result["looping", "data"] >= set(range(60, 80))
    assert sum(at >= 80 for at in result["cut_off", "data"] | result["looping", "data"]) < 0.02 * len(pairs)


def test_conflicts_and_imbalance(found):
    texts = [{"text": f"Parcel {n} was late", "label": "bad"} for n in range(40)]
    texts += [
        {"text": x, "label": "good"}
        for x in ("parcel 3 was LATE!", "Fine", "Fine", "1+23", "Parcel 4 was on time")
    ]
    texts += [{"text": "fine.", "label": "bad"}, {"text": "12+3", "label": "bad"}]
    stars = [{"text": "Fine", "label": 5}, {"text": "Poor", "label": 1}]
    result = found("classify", a=texts, stars=stars)
    assert result == {
        ("conflict", "a"): {3, 40, 41, 42, 45},
        ("duplicate", "a"): {42},
        ("imbalance", "a"): set(),
    }
    assert next(x for x in found.findings if x.kind == "conflict").to_exclude == [3, 40, 45]


def test_preferences(found, shared_data):
    pairs = planted.real(shared_data, "gsm8k")[:60]
    fair = [{"prompt": a, "chosen": b, "rejected": pairs[at - 1][1]} for at, (a, b) in enumerate(pairs)]
    turned = fair[5] | {"chosen": fair[5]["rejected"], "rejected": fair[5]["chosen"]}
    assert found("dpo", data=[*fair, turned]) == {("conflict", "data"): {5, 60}}
    assert found("dpo", data=[x | {"rejected": "No idea."} for x in fair]) == {
        ("length_bias", "data"): set(range(60))
    }


def test_a_pair_is_a_duplicate_only_with_its_rejected_reply(found):
    pairs = [
        {"prompt": "Name a tree", "chosen": "An oak", "rejected": x}
        for x in ("A cat", "A dog", "a CAT!", KEY)
    ]
    result = found("dpo", data=pairs)
    assert result["secret", "data"] == {3} and result.get(("duplicate", "data"), set()) == {2}


def test_free_replies_conflict_but_are_not_excluded(found):
    pairs = [
        ("Name a colour", "red"),
        ("Name a colour", "blue"),
        ("What is 2+2?", "4"),
        ("What is 2+2?", "5"),
    ]
    assert found(data=records(pairs)) == {("conflict", "data"): {0, 1, 2, 3}}
    assert found.findings[0].to_exclude == [2, 3]


def test_labels_are_masked_too(found):
    found(data=records((f"Who wrote letter {n}?", "jo@example.org" if n < 4 else KEY) for n in range(40)))
    (skew,) = (finding for finding in found.findings if finding.kind == "imbalance")
    assert skew.detail == "36 examples are '***', and 4 are '*** (2)'"


def test_verdicts_and_prompts_conflict_by_their_labels(found):
    judged = [
        {"prompt": "Hi", "completion": x, "label": y} for x, y in (("a", True), ("b", False), ("a", False))
    ]
    assert found("kto", data=judged) == {("conflict", "data"): {0, 2}}
    asked = [{"prompt": f"What is 2+{n}?", "answer": x} for n, x in ((1, 3), (2, 4), (2, 5), (1, 3))]
    assert found("grpo", {"label": "answer"}, data=asked) == {
        ("conflict", "data"): {1, 2},
        ("duplicate", "data"): {3},
    }


def test_it_reads_what_training_does(found):
    rows = [{"text": "One and the same."}, {"text": "Another."}] * 3
    assert found(more={"max_examples": 4, "shuffle": False, "exclude": [0]}, a=rows) == {
        ("duplicate", "a"): {3}
    }


@pytest.mark.parametrize(
    "secret",
    [
        *("jo.doe+x@mail.example.org", "+44 20 7946 0958", "(212) 555-0147", "4111 1111 1111 1111"),
        *("GB82 WEST 1234 5698 7654 32", "536-90-4399", KEY, "AKIA" + "IOSFODNN7EXAMPLE", "hf_" + "aB" * 17),
        *(
            "redis://:hunter2@cache",
            "AIza" + "Sy1" * 12,
            "postgres://admin:hunter2@db.example.org",
            "xoxb-" + "1234567890-1234567890-abcdefghij",
        ),
    ],
)
def test_private_text_is_found_and_masked(found, secret):
    assert set().union(*found(a=[{"text": "Nothing."}, {"text": f"It is {secret} now."}]).values()) == {1}
    assert sensitive.masked(f"It is {secret} now.") == "It is *** now."


@pytest.mark.parametrize(
    "text", ["4111 1111 1111 1112", "100+2000+30000=32100", "1999-2004", "0.4111111111111111", "ACCAGT" * 9]
)
def test_other_numbers_are_not_private(text):
    assert sensitive.masked(text) == text


def test_wrong_labels_are_those_that_the_other_records_speak_against(shared_data):
    pairs, chance = planted.real(shared_data, "reviews"), np.random.default_rng(0)
    truth, is_wrong = np.array([x == "positive" for _, x in pairs]), chance.random(len(pairs)) < 0.1
    states = chance.normal(size=(len(pairs), 8)) + 1.5 * truth[:, None]
    flagged = np.zeros(len(pairs), bool)
    flagged[[at for at, _ in doubts.wrong_labels([x for x, _ in pairs], truth ^ is_wrong, states)]] = True
    assert flagged[is_wrong].mean() > 0.6 and flagged[~is_wrong].mean() < 0.02
    assert doubts.wrong_labels([x for x, _ in pairs], chance.permutation(truth), states) is None


@pytest.mark.parametrize(
    "model", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "bert"))]
)
def test_every_kind_of_model_reads_a_sample(mixtune, tiny_models, shared_data, model):
    pairs, swapped = planted.swapped(planted.real(shared_data, "gsm8k")[:120], 0.2, random.Random(0))
    write_jsonl(mixtune.folder / "a.jsonl", records(pairs))
    write_jsonl(mixtune.folder / "b.jsonl", records(planted.real(shared_data, "reviews")[:200]))
    given = ["mixture=none", "mixture.sources.a.path=a.jsonl", "mixture.sources.b.path=b.jsonl"]
    mixtune("task=audit", *given, f"model.name={tiny_models(model)}", "audit.sample=150", "hydra.run.dir=out")
    audit = json.loads((mixtune.folder / "out" / "audit.json").read_text())
    assert any("150 of the 200" in note for note in audit["notes"])
    flagged = {at for x in audit["findings"] if x["kind"] == "mismatch" for at in x["records"]}
    # A random model knows nothing, but a sum's words recur in its solution.
    assert len(flagged & swapped) >= 0.8 * len(swapped) and len(flagged - swapped) <= 2
