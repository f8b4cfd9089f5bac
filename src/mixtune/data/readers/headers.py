"""Where a table's header is and what its columns are called, in CSV files and workbooks alike."""

import re
import unicodedata
from collections import Counter

from mixtune import console
from mixtune.config.sources import Records
from mixtune.data.readers.fields import SHAPES, named_fields
from mixtune.errors import UserError

SAMPLE_ROWS = 200
TITLE_ROWS = 20
SHAPE_COLUMNS = {name for shape in SHAPES for name in shape} | {"system", "input", "context"}

Row = tuple[int, list[str]]  # Its place in the file, and its cells.


def plain_name(name: str) -> str:
    """A column name without the case, spacing and punctuation that people vary."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def named_header(rows: list[Row], records: Records) -> Row | None:
    """The first row that names the fields which the config asks for, or else those of a shape."""
    wanted = set() if records.transform else named_fields(records)
    headers = [set(map(plain_name, names)) for names in ([wanted] if wanted else SHAPES)]
    for row in rows[:TITLE_ROWS]:
        names = set(map(plain_name, row[1]))
        if any(header <= names for header in headers):
            return row
    return None


def find_header(rows: list[Row], records: Records) -> Row:
    """The header among a table's first rows, none of which is blank."""
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    # A title is a row that is narrower than the table, or has only its first cell filled.
    full = (row for row in rows[:TITLE_ROWS] if len(row[1]) >= width and len(trimmed(row[1])) > 1)
    return named_header(rows, records) or next(full, rows[0])


def find_columns(header: list[str], wanted: set[str], place: str) -> list[tuple[str, int]]:
    """Each field's name and position. A column also goes by the spelling that the config uses for it."""
    names = [name.strip() for name in header]
    columns = [(name, position) for position, name in enumerate(names) if name]
    for name in sorted(wanted | SHAPE_COLUMNS):
        matches = [at for at, column in enumerate(names) if column == name]
        matches = matches or [at for at, column in enumerate(names) if plain_name(column) == plain_name(name)]
        if len(matches) > 1 and (name in wanted or not wanted):
            raise UserError(f"{place} has {len(matches)} columns named '{name}'. Rename all but one.")
        if matches and name not in names:
            columns.append((name, matches[0]))
    return columns


def repeats_columns(cells: list[str], columns: list[str], place: str, where: str) -> bool:
    """Whether the first row of a table that was said to have no header is one after all."""
    repeats = list(map(plain_name, trimmed(cells))) == list(map(plain_name, columns))
    if repeats:
        console.notice(f"{place} repeats {where}.columns, so it is read as a header.")
    return repeats


def mention_totals(cells: list[str], place: str) -> None:
    """`cells` are those of a table's last row."""
    if plain_name(next(filter(None, cells), "")) in ("total", "grandtotal"):
        console.notice(f"{place} looks like a row of totals. It is read as a record.")
