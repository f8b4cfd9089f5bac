"""Every place that records can come from."""

import functools
import gzip
import http.server
import json
import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from data_support import counting, fields, pieces, texts
from support import write_jsonl

from mixtune.config.sources import Source
from mixtune.data.builder import identity
from mixtune.data.prepare import prepare
from mixtune.data.readers import hub
from mixtune.errors import UserError
from mixtune.mixing.plan import make_schedule

LINES = [f"line {number}" for number in range(5)]


@pytest.mark.parametrize("kind", ["dataset", "reordered", "iterable", "splits", "list"])
def test_a_target_may_return_any_kind_of_dataset(kind):
    assert fields(_target_="data_support.as_dataset", args={"kind": kind}) == list(counting(5))


def test_a_target_that_is_wrong_is_named():
    with pytest.raises(UserError, match=r"data\._target_: data_support\.counting failed with TypeError"):
        fields(_target_="data_support.counting", args={"typo": 1})
    with pytest.raises(UserError, match="returned object, not an iterable"):
        fields(_target_="builtins.object")


def test_save_to_disk_folders(prepared, tmp_path):
    import datasets

    dataset = datasets.Dataset.from_list(list(counting(5)))
    dataset.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=dataset.select([0, 1]), test=dataset.select([4])).save_to_disk(
        tmp_path / "two"
    )
    assert fields(tmp_path / "one") == list(counting(5))
    source = prepared({"path": tmp_path / "two", "eval_split": "test"})
    assert (texts(source.train), texts(source.holdout)) == (LINES[:2], LINES[4:])
    with pytest.raises(UserError, match=r"no split 'tests'\. Did you mean 'test'"):
        fields(tmp_path / "two", split="tests")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_set_with_configs_and_splits(prepared, tmp_path, monkeypatch, streaming):
    """`datasets` loads a folder that is laid out as a hub repository by the same builders."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (repository := tmp_path / "repository").mkdir()
    configs = []
    for name in ("en", "fr"):
        for split in ("train", "test"):
            write_jsonl(repository / f"{name}-{split}.jsonl", counting(2, f"{name} {split}"))
        data = [{"split": split, "path": f"{name}-{split}.jsonl"} for split in ("train", "test")]
        configs.append({"config_name": name, "data_files": data})
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    settings = {"hub": str(repository), "config": "fr", "streaming": streaming, "eval_split": "test"}
    source = prepared(settings)
    assert (texts(source.train), texts(source.holdout)) == (
        ["fr train 0", "fr train 1"],
        ["fr test 0", "fr test 1"],
    )
    assert prepared(settings).cached
    write_jsonl(repository / "fr-train.jsonl", counting(1, "new"))
    assert texts(prepared(settings).train) == ["new 0"]
    with pytest.raises(UserError, match=r"data\.hub: loading .* failed with .*'de'"):
        prepared(settings | {"config": "de"})


@contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_hub_set_is_keyed_by_its_commit(tmp_path, monkeypatch, capsys):
    commits = {"/api/datasets/a/b": "1" * 40, "/api/datasets/a/b/revision/v2": "2" * 40}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            commit = commits.get(self.path.partition("?")[0])
            self.send_response(200 if commit else 404)
            self.send_header("X-Error-Code", "" if commit else "RevisionNotFound")
            self.end_headers()
            self.wfile.write(json.dumps({"id": "a/b", "sha": commit}).encode())

    def key(revision=None):
        pinned = hub.pin_revision(Source(hub="a/b", revision=revision), "here", str(tmp_path))
        return pinned.revision, identity.source_key(pinned, [], "here", None, str(tmp_path))

    with serving(Hub) as url:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        first, tagged = key(), key("v2")
        commits["/api/datasets/a/b"] = "3" * 40
        moved = key()
        with pytest.raises(UserError, match=r"here\.hub: cannot find 'a/b'"):
            key("v3")
    assert [first[0][0], tagged[0][0], moved[0][0]] == ["1", "2", "3"]
    assert len({first[1], tagged[1], moved[1]}) == 3
    assert key() == moved
    assert "the hub cannot be reached" in capsys.readouterr().err


def test_a_web_address(prepared, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    pyarrow.parquet.write_table(pyarrow.table({"text": LINES}), tmp_path / "a.parquet")
    shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path, "a.txt.gz")
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["text", *LINES])
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        for name in ("a.txt.gz", "a.parquet", "a.zip", "a.xlsx"):
            assert texts(prepared({"path": f"{url}/{name}?download=true"}).train) == LINES
        with pytest.raises(UserError, match=r"cannot read .*missing\.txt"):
            prepared({"path": f"{url}/missing.txt"})


def test_s3(prepared, tmp_path, s3):
    s3.create_bucket(Bucket="corpus")
    s3.put_object(Bucket="corpus", Key="set/a.txt.gz", Body=gzip.compress("\n".join(LINES[:3]).encode()))
    pyarrow.parquet.write_table(pyarrow.table({"text": LINES[3:]}), tmp_path / "b.parquet")
    s3.upload_file(str(tmp_path / "b.parquet"), "corpus", "set/b.parquet")
    first, again = prepared({"path": "s3://corpus/set"}), prepared({"path": "s3://corpus/set/*"})
    assert (texts(first.train), again.cached) == (LINES, True)
    s3.put_object(Bucket="corpus", Key="set/a.txt.gz", Body=gzip.compress(b"new"))
    assert texts(prepared({"path": "s3://corpus/set/a.txt.gz"}).train) == ["new"]
    assert texts(prepared({"path": "s3://corpus/set"}).train) == [*LINES[3:], "new"]
    with pytest.raises(UserError, match="s3://corpus/missing"):
        prepared({"path": "s3://corpus/missing"})


def mixture(**sources):
    return {"sources": sources}


def test_files_with_different_columns_and_integer_widths_mix(configure, tmp_path):
    ids = pyarrow.array([[1, 2, 3]], pyarrow.list_(pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": ids, "extra": [0.5]}), tmp_path / "a.parquet")
    write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [200, 201], "id": 2**40}, {"text": "x", "other": None}])
    paths = {"a": tmp_path / "a.parquet", "b": tmp_path / "b.jsonl", "both": tmp_path / "?.*"}
    sources = prepare(
        configure({}, mixture=mixture(**{name: {"path": str(path)} for name, path in paths.items()}))
    )
    found = {name: [ids for ids, _ in pieces(source.train)] for name, source in sources.items()}
    assert found == {
        "a": [[1, 2, 3]],
        "b": [[120, 256], [200, 201]],
        "both": [[1, 2, 3], [120, 256], [200, 201]],
    }


def stream(count, **settings):
    return {"_target_": "data_support.counting", "args": {"count": count, "prefix": str(count)}, **settings}


def test_a_source_that_is_empty_after_filtering_is_refused_by_name(configure):
    sources = mixture(a=stream(3), b=stream(4, filter={"number": 9}), c=stream(5))
    with pytest.raises(UserError, match=r"source 'b' .* has no example: .*4 filtered out"):
        prepare(configure({}, mixture=sources))


def test_an_upsampled_source_never_trains_on_its_holdout(configure):
    sources = mixture(large=stream(100, weight=1, holdout=0.2), small=stream(10, weight=1, holdout=0.2))
    config = configure({}, mixture=sources, train={"packing": False, "batch_size": 8, "epochs": 5})
    prepared = prepare(config)
    schedule = make_schedule(config.sampler, config.mixture, config.train, config.seed, prepared)
    drawn, rows = map(np.concatenate, zip(*map(schedule.batch, range(1, schedule.steps + 1)), strict=True))
    for number, (source, count) in enumerate(zip(prepared.values(), (100, 10), strict=True)):
        ids = source.train.gather(rows[drawn == number]).ids
        trained = set(bytes(np.where(ids == 256, 10, ids).tolist()).decode().splitlines())
        assert trained == {f"{count} {n}" for n in range(count)} - set(texts(source.holdout))
        assert len(trained) == 0.8 * count


def test_every_public_file_loads(configure, shared_data, tiny_model):
    reviews = {"columns": ["review", "label"], "prompt": "{review}", "response": "{label}"}
    maths = {"prompt": "{question}", "response": "{answer}"}
    lines = sum(
        bool(line.strip()) for path in shared_data.glob("udhr/*") for line in path.read_text().split("\n")
    )
    expected = {
        "tiny_shakespeare.txt": ({}, 32777),
        "imdb_labelled.txt": (reviews, 990),
        "amazon_cells_labelled.txt": (reviews, 1000),
        "dolly_train.json": ({}, 4204),
        "dolly_test.json": ({}, 80),
        "gsm8k_train.jsonl": (maths, 7473),
        "gsm8k_test.jsonl": (maths, 1319),
        "gsm8k_test.parquet": (maths, 1319),
        "chat_messages.json": ({}, 300),
        "chat_sharegpt_tools.json": ({}, 300),
        "udhr": ({}, lines),
    }
    sources = {name: {"path": str(shared_data / name), **keys} for name, (keys, _) in expected.items()}
    config = configure(
        {},
        mixture=mixture(**sources) | {"keep_copies": True},
        model={"name": str(tiny_model)},
        train={"seq_len": 32768},
    )
    prepared = prepare(config)
    found = {name: source.examples + source.holdout_examples for name, source in prepared.items()}
    assert found == {name: count for name, (_, count) in expected.items()}
    assert prepared["gsm8k_test.jsonl"].fingerprint == prepared["gsm8k_test.parquet"].fingerprint
