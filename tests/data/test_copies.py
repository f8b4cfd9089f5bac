"""Copies are found by their own content, and what only shares a template is none."""

import itertools
import json
import random
import unicodedata

import numpy as np
import planted
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_jsonl

from mixtune.config import keys
from mixtune.config.schema import Config
from mixtune.config.training import Model
from mixtune.data.copies.judge import Level
from mixtune.data.copies.letters import OPERATORS, folded
from mixtune.data.copies.repeats import repeats
from mixtune.data.copies.search import Finder, Search
from mixtune.data.copies.template import Template
from mixtune.data.copies.texts import Spelling, Strings, Text
from mixtune.data.prepare import prepare
from mixtune.data.tokenizer import load_tokenizer
from mixtune.errors import UserError

LONG = (
    "You are a careful assistant. Read the text below closely, weigh what it says, and answer as the "
    "guidelines of the shop require.\nText: {}\nAnswer in one word."
)
OTHER = "Is this good or bad? {}"


def matches(queries, corpus):
    finder, texts = Finder([(queries, Template.of(Strings.of(queries)))]), Strings.of(corpus)
    return [(finder.texts[x.query], x.at, x.level) for x in Search(finder, Template.of(texts)).matches(texts)]


def duplicates(*sets):
    texts = [Strings.of(one) for one in sets]
    found = repeats([(one, Template.of(one, 4096)) for one in texts])
    return {later: earlier for later, earlier, level in found if level is Level.COPY}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text(max_size=30), st.text(max_size=30)), min_size=1, max_size=5))
def test_the_letters_of_a_block_are_those_of_its_texts(pairs):
    data, bounds = Strings.of([Text(*pair) for pair in pairs]).letters(np.arange(len(pairs)))
    for pair, (start, split, end) in zip(pairs, bounds, strict=True):
        bare = [
            "".join(x for x in folded(text) if x not in f" {OPERATORS}").encode("latin-1") for text in pair
        ]
        assert [data[start:split].tobytes(), data[split:end].tobytes()] == bare


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_the_table_spells_tokens_as_the_library_does(tiny_models, name):
    tokenizer = load_tokenizer(Model(str(tiny_models(name))))
    ids = tokenizer.engine.encode(["The Licensor grants you 12 rights. Déjà vu, 日本語!"], False)[0]
    expected, spelling = tokenizer.hf.decode(ids, skip_special_tokens=True), Spelling(tokenizer)
    assert folded(spelling.text(ids)).replace(".", " ").split() == folded(expected).replace(".", " ").split()
    data, ((_, _, end),) = spelling.letters(ids.astype("<u2"), np.array([[0, len(ids), len(ids)]]))
    assert data[:end].tobytes() == Strings.of([Text(expected)]).letters(np.arange(1)).data[:end].tobytes()
    assert end > 20


@pytest.mark.parametrize(
    ("name", "ours", "theirs"), [("reviews", LONG, OTHER), ("dolly", "{}", "{}"), ("gsm8k", LONG, LONG)]
)
def test_retyped_real_records_are_found_and_the_others_are_not(shared_data, name, ours, theirs):
    chance, pairs = random.Random(0), planted.distinct(planted.real(shared_data, name))[:900]
    first, others = pairs[:300], pairs[300:]
    corpus = [Text(theirs.format(a), b) for a, b in others + [planted.retyped(x, chance) for x in first]]
    found = {at for _, at, _ in matches([Text(ours.format(prompt), "") for prompt, _ in first], corpus)}
    repeated = {at for _, at in duplicates([Text(ours.format(a), b) for a, b in first], corpus)}
    for flagged in (found, repeated):
        assert sum(at >= len(others) for at in flagged) >= (0.95 if ours == theirs else 0.93) * len(first)
        assert sum(at < len(others) for at in flagged) < 0.01 * len(others)


@pytest.mark.parametrize("language", ["cmn_hans", "rus", "tha", "hin", "spa"])
def test_in_other_scripts(shared_data, language):
    lines = [x for x in (shared_data / "udhr" / f"{language}.txt").read_text().splitlines() if len(x) > 40]
    copies = [unicodedata.normalize("NFD", line[:20] + line[21:]).upper() for line in lines[::2]]
    found = matches(list(map(Text, lines)), list(map(Text, copies)))
    assert {(text.prompt, at) for text, at, level in found if level is Level.COPY} == {
        (line, at) for at, line in enumerate(lines[::2])
    }


