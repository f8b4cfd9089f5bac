"""Records of plain text and JSON files."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import orjson

from mixtune.config.sources import Records
from mixtune.data.readers.chunks import MAX_DEPTH, MAX_RECORD, TOO_LONG, BadRecord, Chunk, gather
from mixtune.data.readers.decoding import read_lines
from mixtune.errors import UserError

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."


def _line_chunks(kind: str, blocks: Iterable[str], name: str) -> Iterator[Chunk]:
    first = 1
    for lines in read_lines(blocks):
        items: list[Any] = list(map(str.rstrip, lines))
        if lines and len(lines[0]) > MAX_RECORD:
            items[0] = BadRecord(TOO_LONG, "over the size limit")
        numbers: Any = range(first, first + len(lines))
        first += len(lines)
        if not all(items):
            numbers = [number for number, item in zip(numbers, items, strict=True) if item]
            items = list(filter(None, items))
        if items:
            yield Chunk(kind, f"{name} line", numbers, items)


def _paragraphs(blocks: Iterable[str]) -> Iterator[tuple[int, str, int]]:
    lines: list[str] = []
    first = size = 0
    for number, line in enumerate(chain(chain.from_iterable(read_lines(blocks)), [""]), 1):
        if not (line := line.rstrip()):
            if lines and size <= MAX_RECORD:
                yield first, "\n".join(lines), size
            lines, size = [], 0
        elif size <= MAX_RECORD:
            first = first if lines else number
            size += len(line) + bool(lines)
            lines.append(line)
            if size > MAX_RECORD:
                yield first, "", size


def text_chunks(blocks: Iterable[str], name: str, records: Records) -> Iterator[Chunk]:
    if records.split_on == "line":
        return _line_chunks("text", blocks, name)
    if records.split_on == "paragraph":
        return gather("text", f"{name} line", _paragraphs(blocks))
    text = ""
    for block in blocks:
        text += block
        if len(text) > MAX_RECORD:
            break
    return gather("text", f"{name} line", [(1, text, len(text))])


def parse_json(text: str) -> Any:
    try:
        return orjson.loads(text)
    except ValueError:
        pass
    # The standard parser also takes the NaN that Python writes, and has better error messages.
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise BadRecord(f"is not valid JSON ({error.msg}: column {error.colno}). Fix the file.") from None
    except ValueError:
        raise BadRecord("has a number that is too long to read. Put it in quotes.") from None
    except RecursionError:
        raise BadRecord(TOO_DEEP, "over the nesting limit") from None


class _Cursor:
    """Steps through a JSON document while holding little more than one record of it."""

    def __init__(self, blocks: Iterable[str], name: str) -> None:
        self._blocks, self._name = iter(blocks), name
        self._text, self._position, self.line = "", 0, 1

    def _read_more(self) -> bool:
        kept = self._text[self._position :]
        if len(kept) > MAX_RECORD:
            return False
        added, size = [], 0
        # Doubling keeps the attempts at parsing a long record linear in its size.
        while size <= len(kept) and (block := next(self._blocks, "")):
            added.append(block)
            size += len(block)
        if added:
            self._text, self._position = "".join([kept, *added]), 0
        return bool(added)

    def _move(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, expected: str) -> str:
        char = self.peek()
        if not char or char not in expected:
            raise self.invalid(f"Expecting {' or '.join(map(repr, expected))}", self.line)
        self._position += 1
        return char

    def value(self) -> tuple[int, str, int]:
        """The next value's line, text and size."""
        self.peek()
        while True:
            try:
                end = _DECODER.raw_decode(self._text, self._position)[1]
                if end < len(self._text) or not self._read_more():
                    line, text = self.line, self._text[self._position : end]
                    self._move(end)
                    return line, text, len(text)
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and self._read_more():
                    continue
                if cut_off and len(self._text) - self._position > MAX_RECORD:
                    raise UserError(f"{self._name} line {self.line} {TOO_LONG}") from None
                line = self.line + self._text.count("\n", self._position, error.pos)
                raise self.invalid(error.msg.removesuffix(" at"), line) from None
            except ValueError:
                raise self.invalid("a number is too long", self.line) from None
            except RecursionError:
                raise UserError(f"{self._name} line {self.line} {TOO_DEEP}") from None

    def array(self) -> Iterator[tuple[int, str, int]]:
        self.take("[")
        while self.peek() != "]":
            yield self.value()
            if self.take(",]") == "]":
                return
        self.take("]")

    def invalid(self, why: str, line: int) -> UserError:
        return UserError(f"{self._name} line {line} is not valid JSON ({why}). Fix the file.")


def _values(cursor: _Cursor) -> Iterator[tuple[int, str, int]]:
    while start := cursor.peek():
        yield from cursor.array() if start == "[" else [cursor.value()]


def _values_under(cursor: _Cursor, field: str, name: str, where: str) -> Iterator[tuple[int, str, int]]:
    while cursor.peek():
        cursor.take("{")
        keys = []
        while cursor.peek() != "}":
            keys.append(str(json.loads(cursor.value()[1])))
            cursor.take(":")
            for value in cursor.array() if cursor.peek() == "[" else [cursor.value()]:
                if keys[-1] == field:
                    yield value
            if cursor.peek() != "}":
                cursor.take(",")
        cursor.take("}")
        if field not in keys:
            raise UserError(
                f"{name} has no key '{field}' (it has: {', '.join(keys[:20])}). Fix {where}.field."
            )


def json_chunks(blocks: Iterable[str], head: str, name: str, records: Records, where: str) -> Iterator[Chunk]:
    """One record a line, an array, or objects one after another. The content decides, not the name.

    `head` is the first of the `blocks`."""
    if records.field:
        values = _values_under(_Cursor(blocks, name), records.field, name, where)
    elif _spans_lines(head):
        values = _values(_Cursor(blocks, name))
    else:
        return _line_chunks("json", blocks, name)
    return gather("json", f"{name} line", values)


def _spans_lines(head: str) -> bool:
    first, _, rest = head.lstrip().partition("\n")
    if not first.startswith("{"):
        return first.startswith("[")
    try:
        parse_json(first)
    except BadRecord:
        # Either an indented object or a broken first line, after which the next record starts.
        return not rest.lstrip("\n").startswith("{")
    return False
