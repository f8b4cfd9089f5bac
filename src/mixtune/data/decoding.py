"""From a file's bytes to its text and lines, whatever saved it."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

from mixtune import console
from mixtune.data.chunks import CHUNK_SIZE, MAX_RECORD
from mixtune.errors import UserError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What Western text in cp1252 does not hold: its unassigned bytes, UTF-8, Shift JIS, and whole words of
# high bytes, as in Cyrillic, Greek, Chinese and Korean encodings.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|(?:[\x82\x83\x88-\x8c][\x40-\xfc]){3}"
    rb"|([\xa1-\xff])(?!\1)[\xa1-\xff]{3}"
)


def _declared(head: bytes, name: str) -> str | None:
    """The encoding that a file's first bytes prove."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    head = head[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")) or even + odd > len(head) / 20 + 1:
        raise UserError(
            f"{name} is not a text file. Save it as text, CSV, JSON or Parquet; or, if it is UTF-16 "
            "without a byte-order mark, set the source's `encoding`."
        )
    return None


def _is_utf8(block: bytes) -> bool:
    """Whether most of what is not ASCII is valid UTF-8. A stray byte then breaks only its own record."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(block)
    invalid = text.count("\ufffd") - block.count("\ufffd".encode())
    return not invalid or len(text) - len(text.encode("ascii", "ignore")) >= 2 * invalid


def read_text(file: IO[bytes], name: str, encoding: str | None, where: str) -> Iterator[str]:
    """The text in blocks, with `\\n` for every kind of line end. Invalid bytes become lone surrogates."""
    head = file.read(CHUNK_SIZE)
    encoding = encoding or _declared(head, name)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape") if encoding else None
    guessed, line, held, started = False, 1, "", False
    for block in chain([head], iter(lambda: file.read(CHUNK_SIZE), b""), [b""]):
        if decoder is None and not block.isascii():
            block += file.read(3)  # The first character that is not ASCII may straddle the block's end.
            guessed = not _is_utf8(block + b"\n" if len(block) < CHUNK_SIZE else block)
            decoder = codecs.getincrementaldecoder("cp1252" if guessed else "utf-8")("surrogateescape")
            if guessed and not _NOT_WESTERN.search(block):
                console.notice(
                    f"{name} is not UTF-8, so it is read as cp1252. If wrong, set {where}.encoding."
                )
        if guessed and (odd := _NOT_WESTERN.search(block)):
            line += block.count(b"\n", 0, odd.start())
            raise UserError(
                f"{name} line {line} is neither UTF-8 nor cp1252, or the file mixes encodings. Save it as "
                f"UTF-8, or set {where}.encoding (such as cp1251, gbk or shift_jis)."
            )
        try:
            text = held + (decoder.decode(block, not block) if decoder else block.decode("ascii"))
        except UnicodeError as error:
            raise UserError(
                f"{name} is not valid {encoding} at or after line {line} ({error}). Save it as UTF-8, or "
                f"set {where}.encoding."
            ) from None
        if not started:
            text, started = text.removeprefix("\ufeff"), True
        held = "\r" if block and text.endswith("\r") else ""
        if "\r" in text:
            text = text.removesuffix(held).replace("\r\n", "\n").replace("\r", "\n")
        line += text.count("\n")
        if text:
            yield text


def read_lines(blocks: Iterable[str]) -> Iterator[list[str]]:
    """The lines without their ends, a list per block. One past the size limit is cut just beyond it."""
    unfinished: list[str] = []
    size = 0
    for block in blocks:
        lines = block.split("\n")
        if size <= MAX_RECORD:
            unfinished.append(lines[0])
            size += len(lines[0])
            if size > MAX_RECORD:
                yield ["".join(unfinished)]  # At once, so that an endless line is refused quickly.
        if len(lines) > 1:
            whole = lines[1:-1] if size > MAX_RECORD else ["".join(unfinished), *lines[1:-1]]
            unfinished, size = [lines[-1]], len(lines[-1])
            yield whole
    if 0 < size <= MAX_RECORD:
        yield ["".join(unfinished)]
