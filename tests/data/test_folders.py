"""Which files of a folder or a zip archive are read."""

import gzip
import io
import shutil
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from data_support import fields, texts

from mixtune.config.changes import changes
from mixtune.config.schema import Config
from mixtune.config.sources import InferenceData, Source
from mixtune.data.readers import formats
from mixtune.errors import UserError
from mixtune.experiments.children import identity
from mixtune.inference.entries import read_entries


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def read(path, **settings):
    return [record["text"] for record in fields(path, **settings)]


@pytest.fixture(params=["folder", "glob", "zip"])
def place(request, tmp_path):
    """Text files that each hold their own name."""

    def make(names):
        if request.param == "zip":
            return zipped(tmp_path / "test.zip", {f"training data/{name}": name for name in names})
        for name in names:
            (tmp_path / "test" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "test" / name).write_text(name)
        return tmp_path / ("test" if request.param == "folder" else "test/**/*.txt")

    return make


@pytest.mark.parametrize(
    ("split", "chosen", "others"),
    [
        ("train", "train.txt", "test.txt notes.txt"),
        ("test", "test.txt", "train.txt eval.txt latest.txt"),
        ("validation", "dev.txt", "train.txt"),
        ("train", "en_train1.txt fr-Train.txt myTrainSet.txt", "en_test.txt constraints.txt"),
        ("train", "train/a.txt train/test_tubes.txt", "test/a.txt"),
        ("train", "train/x_train.txt", "train/x_test.txt"),
        ("train_sft", "data/train_sft-00000-of-00001.txt", "data/train_gen-00000-of-00001.txt"),
        ("train", "data/train-00000-of-00001.txt", "data/train_gen-00000-of-00001.txt"),
        ("train.100", "train.100/a.txt", "train.360/a.txt"),
        ("holdout", "holdout.txt", "train.txt"),
        ("train", "a.txt b.txt", "test.txt"),
        ("train", "a.txt b.txt", ""),
    ],
)
def test_only_the_stated_split_is_read(place, split, chosen, others):
    assert read(place(f"{chosen} {others}".split()), split=split) == chosen.split()


def test_without_a_split_all_is_read_with_a_notice(place, prepared, capsys):
    path = place(["train.txt", "test.txt"])
    assert texts(prepared({"path": path}).train) == ["test.txt", "train.txt"]
    assert "set mixture.sources.data.split (it has: test, train)" in capsys.readouterr().err
    assert texts(prepared({"path": path, "split": "train"}).train) == ["train.txt"]
    source = prepared({"path": path, "eval_split": "test"})
    assert (texts(source.train), texts(source.holdout)) == (["train.txt"], ["test.txt"])
    assert "several splits" not in capsys.readouterr().err
    entries = read_entries(InferenceData(path=str(path), split="test", raw=True))
    assert [entry.prompt for entry in entries] == ["test.txt"]


def test_a_split_that_is_absent_or_ambiguous(place):
    path = place(["train.txt", "train_and_test.txt"])
    with pytest.raises(UserError, match=r"no split 'dev' \(it has: test, train\)"):
        read(path, split="dev")
    with pytest.raises(UserError, match=r"train_and_test\.txt .* fits the splits test and train"):
        read(path, split="train")


def test_split_leaves_a_named_file_and_the_evaluation_data_alone(prepared, tmp_path):
    for name in ("test.txt", "held/dev.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    source = prepared({"path": tmp_path / "test.txt", "split": "train", "eval_path": tmp_path / "held"})
    assert (texts(source.train), texts(source.holdout)) == (["test.txt"], ["held/dev.txt"])


def test_the_split_that_earlier_runs_recorded_equals_none(prepared, tmp_path):
    old, new = (Config.from_dict({"mixture": {"sources": {"a": each}}}) for each in ({"split": "train"}, {}))
    assert changes(old, new, "") == [] and identity(old) == identity(new)
    assert changes(Source(split="test"), Source(), "a") == ["a.split: was 'test', now unset"]
    (tmp_path / "a.txt").write_text("a")
    prepared({"path": tmp_path / "a.txt", "split": "train"})
    assert prepared({"path": tmp_path / "a.txt"}).cached


def workbook(text):
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        book.add_worksheet().write_column(0, 0, ["text", text])
    return file.getvalue()


def test_an_archive_of_every_format_with_litter(tmp_path, capsys):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["d"]}), parquet := io.BytesIO())
    members = {
        "set/": "",
        "set/e.xlsx": workbook("e"),
        "set/a.csv": "id;Text\r\n1;é\r\n".encode("cp1252"),
        "set\\b.JSONL": '{"text": "b"}',
        "set/c/c.txt.gz": gzip.compress(b"c"),
        "set/d.parquet": parquet.getvalue(),
        "set/README.md": "About",
        **dict.fromkeys(
            ["__MACOSX/set/._a.csv", "set/.DS_Store", "set/Thumbs.db", "set/~$e.xlsx"], "\0" * 99
        ),
    }
    assert read(zipped(tmp_path / "a.ZIP", members)) == ["é", "b", "c", "d", "e"]
    assert "1 file(s) do not look like data and are left out: README.md" in capsys.readouterr().err
    assert read(zipped(tmp_path / "download", members), format="zip") == ["é", "b", "c", "d", "e"]


def test_a_zipped_save_to_disk_folder(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    path = shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path, "saved")
    assert (read(path), read(path, split="test")) == (["train"], ["test"])


def test_workbooks_and_archives_count_only_in_a_folder_without_other_data(tmp_path, capsys):
    zipped(tmp_path / "a.zip", {"a.txt": "a"})
    (tmp_path / "b.xlsx").write_bytes(workbook("b"))
    (tmp_path / "~$b.xlsx").write_bytes(b"a lock")
    assert read(tmp_path) == ["a", "b"]
    (tmp_path / "c.txt").write_text("c")
    assert read(tmp_path) == ["c"]
    assert "2 workbook(s) or archive(s) beside other data files are left out" in capsys.readouterr().err
    assert read(tmp_path / "*") == ["a", "b", "c"]


def test_an_archive_that_cannot_be_read(tmp_path, monkeypatch):
    path = tmp_path / "a.zip"
    with pytest.raises(UserError, match=r"a\.zip/in/a\.jsonl line 2 is not valid JSON"):
        read(zipped(path, {"in/a.jsonl": '{"text": "a"}\n{"text"'}))
    with pytest.raises(UserError, match="holds no data file"):
        read(zipped(path, {"photo.png": "x"}))
    whole = zipped(path, {"a.txt": "a" * 99}).read_bytes()
    entry = whole.index(b"PK\x01\x02")
    damage = {entry + 8: "password", entry + 10: "not supported", entry + 16: "Bad CRC", entry: "cannot read"}
    for position, message in damage.items():
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(UserError, match=message):
            read(path, on_error="skip")
    monkeypatch.setattr(formats, "MAX_UNPACKED", 100)
    with pytest.raises(UserError, match=r"a\.xlsx passes the limit of 100 bytes"):
        read(zipped(path, {"a.xlsx": workbook("a")}))