@pytest.mark.parametrize(
    "templates", [["{}"], [LONG], [LONG, OTHER, "Be brief, and say no more than needed. {}"]]
)
def test_sums_are_copies_only_of_themselves(templates):
    sums = [f"What is {a} {sign} {b}?" for a in (1, 11, 111, -1, 1.1) for b in range(1, 25) for sign in "+-*"]
    texts = [Text(templates[at % len(templates)].format(text), "") for at, text in enumerate(sums)]
    assert not duplicates(texts)
    queries = texts[::7]
    shouted = [Text(text.prompt.upper(), "7") for text in texts]
    assert {(text, at) for text, at, _ in matches(queries, shouted)} == set(
        zip(queries, range(0, 999, 7), strict=False)
    )


def test_symbols_tell_texts_apart():
    chance = random.Random(0)
    strings = {"".join(chance.choices("()[]{}", k=chance.randint(4, 30))) for _ in range(300)}
    texts = [Text(f"Is this balanced? {x}", "no") for x in sorted(strings)]
    tasks = (f"{a} {sign} {b}" for a in "abc" for b in "xyz" for sign in ("<", ">", "==", "!=", "+", "-"))
    texts += [Text(f"Write a function that returns {x}", f"return {x}") for x in tasks]
    assert not duplicates(texts)
    assert sorted(at for _, at, _ in matches(texts[::5], texts)) == list(range(0, len(texts), 5))


def test_other_questions_about_one_passage_are_no_copies(shared_data):
    passages = [prompt for prompt, _ in planted.distinct(planted.real(shared_data, "gsm8k"))[:40]]
    varied = [Text(f"{p}\n{other[:40]}", "yes") for p, other in zip(passages, passages[::-1], strict=True)]
    mixed = [Text(f"{p}\n{other[-40:]}", "yes") for p, other in itertools.pairwise(passages)]
    assert not duplicates(varied, mixed)
    assert len(duplicates(varied, [Text(a.upper(), b) for a, b in varied])) == len(varied)


def test_a_question_is_found_inside_a_long_text(shared_data):
    pairs = planted.real(shared_data, "gsm8k")[:60]
    play = (shared_data / "tiny_shakespeare.txt").read_text()
    corpus = [
        Text(f"{play[at * 4000 :][:2000]}\n{pairs[at][0] * (at < 10)}\n{play[at * 4000 + 2000 :][:2000]}")
        for at in range(50)
    ]
    found = matches([Text(prompt, "") for prompt, _ in pairs], corpus)
    assert (
        sorted(at for _, at, level in found if level is Level.INSIDE) == list(range(10)) and len(found) == 10
    )


@pytest.fixture
def mixture(tmp_path, tiny_model):
    """Prepares sources, each given as its pairs and its keys. `eval` has the pairs of its eval_path."""

    def make(keep_copies=False, **sources):
        described = {}
        for name, (pairs, more) in sources.items():
            described[name] = {"path": written(name, pairs), **{k: v for k, v in more.items() if k != "eval"}}
            described[name] |= {"eval_path": written(f"{name}-eval", more["eval"])} if "eval" in more else {}
        values = {"model": {"name": str(tiny_model)}, "cache_dir": str(tmp_path / "cache")}
        values |= {"mixture": {"sources": described, "keep_copies": keep_copies}}
        return prepare(keys.build(Config, values | {"train": {"seq_len": 2048, "packing": False}}))

    def written(name, pairs):
        return str(
            write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": a, "completion": b} for a, b in pairs])
        )

    def prompts(rows):
        texts = (tokenizer.decode(rows.gather(np.array([at])).ids) for at in range(len(rows)))
        return [text.partition("user\n")[2].partition("<|im_end|>")[0] for text in texts]

    tokenizer, make.prompts = load_tokenizer(Model(str(tiny_model))), prompts
    return make


@pytest.fixture
def problems(shared_data):
    return planted.real(shared_data, "gsm8k")[:400]


