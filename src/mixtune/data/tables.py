"""Records of CSV and TSV files. Every cell stays text."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from mixtune import console
from mixtune.config.sources import Records
from mixtune.data.chunks import MAX_RECORD, BadRecord, Chunk, gather
from mixtune.data.decoding import read_lines
from mixtune.data.fields import SHAPES, named_fields
from mixtune.errors import UserError

_SAMPLE_LINES = 200
_TITLE_ROWS = 20


def _plain(name: str) -> str:
    """A column name without the case, spacing and punctuation that people vary."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _reader(lines: Iterable[str], delimiter: str, records: Records, **options: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    quoting: Any = csv.QUOTE_MINIMAL if records.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def _sample(head: list[str], delimiter: str, records: Records) -> list[tuple[int, list[str]]]:
    """The first rows that are not blank, each with the number of lines above it."""
    reader, rows, above = _reader(head, delimiter, records, skipinitialspace=delimiter != " "), [], 0
    try:
        for cells in reader:
            if _trimmed(cells):
                rows.append((above, cells))
            above = reader.line_num
    except csv.Error:
        pass  # Reported with its line when the rows are read in earnest.
    return rows


def _layout(head: list[str], records: Records, usual: str, wanted: set[str]) -> tuple[str, int]:
    """The delimiter, and how many lines stand above the header or, without one, above the data."""
    given = {"tab": "\t", "\\t": "\t"}.get(records.delimiter or "", records.delimiter)
    if not given and (hint := re.fullmatch(r'"?sep=(.)"?\n', head[0])):
        given = hint[1]
    headers = [{_plain(name) for name in names} for names in ([wanted] if wanted else SHAPES)]
    best: tuple[Any, str, int] = ((), given or usual, 0)
    for delimiter in given or dict.fromkeys(usual + "\t,;|"):
        if not (rows := _sample(head, delimiter, records)):
            continue
        if records.columns:
            width = len(records.columns)
            fits = [len(_trimmed(cells)) <= width <= len(cells) for _, cells in rows]
            score, above = (False, sum(fits) / len(fits)), int(head[0].lower().startswith("sep="))
        else:
            named = [
                (above, cells)
                for above, cells in rows[:_TITLE_ROWS]
                if any(header <= set(map(_plain, cells)) for header in headers)
            ]
            width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
            # A title is a row that is narrower than the table, or has only its first cell filled.
            full = [row for row in rows[:_TITLE_ROWS] if len(row[1]) >= width and len(_trimmed(row[1])) > 1]
            above, header = (named or full or rows)[0]
            even = sum(len(cells) == len(header) for line, cells in rows if line >= above) / len(rows)
            # A one-column table keeps the usual delimiter: an unquoted comma in it is ambiguous.
            score = (bool(named), even if len(header) > 1 else 0.0)
        if score > best[0]:
            best = score, delimiter, above
    return best[1], best[2]


def _columns(header: list[str], wanted: set[str], place: str) -> list[tuple[str, int]]:
    """Each field's name and position. A column also goes by the spelling that the config uses for it."""
    names = [name.strip() for name in header]
    columns = [(name, position) for position, name in enumerate(names) if name]
    for name in sorted(
        wanted | {name for shape in SHAPES for name in shape} | {"system", "input", "context"}
    ):
        matches = [position for position, found in enumerate(names) if found == name]
        matches = matches or [
            position for position, found in enumerate(names) if _plain(found) == _plain(name)
        ]
        if len(matches) > 1 and (name in wanted or not wanted):
            raise UserError(f"{place} has {len(matches)} columns named '{name}'. Rename all but one.")
        if matches and name not in names:
            columns.append((name, matches[0]))
    return columns


def _rows(lines: Iterator[str], name: str, records: Records, usual: str, where: str) -> Iterator[Any]:
    head = list(islice(lines, _SAMPLE_LINES))
    wanted = named_fields(records)
    if not head:
        return
    delimiter, above = _layout(head, records, usual, set() if records.transform else wanted)
    if any(line.strip(f'{delimiter}" \n') and not line.startswith("sep=") for line in head[:above]):
        console.notice(f"{name}: the header is on line {above + 1}, so the lines above it are left out.")
    # Spaces after the delimiter are padding if the first row has them throughout; otherwise they are data.
    first = next((line for line in head[above:] if line.strip()), "")
    padded = delimiter not in "\t " and first.count(delimiter + " ") == first.count(delimiter) > 0
    reader = _reader(chain(head[above:], lines), delimiter, records, skipinitialspace=padded, strict=True)
    columns = [(column, position) for position, column in enumerate(records.columns or ())]
    width = header_width = len(columns)
    expect_header, last = True, (0, [""])
    quotes = f"Fix the quotes, or set {where}.quotes=false if they are plain text."
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            break
        except csv.Error as error:
            lost = above + reader.line_num - line
            message = f"has a quote that is not closed properly, or a cell past the size limit ({error}). "
            if lost or not columns:  # Skipping would lose the rows that the open quote swallowed.
                raise UserError(f"{name} line {line} {message}{quotes}") from None
            yield line, BadRecord(message + quotes), 0
            continue
        joined = "".join(cells)
        if not joined or joined.isspace():
            continue
        if expect_header:
            expect_header = False
            if not records.columns:
                columns, width = _columns(cells, wanted, f"{name} line {line}"), len(_trimmed(cells))
                header_width = len(cells)
                continue
            if list(map(_plain, _trimmed(cells))) == list(map(_plain, records.columns)):
                console.notice(f"{name} line {line} repeats {where}.columns, so it is read as a header.")
                continue
        last = line, cells
        if len(cells) != width and (len(cells) < width or len(_trimmed(cells)) > header_width):
            fix = f"Quote cells that hold {delimiter!r}, or set {where}.delimiter or .columns."
            yield line, BadRecord(f"has {len(cells)} cells where the table has {width} columns. {fix}"), 0
        elif delimiter == "\t" and "\t" in joined and _swallowed_rows(cells):
            raise UserError(f"{name} line {line} opens a quote that takes in the rows after it. {quotes}")
        else:
            yield line, {column: cells[position] for column, position in columns}, len(joined)
    if _plain(last[1][0]) in ("total", "grandtotal"):
        console.notice(f"{name} line {last[0]} looks like a row of totals. It is read as a record.")


def _swallowed_rows(cells: list[str]) -> bool:
    """Whether the lines of one tab-separated row would each be a whole row without the quotes."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def table_chunks(
    blocks: Iterable[str], name: str, records: Records, usual: str, where: str
) -> Iterator[Chunk]:
    """`usual` is the delimiter that the file's name suggests."""
    lines = (line + "\n" for lines in read_lines(blocks) for line in lines)
    return gather("fields", f"{name} line", _rows(lines, name, records, usual, where))
