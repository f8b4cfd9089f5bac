"""Holdouts, limits, splitting, truncation and packing, against plain Python."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
from data_support import fields, pieces, texts, turns
from support import write_jsonl

from mixtune.data.prepared import PreparedSource
from mixtune.data.store import index
from mixtune.data.store.index import best_fit
from mixtune.errors import UserError


def counting(count=None, **settings):
    return {"_target_": "data_support.counting", "args": {"count": count}, **settings}


def test_packing_fills_rows_as_textbook_best_fit_decreasing_does():
    chance = random.Random(0)
    for _ in range(300):
        capacity = chance.randint(2, 60)
        lengths = [chance.randint(1, chance.randint(1, capacity)) for _ in range(chance.randint(1, 120))]
        expected = []
        for length in sorted(lengths, reverse=True):
            fitting = [row for row, used in enumerate(expected) if used + length <= capacity]
            if fitting:
                expected[max(fitting, key=expected.__getitem__)] += length
            else:
                expected.append(length)
        assert sorted(np.bincount(best_fit(np.array(lengths), capacity), lengths)) == sorted(expected)


def test_first_beyond_is_the_key_at_which_a_sorted_sum_overflows():
    chance = np.random.default_rng(0)
    for top in (5, 2**20, 2**64):
        keys, weights = chance.integers(0, top, 200, np.uint64), chance.integers(1, 9, 200)
        order = np.argsort(keys)
        for budget in (0, 17, 500, weights.sum()):
            over = keys[order][np.cumsum(weights[order]) > budget]
            blocks = [(keys[:70], weights[:70]), (keys[70:], weights[70:])]
            assert index.first_beyond(blocks.__iter__, budget) == (int(over[0]) if len(over) else 2**64)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("seq_len", [2, 7, 64])
def test_long_text_is_split_and_every_target_is_supervised_once(
    prepared, tmp_path, monkeypatch, packing, seq_len
):
    monkeypatch.setattr(index, "BLOCK", 16)
    chance = random.Random(0)
    lines = ["".join(chance.choices("abcdefgh", k=length)) for length in range(1, 140)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    source = prepared({"path": tmp_path / "a.txt"}, train={"seq_len": seq_len, "packing": packing})
    whole = [[*line.encode(), 256] for line in lines]
    expected = [
        ids[start : start + seq_len] for ids in whole for start in range(0, len(ids) - 1, seq_len - 1)
    ]
    assert pieces(source.train) == sorted((ids, [False] + [True] * (len(ids) - 1)) for ids in expected)
    assert (source.examples, source.tokens) == (139, sum(map(len, expected)))
    assert (source.supervised_tokens, source.split) == (sum(map(len, lines)), 140 - seq_len)
    for row in range(source.rows):
        packed = source.train.gather(np.array([row]))
        assert len(packed.ids) <= seq_len
        assert packing or packed.pieces_per_row.tolist() == [1]


def test_a_cut_conversation_keeps_its_surviving_reply_tokens_and_no_user_token(prepared, tmp_path):
    chats = [turns("q", "AA", "q", "B" * 50), turns("q" * 80, "C"), turns("q", "D")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    source = prepared({"path": path}, train={"seq_len": 50})
    kept = 50 - len("User:\nq\n\nAssistant:\nAA$\n\nUser:\nq\n\nAssistant:\n")
    found = [[id for id, target in zip(*piece, strict=True) if target] for piece in pieces(source.train)]
    assert found == [[*b"AA", 256, *b"B" * kept], [*b"D", 256]]
    assert (source.examples, source.supervised_tokens) == (2, 5 + kept)
    assert (source.truncated, source.truncated_tokens) == (1, 50 - kept + 3)
    assert source.dropped == {"prompt longer than train.seq_len": 1}
    with pytest.raises(UserError, match=r"source 'data': every prompt is too long for train\.seq_len=16"):
        prepared({"path": path}, train={"seq_len": 16})


def test_ready_tokens(prepared, tmp_path):
    records = [
        {"input_ids": [1, 2, 3, 4, 5]},
        {"input_ids": [6, 7, 8, 9, 10], "labels": [-100, -100, 8, 9, 10]},
    ]
    records += [{"input_ids": []}, {"input_ids": [3]}, {"input_ids": [1, 2], "labels": [1, -100]}]
    source = prepared({"path": write_jsonl(tmp_path / "a.jsonl", records)}, train={"seq_len": 4})
    expected = [([1, 2, 3, 4], [0, 1, 1, 1]), ([4, 5], [0, 1]), ([6, 7, 8, 9], [0, 0, 1, 1])]
    assert (pieces(source.train), source.dropped) == (expected, {"no token to train on": 3})
    for wrong in (258, -1, 2**16 + 1):
        with pytest.raises(
            UserError, match=f"line 6 has the token id {wrong}, outside the vocabulary of 258"
        ):
            prepared({"path": write_jsonl(tmp_path / "a.jsonl", [*records, {"input_ids": [1, wrong]}])})


def test_ids_beyond_16_bits(prepared):
    model = {"name": "none", "tokenizer": {"_target_": "data_support.Bytes", "args": {"spare": 70_000}}}
    assert pieces(prepared(counting(1), model=model).train)[0][0] == [*b"line 0", 70_256]


def test_the_holdout_goes_by_content_alone(prepared, tmp_path):
    lines = [f"line {number}" for number in range(100)]
    held = []
    for seed in range(2):
        random.Random(seed).shuffle(lines)
        (tmp_path / "a.txt").write_text("\n".join(lines))
        source = prepared({"path": tmp_path / "a.txt", "holdout": [10, 0.1][seed], "weight": seed}, seed=seed)
        assert sorted(texts(source.train) + texts(source.holdout)) == sorted(lines)
        held.append(texts(source.holdout))
    assert held[0] == held[1]
    assert len(held[0]) == source.holdout_examples == 10
    (tmp_path / "a.txt").write_text("\n".join(lines * 3))
    source = prepared({"path": tmp_path / "a.txt", "holdout": 29})
    assert texts(source.holdout) == sorted(held[0] * 3)
    assert not set(texts(source.train)) & set(held[0])


@pytest.mark.parametrize(("count", "held"), [(1, 0), (9, 0), (10, 1), (100, 16), (2000, 112), (30_000, 256)])
def test_the_default_holdout_is_small(prepared, count, held):
    source = prepared(counting(count, holdout=None))
    assert (source.examples, source.holdout_examples) == (count - held, held)


def test_a_holdout_never_empties_a_trained_source(prepared, tmp_path):
    (tmp_path / "a.txt").write_text("same\n" * 50)
    source = prepared({"path": tmp_path / "a.txt", "holdout": None})
    assert (source.examples, source.holdout_examples) == (50, 0)
    assert "nothing is held out" in source.warnings[0]
    assert prepared(counting(3, holdout=0.99)).examples == 1
    with pytest.raises(UserError, match=r"leaves none to train on\. Lower mixture\.sources\.data\.holdout"):
        prepared(counting(3, holdout=3))
    for holdout in (None, 0, 3):
        assert prepared(counting(3, holdout=holdout, weight=0)).holdout_examples == 3


def test_an_evaluation_file_replaces_the_holdout_and_is_never_trained_on(prepared, tmp_path):
    (tmp_path / "eval.txt").write_text("line 1\nother\nmore\nyet more\n")
    source = prepared(counting(max_examples=3, eval_path=tmp_path / "eval.txt"))
    assert texts(source.train) == ["line 0", "line 2"]
    assert texts(source.holdout) == ["line 1", "more", "other", "yet more"]
    assert source.dropped == {"also in the evaluation data": 1}
    with pytest.raises(UserError, match="its evaluation data is its training data"):
        prepared({"path": tmp_path / "eval.txt", "eval_path": tmp_path / "eval.txt"})


def test_limits_bound_an_endless_stream_and_count_only_what_came_before_them(prepared):
    source = prepared(counting(max_examples=1500, filter={"text": {"matches": "[02468]$"}}))
    assert texts(source.train) == sorted(f"line {number}" for number in range(0, 3000, 2))
    assert source.dropped == {"filtered out": 1499}
    assert [prepared(counting(max_tokens=limit)).tokens for limit in (20, 21, 22)] == [14, 21, 21]
    with pytest.raises(UserError, match=r"longer than mixture\.sources\.data\.max_tokens"):
        prepared(counting(max_tokens=3))


def test_a_fault_beyond_the_limit_is_not_met(prepared, tmp_path):
    (tmp_path / "a.json").write_text('[{"text": "a"}, {"text": "b"}, {"other": 1}, broken')
    assert prepared({"path": tmp_path / "a.json", "max_examples": 2, "shuffle": False}).examples == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"may be endless\. Set mixture\.sources\.data\.max_examples"),
        ({"max_examples": 5, "shuffle": True}, "shuffle must read them all"),
        ({"max_examples": 500, "filter": {"number": 1}}, "in a row without an example"),
    ],
)
def test_an_endless_stream_is_refused(prepared, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(counting(**settings), tokenization={"stream_limit": 2000})


def test_shuffle_takes_a_fixed_random_sample(prepared, monkeypatch):
    monkeypatch.setattr(index, "BLOCK", 128)
    settings = counting(2000, shuffle=True, max_examples=200, filter={"number": {"min": 1000}})
    found = texts(prepared(settings, seed=5).train)
    assert found == sorted(record["text"] for record in fields(**settings))
    quarters = np.bincount([(int(text.split()[1]) - 1000) // 250 for text in found])
    assert quarters.sum() == 200
    assert quarters.min() > 30
    smaller = prepared(settings | {"max_tokens": 505})
    assert (smaller.cached, smaller.tokens) == (True, 500)
    assert set(texts(smaller.train)) < set(found)


def test_a_rank_reopens_a_source_with_numpy_alone(prepared):
    source = prepared(counting(50, holdout=5))
    stored = json.dumps(source.to_dict())
    assert pieces(PreparedSource.from_dict(json.loads(stored)).holdout) == pieces(source.holdout)
    code = "import sys, mixtune.data.prepared\n"
    code += "print({'torch', 'pyarrow', 'fsspec', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("fraction", [0.001, 0.3, 0.5, 0.99])
def test_a_subset_is_evenly_spaced_rows_and_leaves_the_holdout(prepared, fraction):
    def in_order(rows):
        return [rows.gather(np.array([index])).ids.tolist() for index in range(len(rows))]

    source, train = counting(200, holdout=10), {"packing": False}
    whole, part = prepared(source, train=train), prepared(source, train=train | {"subset": fraction})
    rows, reopened = in_order(whole.train), PreparedSource.from_dict(part.to_dict())
    places = [rows.index(row) for row in in_order(reopened.train)]
    assert len(places) == part.rows == part.examples == max(1, round(190 * fraction))
    assert all(abs(gap - 190 / len(places)) < 1 for gap in np.diff(places))
    assert texts(part.holdout) == texts(whole.holdout)
    with pytest.raises(IndexError):
        part.train.gather(np.array([part.rows]))