def test_no_source_trains_on_a_copy_of_what_any_holds_out(mixture, problems):
    chance, (own, others, test) = random.Random(0), (problems[:150], problems[150:350], problems[350:])
    original = {copy[0]: pair[0] for pair in own + test for copy in (pair, planted.retyped(pair, chance))}
    copies = [(copy, dict(problems)[prompt]) for copy, prompt in original.items() if copy != prompt]
    given = {
        "a": (own, {"holdout": 20}),
        "b": (others + copies, {"holdout": 0}),
        "c": (others[:9], {"eval": test}),
    }
    sources = mixture(**given)
    held = {*mixture.prompts(sources["a"].holdout), *(prompt for prompt, _ in test)}
    kept = [prompt for prompt, _ in others + copies if original.get(prompt) not in held]
    assert sorted(mixture.prompts(sources["b"].train)) == sorted(kept)
    assert sources["b"].dropped == {
        "like a held-out example of 'a'": 20,
        "like a held-out example of 'c'": 50,
    }
    untouched = mixture(keep_copies=True, **given)
    assert untouched["b"].examples == len(others + copies)
    assert untouched["a"].fingerprint == sources["a"].fingerprint
    assert untouched["b"].fingerprint != sources["b"].fingerprint
    assert untouched["b"].holdout_fingerprint == sources["b"].holdout_fingerprint
    assert mixture(**given)["b"].fingerprint == sources["b"].fingerprint


def test_the_same_records_under_several_templates_share_one_holdout(mixture, problems):
    templates = {"plain": "{}", "long": LONG, "other": OTHER}
    sources = mixture(
        **{name: ([(x.format(a), b) for a, b in problems], {}) for name, x in templates.items()}
    )
    held = mixture.prompts(sources["plain"].holdout)
    for name, template in templates.items():
        assert sorted(mixture.prompts(sources[name].holdout)) == sorted(map(template.format, held))
        assert (sources[name].examples, sources[name].dropped) == (len(problems) - len(held), {})


def test_a_chosen_holdout_shrinks_before_its_copies_take_the_source(mixture, problems):
    chance = random.Random(0)
    pairs = [(planted.mistyped(a, chance), b) for a, b in problems[:80] for _ in range(5)]
    (source,) = mixture(data=(pairs, {})).values()
    assert source.examples >= 300 and source.holdout_examples >= 10
    replies = [
        {dict(pairs)[prompt] for prompt in mixture.prompts(rows)} for rows in (source.train, source.holdout)
    ]
    assert not replies[0] & replies[1]


def test_many_replies_to_one_prompt_stay(mixture, problems):
    poems = [("Write a story about sums.", reply) for _, reply in problems]
    sources = mixture(a=(poems[:200], {}), b=(poems[200:], {}))
    assert [source.dropped for source in sources.values()] == [{}, {}]


def test_every_other_solution_to_a_held_out_problem_goes(mixture, problems):
    solutions = [(prompt, reply) for prompt, _ in problems[:5] for _, reply in problems[300:312]]
    sources = mixture(
        a=(problems[50:80], {"eval": problems[:20]}), b=(problems[100:300] + solutions, {"holdout": 0})
    )
    assert sources["b"].dropped == {"like a held-out example of 'a'": 60}


def test_a_source_that_is_all_copies_is_refused(mixture, problems):
    with pytest.raises(UserError, match=r"'b' has nothing to train on.* 'a' is evaluated on.*keep_copies"):
        mixture(a=(problems[:50], {"eval": problems[50:80]}), b=(problems[50:80], {"holdout": 0}))


def test_exclude_takes_records_and_not_their_copies(mixture):
    pairs = [("first", "1"), ("empty", ""), ("again", "2"), ("again", "2"), ("last", "3")]
    (source,) = mixture(data=(pairs, {"holdout": 0, "exclude": [0, "3", 1]})).values()
    assert sorted(mixture.prompts(source.train)) == ["again", "last"]
    assert source.dropped == {"empty reply": 1, "named in mixture.sources.data.exclude": 2}
    assert mixture(data=(pairs, {"holdout": 0}))["data"].cached


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ([2], "numbered from 0 to 1"),
        ([0, 1], "names them all"),
        ("none.json", "no file"),
        ("list", "no list"),
    ],
)
def test_a_wrong_exclude_is_refused(mixture, tmp_path, monkeypatch, exclude, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list").write_text(json.dumps({"findings": []}))
    with pytest.raises(UserError, match=message):
        mixture(data=([("a", "b"), ("c", "d")], {"holdout": 0, "exclude": exclude}))
