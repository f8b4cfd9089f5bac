"""Workbooks, written by XlsxWriter and read by openpyxl."""

import datetime

import pytest
import xlsxwriter
from data_support import fields, texts

from mixtune.config.sources import InferenceData
from mixtune.data.readers import workbooks
from mixtune.errors import UserError
from mixtune.inference.entries import read_entries

TEMPLATES = {"prompt": "{review}", "response": "{label}"}
TABLE = [["review", "label"], ["Très bon", 1], ["two\nlines", 0]]
RECORDS = [{"review": "Très bon", "label": "1"}, {"review": "two\nlines", "label": "0"}]


@pytest.fixture
def save(tmp_path):
    def save(sheets, change=None, **options):
        with xlsxwriter.Workbook(tmp_path / "a.xlsx", options) as book:
            for title, rows in (sheets if isinstance(sheets, dict) else {"Data": sheets}).items():
                sheet = book.add_worksheet(title)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 0, row)
            if change:
                change(book, sheet)
        return tmp_path / "a.xlsx"

    return save


CELLS = [
    (4, None, "4"),
    (0.1 + 0.2, None, "0.3"),
    (-1234.5, "#,##0.00", "-1234.5"),
    (123456789012345, None, "123456789012345"),
    (1e-7, None, "0.0000001"),
    (0.255, "0.0%", "25.5%"),
    (1, "0%", "100%"),
    (501, "00000", "00501"),
    (True, None, "TRUE"),
    ("007", None, "007"),
    ("#N/A is text here", None, "#N/A is text here"),
    (" a\r\nb_x0041_", None, " a\nb_x0041_"),
    (datetime.date(2024, 1, 31), "dd/mm/yyyy", "2024-01-31"),
    (datetime.datetime(2024, 1, 31, 9, 30, 1), "m/d/yy h:mm", "2024-01-31 09:30:01"),
    (datetime.time(9, 30), "h:mm", "09:30:00"),
    (1.5, "[h]:mm", "36:00:00"),
]


@pytest.mark.parametrize("options", [{}, {"date_1904": True}])
def test_every_kind_of_cell(save, options):
    def change(book, sheet):
        for number, (value, style, _) in enumerate(CELLS, 1):
            sheet.write(number, 0, value, style and book.add_format({"num_format": style}))

    assert fields(save([["text"]], change, **options)) == [{"text": text} for _, _, text in CELLS]


LAYOUTS = {
    "clean": TABLE,
    "blank rows": [[], TABLE[0], [], TABLE[1], [" ", ""], TABLE[2]],
    "title and margin": [["", "Reviews of May"], [], *([None, *row] for row in TABLE)],
    "header case": [[" Review", "LABEL "], *TABLE[1:]],
    "a note beside the table": [TABLE[0], [*TABLE[1], None, "check this"], TABLE[2]],
    "notes before and after": {"Read me": [["From the shop"]], "Data": TABLE, "Empty": [], "Sums": [[1, 2]]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"constant_memory": True}], ids=["shared", "inline"])
def test_a_sheet_gives_the_clean_records(save, layout, options):
    found = fields(save(LAYOUTS[layout], **options), **TEMPLATES)
    assert [{name: record[name] for name in TABLE[0]} for record in found] == RECORDS


def test_columns_name_a_sheet_without_a_header(save):
    assert fields(save([[None, *row] for row in TABLE[1:]]), columns=TABLE[0]) == RECORDS
    assert fields(save(TABLE), columns=TABLE[0]) == RECORDS


def test_a_cell_merged_over_rows_belongs_to_each(save):
    path = save([TABLE[0], ["a"], ["b"], ["c"]], lambda _, sheet: sheet.merge_range("B2:B3", "good"))
    assert [record["label"] for record in fields(path, **TEMPLATES)] == ["good", "good", ""]


def test_a_formula_gives_its_saved_result_or_is_refused(save, capsys):
    def change(book, sheet):
        results = [2, "ab", True, "#DIV/0!", 0, ""]
        for number, result in enumerate(results, 1):
            sheet.write_formula(number, 1, "=A1", None, result)
        sheet.write_formula(1, 2, "=1/0", None, "#DIV/0!")  # In a column that is not used.

    path = save([[*TABLE[0], "ratio"], *[["x"]] * 6], change)
    with pytest.raises(UserError, match=r"a\.xlsx sheet 'Data' row 5 has in cell B5 the error #DIV/0!"):
        fields(path, **TEMPLATES)
    assert [record["label"] for record in fields(path, on_error="skip", **TEMPLATES)] == ["2", "ab", "TRUE"]
    assert "3 cell without a value" in capsys.readouterr().err
    with pytest.raises(UserError, match="B2 a formula without a saved result"):
        fields(save([TABLE[0], ["x", "=1+1"]]), **TEMPLATES)


def test_several_sheets(save, prepared):
    sheets = {"Train": [["text"], ["a"]], "Test": [["text"], ["b"]], "Old": [["text"], ["c"]]}
    path = save(sheets, lambda _, sheet: sheet.hide())
    with pytest.raises(UserError, match=r"several sheets .*: Train, Test\. Set .*data\.sheet"):
        fields(path)
    with pytest.raises(UserError, match=r"no sheet 'test'\. Did you mean 'Test'"):
        fields(path, sheet=["test"])
    assert texts(prepared({"path": path, "sheet": "Test"}).train) == ["b"]
    assert texts(prepared({"path": path, "sheet": ["Train", "Old"]}).train) == ["a", "c"]
    source = prepared({"path": path, "eval_split": "test"})
    assert (texts(source.train), texts(source.holdout)) == (["a"], ["b"])


def test_a_workbook_to_score(save):
    data = InferenceData(path=str(save(TABLE)), prompt="{review}", label="label")
    assert [entry.label for entry in read_entries(data)] == ["1", "0"]


def test_a_workbook_that_is_damaged_or_too_large(save, monkeypatch):
    path = save(TABLE)
    path.with_name("cut.xlsx").write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=r"cannot read .*cut\.xlsx as a workbook"):
        fields(path.with_name("cut.xlsx"))
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK", 1000)
    with pytest.raises(UserError, match="limit of 1,000 bytes"):
        fields(path)
