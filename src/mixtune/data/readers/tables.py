"""Records of CSV and TSV files. Every cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from statistics import fmean
from typing import Any

from mixtune import console
from mixtune.config.sources import Records
from mixtune.data.readers.chunks import MAX_RECORD, BadRecord, Chunk, gather
from mixtune.data.readers.decoding import read_lines
from mixtune.data.readers.fields import named_fields
from mixtune.data.readers.headers import (
    SAMPLE_ROWS,
    TITLE_ROWS,
    Row,
    find_columns,
    find_header,
    mention_totals,
    named_header,
    repeats_columns,
    trimmed,
)
from mixtune.errors import UserError

_DELIMITERS = "\t,;|"


def _reader(lines: Iterable[str], delimiter: str, records: Records, **options: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    quoting: Any = csv.QUOTE_MINIMAL if records.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def _sample(head: list[str], delimiter: str, records: Records) -> list[Row]:
    """The first rows that are not blank, each with the number of lines above it."""
    reader, rows, above = _reader(head, delimiter, records, skipinitialspace=delimiter != " "), [], 0
    with suppress(csv.Error):  # Reported with its line number when the rows are really read.
        for cells in reader:
            if trimmed(cells):
                rows.append((above, cells))
            above = reader.line_num
    return rows


def _sniffed(head: list[str]) -> str | None:
    # The sniffer is misled by what stands inside quotes, by apostrophes and by titles.
    text = re.sub(r'"[^"]*"|["\']', "x", "".join(head))
    lines = [line for line in text.split("\n") if line.strip()]
    for title in range(min(TITLE_ROWS, max(len(lines) - 1, 1))):
        with suppress(csv.Error):
            return csv.Sniffer().sniff("\n".join(lines[title : title + 9]), _DELIMITERS).delimiter
    return None


def _delimiter(head: list[str], records: Records, usual: str) -> str:
    """The configured delimiter, else the one that gives the columns which the config names, else a guess."""
    if records.delimiter:
        return {"tab": "\t", "\\t": "\t"}.get(records.delimiter, records.delimiter)
    if hint := re.fullmatch(r'"?sep=(.)"?\n', head[0]):
        return hint[1]
    samples = {char: rows for char in usual + _DELIMITERS if (rows := _sample(head, char, records))}
    if width := len(records.columns or ()):
        fits = {
            char: fmean(len(trimmed(cells)) <= width <= len(cells) for _, cells in rows)
            for char, rows in samples.items()
        }
        return max(fits, key=fits.__getitem__, default=usual)
    named = {char: header for char, rows in samples.items() if (header := named_header(rows, records))}
    # A one-column table keeps the usual delimiter: an unquoted comma in it is ambiguous.
    return max(named, key=lambda char: len(named[char][1]), default=None) or _sniffed(head) or usual


def _rows(lines: Iterator[str], name: str, records: Records, usual: str, where: str) -> Iterator[Any]:
    head = list(islice(lines, SAMPLE_ROWS))
    wanted = named_fields(records)
    if not head:
        return
    delimiter, above = _delimiter(head, records, usual), int(head[0].lower().startswith("sep="))
    if not records.columns and (sample := _sample(head, delimiter, records)):
        above, _ = find_header(sample, records)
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
                columns, width = find_columns(cells, wanted, f"{name} line {line}"), len(trimmed(cells))
                header_width = len(cells)
                continue
            if repeats_columns(cells, records.columns, f"{name} line {line}", where):
                continue
        last = line, cells
        if len(cells) != width and (len(cells) < width or len(trimmed(cells)) > header_width):
            fix = f"Quote cells that hold {delimiter!r}, or set {where}.delimiter or .columns."
            yield line, BadRecord(f"has {len(cells)} cells where the table has {width} columns. {fix}"), 0
        elif delimiter == "\t" and "\t" in joined and _swallowed_rows(cells):
            raise UserError(f"{name} line {line} opens a quote that takes in the rows after it. {quotes}")
        else:
            yield line, {column: cells[position] for column, position in columns}, len(joined)
    mention_totals(last[1], f"{name} line {last[0]}")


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
