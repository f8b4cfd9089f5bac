import dataclasses
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from data_support import in_new_process, shard_bytes, texts, turns
from support import CHATML, write_jsonl

from mixtune.data.builder import identity
from mixtune.data.builder.encoder import Encoder
from mixtune.data.prepare import prepare
from mixtune.data.store import cache, integrity, upgrade
from mixtune.errors import UserError
from mixtune.tasks import cache as cache_task


def test_a_new_process_reuses_the_cache_without_heavy_imports(configure, prepared, tiny_model, tmp_path):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [{"messages": turns("q", "a")}])}
    first = prepared(source, model={"name": str(tiny_model)})
    assert not first.cached
    assert in_new_process(configure(source, model={"name": str(tiny_model)})) == [True, first.fingerprint, []]


def test_what_shapes_the_tokens_rebuilds_and_nothing_else_does(prepared, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    path, model = (
        write_jsonl(tmp_path / "a.jsonl", [{"q": "the", "a": "a"}, {"q": "r", "a": "b"}]),
        {"name": str(folder)},
    )
    source = {"path": path, "prompt": "{q}", "response": "{a}"}
    seen = [prepared(source, model=model).fingerprint]

    def rebuilt(source=source, model=model):
        found = prepared(source, model=model)
        seen.append(found.fingerprint)
        return not found.cached and seen.count(found.fingerprint) == 1

    for change in ({"weight": 3}, {"holdout": 1}, {"path": shutil.copy(path, tmp_path / "moved.jsonl")}):
        assert prepared(source | change, model=model, seed=1, train={"seq_len": 99, "packing": False}).cached
    assert not prepared(source | {"version": 1}, model=model).cached
    assert rebuilt(source | {"prompt": "{q}?"})
    (tmp_path / "chat.jinja").write_text("x" + CHATML)
    assert rebuilt(model=model | {"chat_template": str(tmp_path / "chat.jinja")})
    (tmp_path / "chat.jinja").write_text("y" + CHATML)
    assert rebuilt(model=model | {"chat_template": str(tmp_path / "chat.jinja")})
    (folder / "chat_template.jinja").write_text("z" + CHATML)
    assert rebuilt()
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    assert rebuilt()
    path.write_text(path.read_text().replace('"r"', '"s"'))
    assert rebuilt()


def test_a_large_file_is_hashed_again_only_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_LARGE", 1)
    path = tmp_path / "a.txt"
    path.write_text("one")
    first = identity.hash_file(str(path), str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(identity, "hash_stream", None)
        assert identity.hash_file(str(path), str(tmp_path)) == first
    path.write_text("two")
    assert identity.hash_file(str(path), str(tmp_path)) != first


def test_the_user_s_code_and_the_files_it_is_given_are_in_the_key(prepared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helper.py").write_text("def same(text): return text\n")
    (tmp_path / "my_transform.py").write_text(
        "from my_helper import same\ndef change(record, table): return record\n"
    )
    for name in ("a.txt", "table.csv"):
        (tmp_path / name).write_text("text")
    source = {"path": tmp_path / "a.txt", "transform": "my_transform.change"}
    source["transform_args"] = {"table": str(tmp_path / "table.csv")}
    assert [prepared(source).cached for _ in range(2)] == [False, True]
    for name in ("my_transform.py", "my_helper.py", "table.csv"):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "\n# edited")
        assert not prepared(source).cached


@pytest.fixture
def encoded(monkeypatch):
    """The first record of each chunk that is encoded. A callable in the list is called first."""
    starts, encode = [], Encoder.encode

    def recording(self, chunk):
        for hook in filter(callable, starts):
            hook(chunk)
        starts.append(chunk.start)
        return encode(self, chunk)

    monkeypatch.setattr(Encoder, "encode", recording)
    return starts


@pytest.mark.parametrize("damage", [None, "tokens.bin", "journal.jsonl"])
def test_an_interrupted_prepare_keeps_its_finished_shards(prepared, encoded, tmp_path, damage):
    def interrupt(chunk):
        if chunk.start >= 1500:
            raise KeyboardInterrupt

    (tmp_path / "a.txt").write_text("".join(f"{number:01023}\n" for number in range(2000)))  # 512 to a shard.
    source, one = {"path": tmp_path / "a.txt"}, {"kind": "threads", "workers": 1}
    encoded.append(interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepared(source, tokenization=one)
    if damage:
        (path,) = tmp_path.glob(f"cache/sources/*/{damage}")
        path.write_bytes(path.read_bytes()[:-9] + b"\0" * 9)
    encoded.clear()
    prepared(source, tokenization=one)
    assert encoded == ([1024, 1536] if damage else [1536])
    prepared(source, cache_dir=str(tmp_path / "unbroken"))
    assert shard_bytes(tmp_path / "cache") == shard_bytes(tmp_path / "unbroken")


def test_a_stream_s_shards_are_kept_only_while_it_gives_the_same_records(prepared, encoded, tmp_path):
    source = {"_target_": "data_support.unreliable", "args": {"folder": str(tmp_path)}}
    (tmp_path / "fail").touch()
    with pytest.raises(UserError, match="failed after record 2500 with ConnectionError: gone"):
        prepared(source)
    (tmp_path / "fail").rename(tmp_path / "change")
    encoded.clear()
    found = texts(prepared(source).train)
    assert sorted(encoded) == [1024, 2048]
    assert found == sorted(f"{'changed' if number > 1500 else 'line'} {number}" for number in range(3000))


def test_a_file_that_changes_while_it_is_read_is_refused(prepared, encoded, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    encoded.append(lambda chunk: (tmp_path / "a.txt").write_text("two"))
    with pytest.raises(UserError, match="changed while it was read"):
        prepared({"path": tmp_path / "a.txt"})


def test_two_jobs_share_one_cache(configure, tmp_path):
    config = configure({"_target_": "data_support.slow", "args": {"folder": str(tmp_path)}})
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(in_new_process, [config, config])
    assert sorted([first[0], second[0]]) == [False, True]
    assert first[1] == second[1]
    assert (tmp_path / "calls").read_text() == "called\n"


@pytest.mark.parametrize(
    "name", ["tokens.bin", "source.json", "index/*/train/rows.bin", "index/*/index.json"]
)
def test_a_damaged_entry_is_made_again(prepared, tmp_path, name):
    source = {"_target_": "data_support.counting", "args": {"count": 9}}
    prepared(source)
    whole = shard_bytes(tmp_path / "cache")
    (path,) = tmp_path.glob(f"cache/sources/*/{name}")
    path.write_bytes(path.read_bytes()[:5])
    prepared(source)
    assert shard_bytes(tmp_path / "cache") == whole


def test_an_unusable_cache_dir_is_named(prepared, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    with pytest.raises(UserError, match="cache_dir: cannot use"):
        prepared({"path": tmp_path / "a.txt"}, cache_dir=str(tmp_path / "a.txt" / "cache"))


def test_task_cache_shows_and_clears_only_what_is_ours_and_idle(configure, prepared, tmp_path, capsys):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(name[0] * 499_999)
        prepared({"path": tmp_path / name})
    config = configure({"path": tmp_path / "a.txt"})
    theirs = Path(config.cache_dir, "sources", "thesis.txt")
    theirs.write_text("mine")
    cache_task.run(config, None, [])
    shown = capsys.readouterr().out
    assert "500,000" in shown
    assert str(tmp_path / "b.txt") in shown
    assert 2 <= float(shown.partition("holds 2 source(s), ")[2].split()[0]) < 3.2
    busy = cache.entries(config.cache_dir)[0]
    with cache.locked(busy, "data"):
        cache_task.run(
            dataclasses.replace(config, cache=dataclasses.replace(config.cache, clear=True)), None, []
        )
    assert cache.entries(config.cache_dir) == [busy]
    assert theirs.exists()


def test_clearing_spares_what_a_job_has_prepared_until_it_ends_or_is_killed(configure, prepared, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    config = configure({"path": tmp_path / "a.txt"}, cache={"clear": True})
    source = prepared({"path": tmp_path / "a.txt"})
    sent = pickle.dumps(source.train)
    cache_task.run(config, None, [])
    assert texts(pickle.loads(sent)) == ["one"]
    (lease,) = tmp_path.glob("cache/leases/*.json")
    left_behind = lease.read_bytes()
    del source
    lease.write_bytes(left_behind)
    cache_task.run(config, None, [])
    assert not cache.entries(config.cache_dir) and not list(tmp_path.glob("cache/leases/*"))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "tokens.bin",
        "examples.bin",
        "records.bin",
        "index/*/train/pieces.bin",
        "source.json",
        "index/*/index.json",
    ],
)
def test_damage_that_keeps_the_size_and_the_time_is_noticed(prepared, tmp_path, monkeypatch, name, large):
    monkeypatch.setattr(integrity, "_READ_ALWAYS", 0 if large else 2**20)
    source = {"_target_": "data_support.counting", "args": {"count": 99}}
    prepared(source)
    whole = shard_bytes(tmp_path / "cache")
    (path,) = tmp_path.glob(f"cache/sources/*/{name}")
    content, stat = path.read_bytes(), path.stat()
    half = len(content) // 2
    path.write_bytes(
        content.replace(b": 99", b": 98")
        if name.endswith(".json")
        else content[:half] + bytes(len(content) - half)
    )
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert shard_bytes(tmp_path / "cache") != whole
    prepared(source)
    assert shard_bytes(tmp_path / "cache") == whole


def test_a_large_entry_is_read_in_full_only_once_it_was_touched(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "_READ_ALWAYS", 0)
    monkeypatch.setattr(integrity, "_SAMPLES", 1)
    monkeypatch.setattr(integrity, "_SAMPLE_BYTES", 2)
    source = {"_target_": "data_support.counting", "args": {"count": 99}}
    prepared(source)
    with monkeypatch.context() as patch:
        patch.setattr(integrity, "digest_of", None)
        assert prepared(source).cached
    (path,) = tmp_path.glob("cache/sources/*/tokens.bin")
    with path.open("r+b") as file:
        file.seek(500)
        file.write(b"\1")
    assert not prepared(source).cached


def test_sources_hold_no_file_descriptors(configure, tmp_path):
    for number in range(30):
        (tmp_path / f"{number}.txt").write_text(f"one {number}\ntwo {number}")
    sources = {f"s{number}": {"path": str(tmp_path / f"{number}.txt"), "holdout": 1} for number in range(30)}
    before = psutil.Process().num_fds()
    made = prepare(configure({}, mixture={"sources": sources}))
    assert psutil.Process().num_fds() < before + 5
    assert sorted(texts(made["s29"].train) + texts(made["s29"].holdout)) == ["one 29", "two 29"]


@pytest.mark.parametrize("same", [True, False])
def test_large_plain_text_of_version_1_is_taken_over_if_it_starts_the_same(
    prepared, encoded, tmp_path, monkeypatch, same
):
    (tmp_path / "a.txt").write_text("".join(f"{number:01023}\n" for number in range(2000)))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "entry_name", lambda key, version=1: key)
        if not same:
            patch.setattr("data_support.Bytes.encode", lambda self, text: list(b'"' + text.encode()))
        old = prepared({"path": tmp_path / "a.txt"})
    monkeypatch.setattr(upgrade, "_LARGE", 0)
    encoded.clear()
    new = prepared({"path": tmp_path / "a.txt"})
    assert (new.cached, new.fingerprint == old.fingerprint, encoded == [0]) == (same, same, same)
    assert len({path.stat().st_ino for path in tmp_path.glob("cache/sources/*/tokens.bin")}) == 2 - same


def test_the_cache_stores_each_examples_record(prepared, tmp_path):
    lines = [{"text": f"{number:05} " * (number % 40), "keep": number % 7} for number in range(9000)]
    data = {"path": write_jsonl(tmp_path / "a.jsonl", lines), "filter": {"keep": {"not": 0}}, "holdout": 50}
    prepared(data, train={"seq_len": 128})
    (path,) = tmp_path.glob("cache/sources/*/records.bin")
    assert np.fromfile(path, "<i8").tolist() == [at for at in range(9000) if at % 7 and at % 40]
