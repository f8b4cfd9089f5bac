"""Files as people save them give the clean file's records, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from data_support import fields

from mixtune.data.readers import decoding, text_files
from mixtune.data.readers.chunks import MAX_RECORD
from mixtune.errors import UserError

CLEAN = 'review,label\n"Très bon, “really”",1\n"two\nlines",0\nplain,1\n'
RECORDS = [
    {"review": "Très bon, “really”", "label": "1"},
    {"review": "two\nlines", "label": "0"},
    {"review": "plain", "label": "1"},
]
TEMPLATES = {"prompt": "{review}", "response": "{label}"}
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()


def delimited(delimiter):
    return CLEAN.replace(",l", delimiter + "l").replace(",1", delimiter + "1").replace(",0", delimiter + "0")


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return fields(tmp_path / name, **settings)

    return read


TABLES = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("plain", "\n  \n,\nplain") + ",\n\n",
    "title": "Reviews, as of May\n\n" + CLEAN,
    "padded title": "Reviews,\n,\n" + CLEAN,
    "comments": "# Exported: today\n# Source: shop\n" + CLEAN,
    "header case and spaces": CLEAN.replace("review,label", " Review ,LABEL "),
    "sep line": "sep=;\n" + delimited(";"),
    "trailing delimiter": CLEAN.replace("1\n", "1,\n").replace("0\n", "0,\n").replace("label", "label,"),
    "space after delimiter": delimited(", "),
    **{f"delimiter {delimiter!r}": delimited(delimiter) for delimiter in ";\t|"},
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
}


@pytest.mark.parametrize("variant", TABLES)
def test_a_table_gives_the_clean_records(read, variant):
    found = read("a.csv", TABLES[variant], **TEMPLATES)
    assert [{name: record[name] for name in ("review", "label")} for record in found] == RECORDS


def test_a_title_is_passed_over_with_a_notice_when_no_template_names_the_columns(read, capsys):
    assert [record["text"] for record in read("a.csv", "My notes\n\nText\none\ntwo\n")] == ["one", "two"]
    assert "header is on line 3" in capsys.readouterr().err


def test_cells_stay_text(read):
    cells = ["null", "NA", "007", "1e3", "true", "=1+1", " padded "]
    assert read("a.csv", "text\n" + "\n".join(cells)) == [{"text": cell} for cell in cells]


def test_random_tables_round_trip(read):
    chance = random.Random(0)
    for _ in range(150):
        alphabet = ["a", "b c", ",", ";", "\t", "|", '"', "\n", "é", "中", "1", " "]
        rows = [
            ["x" + "".join(chance.choices(alphabet, k=4)) for _ in range(2)]
            for _ in range(chance.randint(1, 6))
        ]
        text = io.StringIO()
        csv.writer(text, delimiter=chance.choice(",;|")).writerows([["review", "label"], *rows])
        assert [list(record.values()) for record in read("a.csv", text.getvalue(), **TEMPLATES)] == rows


def test_columns_name_a_table_without_a_header_even_in_a_txt_file(read):
    expected = [{"review": "good, very", "label": "1"}, {"review": "bad", "label": "0"}]
    assert read("a.txt", "good, very\t1\nbad\t0\n", columns=["review", "label"]) == expected
    assert read("b.txt", "Review\tLabel\ngood, very\t1\nbad\t0\n", columns=["review", "label"]) == expected


def test_a_stray_quote_does_not_swallow_rows(read):
    content = 'review\tlabel\n"It starts\t1\nmiddle\t0\nand ends"\t1\n'
    with pytest.raises(UserError, match=r"a\.tsv line 2 opens a quote.*quotes=false"):
        read("a.tsv", content, on_error="skip")
    assert [record["review"] for record in read("a.tsv", content, quotes=False)] == [
        '"It starts',
        "middle",
        'and ends"',
    ]


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        b"\xef\xbb\xbf" + JSONL.replace(b"}\n", b"}\r\n  \r\n"),
        JSONL.decode().encode("utf-16"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        gzip.compress(JSONL),
        bz2.compress(JSONL),
        lzma.compress(JSONL),
        zstandard.compress(JSONL[:20]) + zstandard.compress(JSONL[20:]),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("name", ["a.json", "a.JSONL.gz", "no_extension"])
def test_json_in_any_layout(read, name, content):
    assert read(name, content) == RECORDS


def test_field_names_the_list_inside_an_object(read):
    content = json.dumps({"version": 12, "tags": [1, [2]], "data": RECORDS, "more": {}})
    assert read("a.json", content, field="data") == RECORDS
    with pytest.raises(UserError, match=r"no key 'rows' \(it has: version, tags, data, more\)"):
        read("a.json", content, field="rows")


def test_block_boundaries_change_nothing(read, monkeypatch):
    records = [{"text": f'é中😀 \\"{number}', "n": [1.5e10, True, None]} for number in range(40)]
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\r\n" for record in records)
    for size in range(64, 100):
        monkeypatch.setattr(decoding, "CHUNK_SIZE", size)
        assert read("a.jsonl", lines) == records
        assert read("a.json", json.dumps(records, indent=1)) == records
        for shift in range(size - 4, size + 2):
            text = "a" * shift + "😀😀é\r\nb"
            assert read("a.txt", text, split_on="file") == [{"text": text.replace("\r", "")}]


def test_cp1252_is_recognised_late_in_a_file(read, capsys):
    found = read("a.txt", b"plain\n" * 100_000 + "café".encode("cp1252"))
    assert found[-1] == {"text": "café"}
    assert "read as cp1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Привет, мир"), ("gbk", "你好，世界"), ("shift_jis", "こんにちは"), ("cp949", "안녕하세요")],
)
def test_other_encodings_are_never_guessed(read, encoding, text):
    content = f"first\n{text}\n".encode(encoding)
    with pytest.raises(UserError, match=r"a\.txt line 2 .*data\.encoding"):
        read("a.txt", content)
    assert read("a.txt", content, encoding=encoding)[1] == {"text": text}


@pytest.mark.parametrize("text", ["café", "£5", "½", "Casa Battló - paid", "it’s 25°C…", "a\xa0b", "œuf™"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_one_odd_character_is_enough(read, text, encoding):
    assert read("a.txt", f"first line\n{text}".encode(encoding))[1] == {"text": text}


@pytest.mark.parametrize(
    "text", ['<meta charset="windows-1252"> é', "\x1b[32mé\x1b[0m", "é\0 and more", "+AGE- é"]
)
def test_what_utf8_text_says_does_not_change_its_encoding(read, text):
    assert read("a.txt", text) == [{"text": text}]


def test_a_stray_byte_breaks_only_its_own_record(read):
    found = read("a.txt", b"caf\xe9\n" + "señor\n".encode())
    assert found == [{"text": "caf\udce9"}, {"text": "señor"}]
    cut_off = "señor\n你好世界".encode()[:-1]
    assert read("a.txt", cut_off) == [{"text": "señor"}, {"text": "你好世\udce7\udc95"}]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "Report, May\n\n"])
def test_the_delimiter_is_found_when_the_config_names_no_column(read, delimiter, title):
    text = io.StringIO()
    rows = [["a", "b", "c"], ["it's; so", "72,5", "x|y"], ["two\nlines, 'q'", "1,5", "z"]]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    assert [list(record.values()) for record in read("a.csv", title + text.getvalue())] == rows[1:]


def test_text_is_split_by_line_paragraph_or_file(read):
    content = "one \n  two\u2028still two\n \n\nthree\n"
    expected = {
        "line": ["one", "  two\u2028still two", "three"],
        "paragraph": ["one\n  two\u2028still two", "three"],
        "file": [content],
    }
    for unit, texts in expected.items():
        assert [record["text"] for record in read("a.txt", content, split_on=unit)] == texts


def test_columnar_files(tmp_path):
    table = pyarrow.Table.from_pylist(RECORDS)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(table, tmp_path / "b.arrow")
    with pyarrow.ipc.new_stream(str(tmp_path / "c.arrow"), table.schema) as writer:
        writer.write(table)
    assert fields(tmp_path) == RECORDS * 3


def test_folders_and_globs_are_read_in_order_of_name(tmp_path, capsys):
    for name in ("b.txt", "a.txt", "sub/c.txt", "README.md", "photo.png", ".hidden/d.txt", "odd[1].txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert [record["text"] for record in fields(tmp_path)] == ["a.txt", "b.txt", "odd[1].txt", "sub/c.txt"]
    assert "2 file(s)" in capsys.readouterr().err
    assert fields(tmp_path / "?.txt") == [{"text": "a.txt"}, {"text": "b.txt"}]
    assert fields(tmp_path / "odd[1].txt") == [{"text": "odd[1].txt"}]
    with pytest.raises(UserError, match=r"no data file.*Did you mean 'a\.txt'"):
        fields(tmp_path / "a.text")


BROKEN = {
    "a.jsonl": ('{"text": "a"}\n\n{"text": \n{"text": "b"}\n', "line 3 is not valid JSON"),
    "first.jsonl": ('{"text": \n{"text": "a"}\n{"text": "b"}\n', "line 1 is not valid JSON"),
    "number.jsonl": ('{"text": "a"}\n12\n{"text": "b"}\n', "line 2 is not a JSON object"),
    "deep.jsonl": (
        '{"text": "a"}\n{"x": ' + "[" * 100 + "]" * 100 + '}\n{"text": "b"}',
        "line 2 is nested deeper",
    ),
    "deeper.jsonl": ('{"text": "a"}\n{"x": ' + "[" * 99999 + '\n{"text": "b"}', "line 2 is nested deeper"),
    "wide.csv": ("text\na\nx,y\nb\n", "line 3 has 2 cells"),
    "quote.csv": ('text\na\n"x" y\nb\n', "line 3 has a quote"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_record_is_named_or_skipped_and_counted(read, name, capsys):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name} {message}"):
        read(name, content)
    assert read(name, content, on_error="skip") == [{"text": "a"}, {"text": "b"}]
    assert "records left out: 1 " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}\n]', "line 3 is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3 is not valid JSON"),
        ("a.json", "```json\n[]\n```", "code fence"),
        ("a.csv", 'text\na\n"never closed\nb\n', "line 3 has a quote"),
        ("a.csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-12], "cannot read"),
        ("a.jsonl.zst", zstandard.compress(JSONL)[:-4], "cut off"),
        ("a.parquet", b"PAR1 and nothing else", "cannot read"),
        ("a.docx", b"PK\x03\x04 a document", "not a text file"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_refused_even_when_skipping(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content, on_error="skip")


def test_the_size_limit(read, monkeypatch):
    with pytest.raises(UserError, match="line 2 is longer than the limit of 33,554,432"):
        read("a.txt.gz", gzip.compress(b"a\n" + b"x" * (MAX_RECORD + 1), 1))
    for module in (decoding, text_files):
        monkeypatch.setattr(module, "MAX_RECORD", 100)
    monkeypatch.setattr(decoding, "CHUNK_SIZE", 16)
    assert read("a.txt", "a\n" + "x" * 101 + "\n" + "y" * 100, on_error="skip") == [
        {"text": "a"},
        {"text": "y" * 100},
    ]
    with pytest.raises(UserError, match="line 2 is longer"):
        read("a.json", '[\n{"text": "' + "x" * 999 + '"}]')
