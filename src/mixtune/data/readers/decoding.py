"""From a file's bytes to its text and lines, whatever saved it."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

from mixtune import console
from mixtune.data.readers.chunks import CHUNK_SIZE, MAX_RECORD
from mixtune.errors import UserError

_DETECTED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# The user must name these, as they are easily confused in a short sample.
_REFUSED = ("cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "big5hkscs", "euc_jis_2004", "gb18030")
_ASCII = bytes(range(128))
_UTF8_IN_CP1252 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def _encoding(block: bytes) -> tuple[str, int]:
    """The encoding and offset of the line with most non-ASCII bytes, so a stray byte breaks one record."""
    import chardet

    sample = text = block
    if b"\0" not in block:
        sample = text = max(block.splitlines(True), key=lambda line: len(line.translate(None, _ASCII)))
        if sample[:-3].isascii():
            text += b"\n"  # A lone é that ends the file would pass for the start of a UTF-8 character.
    known = _DETECTED + _REFUSED if re.search(rb"[\x80-\xff].?[\x80-\xff]{2}", text) else _DETECTED
    guess = chardet.detect(text, max_bytes=len(text), include_encodings=known, compat_names=False)
    return guess["encoding"] or "utf-8", block.index(sample)


def read_text(file: IO[bytes], name: str, stated: str | None, where: str) -> Iterator[str]:
    """The text in blocks, with `\\n` for every kind of line end. Invalid bytes become lone surrogates."""
    encoding, line, started = stated or "ascii", 1, False  # ASCII, until a block holds something else.
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for block in chain(iter(lambda: file.read(CHUNK_SIZE), b""), [b""]):
        if not stated and encoding in ("ascii", "cp1252") and (not block.isascii() or b"\0" in block[:4096]):
            block += file.read(4)  # The first such character may straddle the block's end.
            guess, at = _encoding(block)
            mixed = _UTF8_IN_CP1252.search(block) if "cp1252" in (guess, encoding) else None
            if mixed or guess in _REFUSED:
                line += block.count(b"\n", 0, mixed.start() if mixed else at)
                raise UserError(
                    f"{name} line {line} is neither UTF-8 nor cp1252, or the file mixes encodings. Save it "
                    f"as UTF-8, or set {where}.encoding (such as cp1251, gbk or shift_jis)."
                )
            if encoding == "ascii":
                encoding, decoder = guess, codecs.getincrementaldecoder(guess)("surrogateescape")
                if guess == "cp1252":
                    console.notice(
                        f"{name} is not UTF-8, so it is read as cp1252. If wrong, set {where}.encoding."
                    )
        try:
            text = line_ends.decode(decoder.decode(block, not block), not block)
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
