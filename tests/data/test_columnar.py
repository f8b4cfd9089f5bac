"""A record gives the same example from JSONL, Parquet, Arrow and the hub, streamed or not."""

import json

import datasets
import pyarrow
import pyarrow.json
import pyarrow.parquet
import pytest
from data_support import example, fields, texts
from support import write_jsonl

from mixtune.config.sources import InferenceData
from mixtune.inference.entries import read_entries


def call(name, **arguments):
    calls = [{"function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


CHATS = [
    {
        "messages": [
            {"role": "user", "content": 'Weather in "Paris" é/x?'},
            call("weather", city="Paris é/x", day="2024-01-31"),
            {"role": "tool", "content": "sunny", "name": "weather"},
            {"role": "assistant", "content": "Sunny."},
        ],
        "tools": [tool("weather", city={"type": "string"})],
    },
    {
        "messages": [
            {"role": "user", "content": "Add."},
            {"role": "assistant", "content": None, "weight": 0},
            call("add", a=0.3, b=[1, 2]),
        ],
        "tools": [tool("add", a={"type": "number", "default": 1})],
    },
]
ANSWERS = ["Paris é/x", 4, 'say "hi"\n', [1, "b"], {"k": 0.1}, True, 2.5, "007", "1.50"]
MIXED = [{"q": f"q{number}", "a": answer} for number, answer in enumerate(ANSWERS)]
TEMPLATES = {"prompt": "{q}", "response": "{a}"}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def forms(dataset, folder):
    """The settings of every way in which `dataset` can reach a source."""
    (folder / "hub").mkdir()
    dataset.to_parquet(folder / "hub/train.parquet")
    dataset.save_to_disk(folder / "saved")
    load = {"_target_": "datasets.load_dataset", "args": {"path": str(folder / "hub")}}
    return [
        {"path": str(folder / "hub/train.parquet")},
        {"path": str(folder / "saved")},
        {"path": str(folder / "saved/*.arrow")},
        {"hub": str(folder / "hub")},
        {"hub": str(folder / "hub"), "streaming": True},
        load,
        load | {"args": load["args"] | {"streaming": True}},
    ]


def examples(form, **settings):
    # As JSON, so that the order of keys counts and only plain values pass.
    return json.dumps([example(record, **settings) for record in fields(**form, **settings)])


@pytest.mark.parametrize(("records", "settings"), [(CHATS, {}), (MIXED, TEMPLATES)], ids=["chats", "mixed"])
def test_what_datasets_stores_as_json(tmp_path, records, settings):
    (repository := tmp_path / "repository").mkdir()
    write_jsonl(repository / "train.jsonl", records)
    expected = examples({"path": repository / "train.jsonl"}, **settings)
    dataset = datasets.load_dataset(str(repository), split="train")
    assert "Json" in str(dataset.features)
    direct = [{"hub": str(repository), "streaming": streaming} for streaming in (False, True)]
    for form in direct + forms(dataset, tmp_path):
        assert examples(form, **settings) == expected, form


def test_the_nulls_that_arrow_fills_in(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", CHATS)
    expected = examples({"path": tmp_path / "a.jsonl"})
    table = pyarrow.Table.from_pylist(CHATS)
    assert "'city': None" in str(table.to_pylist())
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for form in [{"path": tmp_path / "a.parquet"}, *forms(datasets.Dataset(table), tmp_path)]:
        assert examples(form) == expected, form
    (_, record) = fields(tmp_path / "a.parquet")
    with pytest.raises(KeyError):  # Or a chat template would find it defined.
        record["tools"][0]["function"]["parameters"]["properties"]["city"]


def test_a_null_that_is_asked_for_by_name_is_still_there(tmp_path):
    rows = [{"meta": {"lang": "fr", "year": None}}, {"meta": {"lang": None, "year": 1}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert json.loads(examples({"path": path}, text="{meta.lang}|{meta}")) == [
        'fr|{"lang": "fr"}',
        '|{"year": 1}',
    ]
    assert len(fields(path, filter={"meta.lang": {"not": "fr"}})) == 1
    assert [row["text"] for row in fields(path, transform="data_support.language")] == ["fr", "None"]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_date_that_datasets_loads_as_a_timestamp(tmp_path, streaming):
    (tmp_path / "hub").mkdir()
    write_jsonl(tmp_path / "hub/train.jsonl", [{"day": "2024-01-31"}, {"day": "2024-01-31 09:30:00"}])
    found = examples({"hub": str(tmp_path / "hub"), "streaming": streaming}, text="{day}")
    assert json.loads(found) == ["2024-01-31", "2024-01-31 09:30:00"]


def test_a_generator_with_features(monkeypatch):
    features = datasets.Features(a=datasets.Json(), label=datasets.ClassLabel(names=["neg", "pos"]))
    rows = [{"a": "é/x", "label": "pos"}, {"a": {"k": 3}, "label": 0}]
    stream = datasets.IterableDataset.from_generator(lambda: iter(rows), features)
    monkeypatch.setattr("data_support.counting", lambda: stream)
    found = examples({"_target_": "data_support.counting"}, text="{a} {label.name}")
    assert json.loads(found) == ["é/x pos", '{"k": 3} neg']


def test_shapes_that_share_a_key_in_one_table(tmp_path):
    keys = [
        ("instruction", "output"),
        ("instruction", "response"),
        ("prompt", "completion"),
        ("prompt", "response"),
    ]
    write_jsonl(tmp_path / "a.jsonl", [{prompt: "q", reply: "a"} for prompt, reply in keys])
    pyarrow.parquet.write_table(pyarrow.json.read_json(tmp_path / "a.jsonl"), tmp_path / "a.parquet")
    assert examples({"path": tmp_path / "a.parquet"}) == examples({"path": tmp_path / "a.jsonl"})


def test_an_arrow_map_is_a_mapping(tmp_path):
    column = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"m": column}), tmp_path / "a.parquet")
    assert fields(tmp_path / "a.parquet") == [{"m": {"a": 1}}]


@pytest.fixture
def labelled():
    label = datasets.ClassLabel(names=["neg", "pos"])
    features = {"text": datasets.Value("string"), "label": label, "tags": datasets.List(label)}
    columns = {"text": ["good", "bad", "unseen"], "label": [1, 0, -1], "tags": [[0, 1], [], [1]]}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_class_labels_have_names_in_every_form(labelled, tmp_path):
    for form in forms(labelled, tmp_path):
        found = json.loads(examples(form, text="{label} {label.name} {tags.name}"))
        assert found == ['1 pos ["neg", "pos"]', "0 neg []"], form


def test_an_unlabelled_record_is_counted_when_its_label_is_used(labelled, prepared, tmp_path, capsys):
    labelled.to_parquet(path := tmp_path / "a.parquet")
    source = prepared({"path": path, "text": "{text} {label}"}, tokenization={"kind": "processes"})
    assert (texts(source.train), source.dropped) == (["bad 0", "good 1"], {"unlabelled": 1})
    assert "(neg, pos) are in 'label.name'" in capsys.readouterr().err
    assert texts(prepared({"path": path}).train) == ["bad", "good", "unseen"]
    values = {"label": {"0": "N", "1": "P", "-1": "?"}}
    assert texts(prepared({"path": path, "text": "{label}", "values": values}).train) == ["?", "N", "P"]
    del values["label"]["-1"]
    assert texts(prepared({"path": path, "text": "{label}", "values": values}).train) == ["N", "P"]


@pytest.mark.parametrize(
    ("label", "expected"), [("label", [1, 0, None]), ("label.name", ["pos", "neg", None])]
)
def test_an_unlabelled_record_is_predicted_but_not_scored(labelled, tmp_path, label, expected):
    labelled.to_parquet(tmp_path / "a.parquet")
    entries = list(read_entries(InferenceData(path=str(tmp_path / "a.parquet"), label=label)))
    assert [entry.label for entry in entries] == expected and not any(entry.error for entry in entries)
