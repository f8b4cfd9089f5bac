import json
import shutil
import subprocess
import sys
import time

import data_support
import psutil
import pytest
from data_support import in_new_process, shard_bytes, turns
from support import write_jsonl
from training_runs import assert_gone

from mixtune.config.sources import Tokenization
from mixtune.data.builder.workers import choose
from mixtune.data.readers import decoding
from mixtune.errors import JobFailed, UserError

pytestmark = pytest.mark.slow

MODES = [("threads", 1), ("threads", 4), ("processes", 1), ("processes", 4)]


@pytest.fixture
def mixed(tmp_path, monkeypatch):
    """A source of every shape, with faults, in many chunks."""
    monkeypatch.setattr(decoding, "CHUNK_SIZE", 4096)
    shapes = [
        lambda n: {"text": f"the Work {n} é" * (n % 9)},
        lambda n: {"messages": turns(f"q{n}<|im_end|>", "a" * n)},
        lambda n: {"input_ids": list(range(n % 50))},
        lambda n: {"unknown": n},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [shapes[n % 4](n) for n in range(400)])
    return {"path": path, "on_error": "skip", "holdout": 20, "max_examples": 250}


@pytest.mark.parametrize("rust", [True, False])
def test_every_mode_and_count_gives_the_same_bytes(prepared, mixed, tiny_model, tmp_path, monkeypatch, rust):
    sections, found = {"model": {"name": str(tiny_model)}} if rust else {}, []
    for kind, workers in [*MODES, ("auto", None)]:
        monkeypatch.setattr(decoding, "CHUNK_SIZE", 4096 * (workers or 99))
        source = prepared(mixed, tokenization={"kind": kind, "workers": workers}, **sections)
        copies = sum(count for reason, count in source.dropped.items() if "held-out" in reason)
        assert not source.cached and source.examples + source.holdout_examples + copies == 250
        found.append(shard_bytes(tmp_path / "cache"))
        shutil.rmtree(tmp_path / "cache" / "sources")
    assert found.count(found[0]) == len(found)


def test_ray_gives_the_same_bytes_and_the_real_error(configure, prepared, mixed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepared(mixed, cache_dir="threads")
    config = configure(mixed | {"path": "a.jsonl"}, tokenization={"kind": "ray", "workers": 2})
    (tmp_path / "b.txt").write_text("fine\npoison\n")
    config.mixture.sources["bad"] = configure({"path": "b.txt"}).mixture.sources["data"]
    assert "b.txt line 2 made the tokenizer fail with KeyError" in in_new_process(config)
    tokens = {name: held for name, held in shard_bytes(tmp_path / "threads").items() if "/index/" not in name}
    assert shard_bytes(tmp_path / "cache").items() >= tokens.items() and len(tokens) == 5


def test_more_workers_than_rows(prepared, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo")
    assert (
        prepared({"path": tmp_path / "a.txt"}, tokenization={"kind": "processes", "workers": 6}).tokens == 8
    )


def test_a_python_tokenizer_is_built_once_per_worker(prepared, mixed, tmp_path):
    args = {"log": str(tmp_path), "copies": 3}
    model = {"name": "none", "tokenizer": {"_target_": "data_support.Bytes", "args": args}}
    prepared(mixed, model=model, tokenization={"kind": "processes", "workers": 2})
    built = (tmp_path / "built").read_text().split()
    assert len(built) == len(set(built)) == 3  # The parent and two workers.


@pytest.mark.parametrize("kind", ["threads", "processes"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"poison", r"made the tokenizer fail with KeyError: 'no such word' \(at .*data_support\.py line"),
        (b"stray", "has the token id 999999"),
        (b"caf\xe9", "has bytes that are not valid text"),
    ],
)
def test_a_row_that_raises_gives_the_real_error_and_its_line(prepared, tmp_path, kind, line, message):
    (tmp_path / "a.txt").write_bytes(b"\n".join(["été".encode()] * 700 + [line, b"fine", line]))
    with pytest.raises(UserError, match=rf"source 'data': .*a\.txt line 701 {message}"):
        prepared({"path": tmp_path / "a.txt"}, tokenization={"kind": kind})
    source = prepared({"path": tmp_path / "a.txt", "on_error": "skip"})
    assert (source.examples, list(source.dropped.values())) == (701, [2])
    assert "line 701" in source.warnings[0]


def test_a_transform_that_raises(prepared):
    source = {"_target_": "data_support.counting", "args": {"count": 9}, "transform": "data_support.divide"}
    with pytest.raises(UserError, match=r"record 4 made .*transform fail with ZeroDivisionError"):
        prepared(source, tokenization={"kind": "processes"})


def test_a_worker_that_dies_fails_the_job(prepared, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "crash"}))
    with pytest.raises(JobFailed, match=r"ended \(EXIT\(7\)\) at or after .*a\.jsonl line 1"):
        prepared({"path": tmp_path / "a.jsonl"}, tokenization={"kind": "processes"})


@pytest.mark.parametrize(
    ("rust", "transform", "size", "cpus", "expected"),
    [
        (True, False, 10**7, 8, ("threads", 8)),
        (True, False, 10**9, 2, ("threads", 2)),
        (True, False, 10**9, 8, ("processes", 8)),
        (True, True, 10**7, 8, ("processes", 8)),
        (False, False, 10**7, 8, ("processes", 8)),
        (False, False, None, 8, ("processes", 8)),
        (False, False, 10**4, 8, ("threads", 1)),
        (False, False, 10**9, 1, ("threads", 1)),
    ],
)
def test_auto_chooses(rust, transform, size, cpus, expected):
    assert choose(Tokenization(), rust, transform, size, cpus)[:2] == expected


def test_workers_end_when_their_parent_is_killed(configure, tmp_path):
    model = {"name": "none", "tokenizer": {"_target_": "data_support.Bytes", "args": {"log": str(tmp_path)}}}
    endless = {"_target_": "data_support.counting", "max_examples": 10**9}
    config = configure(endless, model=model, tokenization={"kind": "processes", "workers": 1})
    with subprocess.Popen([sys.executable, data_support.__file__, json.dumps(config.to_dict())]) as parent:
        while not (tmp_path / "built").exists() or len((tmp_path / "built").read_text().split()) < 2:
            assert parent.poll() is None
            time.sleep(0.02)
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert children
    assert_gone(children)
