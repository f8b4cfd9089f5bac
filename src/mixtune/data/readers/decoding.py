"""From a file's bytes to its text and lines, whatever saved it."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

from mixtune import console
from mixtune.data.readers.chunks import CHUNK_SIZE, MAX_RECORD
from mixtune.errors import UserError

# Other code pages must be named: on a few words they are too easily taken for one another.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_ASCII = bytes(range(128))
# Nearly any bytes are valid cp1252, so this stands in for its decoding errors. It matches the unassigned
# bytes, UTF-8, and whole words of high bytes, which Western text does not hold.
_NOT_CP1252 = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|(?:[\x82\x83\x88-\x8c][\x40-\xfc]){3}"
    rb"|([\xa1-\xff])(?!\1)[\xa1-\xff]{3}"
)


def _encoding(block: bytes) -> str:
    import chardet

    # The line with the most evidence speaks for the file, so that a stray byte breaks only its own record.
    lines = [block] if b"\0" in block else block.splitlines(keepends=True)
    sample = max(lines, key=lambda line: len(line.translate(None, _ASCII)))
    found = chardet.detect(sample, max_bytes=len(sample), include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def read_text(file: IO[bytes], name: str, stated: str | None, where: str) -> Iterator[str]:
    """The text in blocks, with `\\n` for every kind of line end. Invalid bytes become lone surrogates."""
    encoding = stated or "ascii"  # Until a block holds something else.
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    line, held, started = 1, "", False
    for block in chain(iter(lambda: file.read(CHUNK_SIZE), b""), [b""]):
        if not stated and encoding == "ascii" and (not block.isascii() or b"\0" in block[:4096]):
            block += (more := file.read(4))  # The first such character may straddle the block's end.
            # A lone é that ends the file would pass for the start of a UTF-8 character.
            ends_in_it = not more and block[:-3].isascii() and b"\0" not in block
            encoding = _encoding(block + b"\n" * ends_in_it)
            decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
            if encoding == "cp1252":
                console.notice(
                    f"{name} is not UTF-8, so it is read as cp1252. If wrong, set {where}.encoding."
                )
        if not stated and encoding == "cp1252" and (odd := _NOT_CP1252.search(block)):
            line += block.count(b"\n", 0, odd.start())
            raise UserError(
                f"{name} line {line} is neither UTF-8 nor cp1252, or the file mixes encodings. Save it as "
                f"UTF-8, or set {where}.encoding (such as cp1251, gbk or shift_jis)."
            )
        try:
            text = held + decoder.decode(block, not block)
        except UnicodeError as error:
            raise UserError(
                f"{name} is not valid {encoding} at or after line {line} ({error}). Save it as UTF-8, or "
                f"set {where}.encoding."
            ) from None
        if not started:
            text, started = text.removeprefix("\ufeff"), True
            if not stated and text.count("\0", 0, 4096) > min(len(text), 4096) / 20 + 1:
                raise UserError(
                    f"{name} is not a text file. Save it as text, CSV, JSON, xlsx or Parquet; or, if it is "
                    f"UTF-16 without a byte-order mark, set {where}.encoding."
                )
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
