"""Records of Excel workbooks. Every cell becomes text, as in a CSV file."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from itertools import chain, islice
from typing import IO, Any

import openpyxl
from openpyxl.utils import get_column_letter, range_boundaries

from mixtune import console
from mixtune.config.sources import Records
from mixtune.data.readers import headers
from mixtune.data.readers.chunks import BadRecord, Chunk, gather
from mixtune.data.readers.fields import named_fields
from mixtune.data.readers.splits import select_split
from mixtune.errors import UserError, suggest

MAX_WORKBOOK = 2**30  # Bytes, unpacked. All of a workbook's distinct texts are held in memory.
_MERGED = re.compile(rb"mergeCell ref=.([A-Z]+\d+:[A-Z]+\d+).")
_ESCAPED = re.compile(r"_x(00[01][0-9A-F])_")  # How a workbook stores control characters.
_NO_RESULT = "a formula without a saved result. Open the workbook in a spreadsheet program and save it"

# They are about styles and other features that reading values has no use for.
warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")


class _CellError(str):
    """What is wrong with a cell, in place of its text."""


def _number(value: float, style: str) -> str:
    # Excel keeps 15 digits; the rest is the noise of binary fractions.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if "%" in re.sub(r'"[^"]*"|\\.', "", style):
        return f"{number.scaleb(2):f}%"
    return f"{number:f}".zfill(len(style) if re.fullmatch("0+", style) and number >= 0 else 0)


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _CellError(f"the error {value}. Fix it")
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", _ESCAPED.sub(lambda code: chr(int(code[1], 16)), value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    text = str(value)
    return text if "h" in cell.number_format.lower() else text.removesuffix(" 00:00:00")


class _Workbook:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK:
                raise UserError(
                    f"{name} unpacks to more than the limit of {MAX_WORKBOOK:,} bytes for a workbook. "
                    "Save its sheets as CSV."
                )
            # A library that cannot calculate stores 0 for each formula, and asks for a calculation.
            workbook = archive.read("xl/workbook.xml")
            self._uncalculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', workbook))
        self._formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)
        self.sheets = {sheet.title: sheet for sheet in self._formulas.worksheets}

    @cached_property
    def _results(self) -> Any:
        """openpyxl gives either the formulas or their saved results, so those take a second reading."""
        return openpyxl.load_workbook(self._file, read_only=True, keep_links=False, data_only=True)

    @staticmethod
    def _cells(sheet: Any) -> Iterator[tuple[int, Any]]:
        sheet.reset_dimensions()  # Many programs state them wrongly.
        return enumerate(sheet.iter_rows(), 1)

    def _result(self, cell: Any) -> str:
        missing = cell.value is None and cell.data_type != "str"
        placeholder = self._uncalculated and cell.value == 0 and cell.data_type == "n"
        return _CellError(_NO_RESULT) if missing or placeholder else _text(cell)

    def rows(self, title: str) -> Iterator[headers.Row]:
        """The rows that are not blank."""
        results = None
        for number, row in self._cells(self.sheets[title]):
            saved: Any = ()
            if any(cell.data_type == "f" for cell in row):
                results = results or self._cells(self._results[title])
                saved = next(values for at, values in results if at == number)
            cells = [
                self._result(saved[at]) if cell.data_type == "f" else _text(cell)
                for at, cell in enumerate(row)
            ]
            if cells := headers.trimmed(cells):
                yield number, cells

    def merged(self, title: str) -> dict[int, list[tuple[int, int]]]:
        """By their first row, the column and last row of cells that are merged downward."""
        merges: dict[int, list[tuple[int, int]]] = {}
        # Merges are listed after the rows, and openpyxl reports them only for a fully loaded sheet.
        with self.sheets[title]._get_source() as source:
            text = b""
            while block := source.read(2**20):
                text = text[-64:] + block
                for area in _MERGED.findall(text):
                    column, first, _, last = range_boundaries(area.decode())
                    if last > first:
                        merges.setdefault(first, []).append((column - 1, last))
        return merges


def _choose_sheets(book: _Workbook, name: str, records: Records, where: str) -> list[str]:
    if records.sheet:
        for title in records.sheet:
            if title not in book.sheets:
                raise UserError(
                    f"{where}.sheet: {name} has no sheet '{title}'. {suggest(title, book.sheets)}"
                )
        return records.sheet
    visible = [title for title, sheet in book.sheets.items() if sheet.sheet_state == "visible"]
    heads = {title: rows for title in visible if (rows := list(islice(book.rows(title), headers.TITLE_ROWS)))}
    chosen = [title for title, rows in heads.items() if headers.named_header(rows, records)] or list(heads)
    split = None if records.path == getattr(records, "eval_path", None) else records.stated_split
    if len(chosen) > 1 and split:
        chosen = select_split(chosen, split, name, where)
    if len(chosen) > 1:
        raise UserError(
            f"{name} has several sheets that could hold the records: {', '.join(chosen)}. Set {where}.sheet "
            "to one of them, or to a list."
        )
    if chosen and len(heads) > 1:
        others = ", ".join(title for title in heads if title not in chosen)
        console.notice(f"{name}: the sheet '{chosen[0]}' is read, and not {others}. See {where}.sheet.")
    return chosen


def _unmerge(rows: Iterator[headers.Row], merged: dict[int, list[tuple[int, int]]]) -> Iterator[headers.Row]:
    """A cell that is merged over several rows belongs to each of them."""
    spanning: dict[int, tuple[int, str]] = {}
    for number, cells in rows:
        for column, (last, text) in spanning.items():
            if number <= last:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        spanning |= {at: (last, cells[at]) for at, last in merged.get(number, ()) if cells[at:]}
        yield number, cells


def _records(rows: Iterator[headers.Row], place: str, records: Records, where: str) -> Iterator[Any]:
    if not (head := list(islice(rows, headers.SAMPLE_ROWS))):
        return
    wanted, widest = named_fields(records), max(len(cells) for _, cells in head)
    # A table need not start in column A.
    margin = min(next(at for at, cell in enumerate(cells) if cell.strip()) for _, cells in head)
    if records.columns:
        margin = max(min(margin, widest - len(records.columns)), 0)
        columns = [(column, at) for at, column in enumerate(records.columns, margin)]
        above = headers.repeats_columns(head[0][1][margin:], records.columns, f"{place} {head[0][0]}", where)
        head = head[above:]
    else:
        padded = [(at, cells[margin:] + [""] * (widest - len(cells))) for at, (_, cells) in enumerate(head)]
        at, _ = headers.find_header(padded, records)
        (number, names), head = head[at], head[at + 1 :]
        if at:
            console.notice(f"{place} {number} is the header, so the rows above it are left out.")
        columns = headers.find_columns(names, wanted, f"{place} {number}")
    shaped = set() if records.text or records.prompt else headers.SHAPE_COLUMNS
    used = [(name, at) for name, at in columns if records.transform or name in wanted or name in shaped]
    width, number, cells = max((at + 1 for _, at in columns), default=0), 0, [""]
    for number, cells in chain(head, rows):
        cells += [""] * (width - len(cells))
        if faults := [at for _, at in used if isinstance(cells[at], _CellError)]:
            cell = f"{get_column_letter(faults[0] + 1)}{number}"
            yield number, BadRecord(f"has in cell {cell} {cells[faults[0]]}.", "cell without a value"), 0
        elif records.columns and len(cells) > width:
            yield number, BadRecord(f"has more cells than {where}.columns has names. Add them there."), 0
        else:
            fields = {name: "" if isinstance(cells[at], _CellError) else cells[at] for name, at in columns}
            yield number, fields, sum(map(len, cells))
    headers.mention_totals(cells, f"{place} {number}")


def workbook_chunks(file: IO[bytes], name: str, records: Records, where: str) -> Iterator[Chunk]:
    try:
        book = _Workbook(file, name)
        if not book.sheets:
            raise ValueError("it has no sheet in the usual form")
        for title in _choose_sheets(book, name, records, where):
            place = f"{name} sheet '{title}' row"
            rows = _unmerge(book.rows(title), book.merged(title))
            yield from gather("fields", place, _records(rows, place, records, where))
    except (UserError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook makes openpyxl raise nearly anything.
        raise UserError(
            f"cannot read {name} as a workbook ({type(error).__name__}: {error}). Save it again as .xlsx "
            "without a password, or as CSV."
        ) from None
