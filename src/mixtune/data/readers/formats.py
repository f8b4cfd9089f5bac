"""From a file to its chunks: decompress it, detect its format, and hand it to that format's reader."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

import zstandard

from mixtune.config.sources import Records
from mixtune.data.readers.chunks import Chunk
from mixtune.data.readers.columnar import columnar_chunks
from mixtune.data.readers.decoding import read_text
from mixtune.data.readers.locations import File, format_of, readable
from mixtune.data.readers.tables import table_chunks
from mixtune.data.readers.text_files import json_chunks, text_chunks
from mixtune.errors import UserError

MAX_UNPACKED = 2**32  # Bytes of an archive's member that must go through a temporary file.
_NEED_SEEKING = ("parquet", "arrow", "xlsx", "zip")
_OTHER_DOCUMENTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")


class _Zstd:
    """Reads every frame and, unlike the library's reader, refuses a file that is cut off."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._frame, self._ready, self._unused = file, None, bytearray(), b""

    def read(self, size: int) -> bytes:
        while len(self._ready) < size:
            # Small reads bound what one step can expand to.
            block, self._unused = self._unused or self._file.read(2048), b""
            if not block:
                if self._frame is not None:
                    raise EOFError("the compressed file is cut off")
                break
            frame = self._frame or zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self._ready += frame.decompress(block)
            self._frame, self._unused = (None, frame.unused_data) if frame.eof else (frame, b"")  # type: ignore[assignment]
        taken = bytes(self._ready[:size])
        del self._ready[:size]
        return taken


def _decompressed(raw: IO[bytes], magic: bytes) -> Any:
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
        return _Zstd(raw)
    if re.match(rb"BZh\d1AY", magic):
        return bz2.BZ2File(raw)
    return lzma.LZMAFile(raw) if magic.startswith(b"\xfd7zXZ") else raw


class _Counted:
    """A file whose first bytes are known in advance, and which counts what was read. It never seeks."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0
        self.magic = self._ahead = file.read(8)

    def read(self, size: int) -> bytes:
        block, self._ahead = self._ahead[:size], self._ahead[size:]
        while len(block) < size and (more := self._file.read(size - len(block))):
            block += more
        self.count += len(block)
        return block

    def seekable(self) -> bool:
        return False


def _text_chunks(counted: Any, kind: str | None, name: str, records: Records, where: str) -> Iterator[Chunk]:
    if counted.magic.startswith(_OTHER_DOCUMENTS):
        raise UserError(
            f"{name} is not a text file. Save it as text, CSV, JSON, xlsx or Parquet. If it is a workbook "
            f"or an archive under another name, set {where}.format to xlsx or zip."
        )
    blocks: Any = read_text(_decompressed(counted, counted.magic), name, records.encoding, where)
    head = next(blocks, "")
    blocks = chain([head], blocks)
    if head.startswith("```") and kind not in (None, "text"):
        raise UserError(f"{name} line 1 is a Markdown code fence. Remove it and the one at the end.")
    if kind is None:
        kind = "json" if re.match(r'\s*(\[\s*)?\{\s*"', head) else "text"
    if kind in ("json", "jsonl"):
        return json_chunks(blocks, head, name, records, where)
    if kind == "text" and (records.format == "text" or not (records.columns or records.delimiter)):
        return text_chunks(blocks, name, records)
    return table_chunks(blocks, name, records, "," if kind == "csv" else "\t", where)


def _chunks(raw: IO[bytes], kind: str | None, name: str, records: Records, where: str) -> Iterator[Chunk]:
    counted, done = _Counted(raw), 0
    if kind is None and counted.magic.startswith((b"PAR1", b"ARROW1")):
        kind = "parquet" if counted.magic.startswith(b"PAR1") else "arrow"
    if kind == "xlsx":
        from mixtune.data.readers.workbooks import workbook_chunks

        chunks = workbook_chunks(raw, name, records, where)
    elif kind in ("parquet", "arrow"):
        chunks = columnar_chunks(raw, kind, counted.magic, f"{name} record")
    else:
        chunks = _text_chunks(counted, kind, name, records, where)
    for chunk in chunks:
        position = raw.tell() if kind in _NEED_SEEKING else counted.count
        chunk.size, done = max(position - done, 0), max(position, done)
        yield chunk


def _member_chunks(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str, records: Records, where: str
) -> Iterator[Chunk]:
    kind = format_of(member.filename) if records.format in (None, "zip") else records.format
    if member.flag_bits & 1:
        raise UserError(f"{name} is locked with a password. Unpack the archive, and give its folder.")
    if kind in _NEED_SEEKING and member.file_size > MAX_UNPACKED:
        raise UserError(
            f"{name} passes the limit of {MAX_UNPACKED:,} bytes for a {kind} file inside an archive. "
            "Unpack the archive, and give its folder."
        )
    try:
        opened = archive.open(member)
    except NotImplementedError as error:
        raise UserError(f"cannot read {name}: {error}. Unpack the archive, and give its folder.") from None
    with opened:
        if kind not in _NEED_SEEKING:
            yield from _chunks(opened, kind, name, records, where)
            return
        # Each backward seek in a member would unpack it again from its start.
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(opened, unpacked)
            unpacked.seek(0)
            yield from _chunks(unpacked, kind, name, records, where)


def _archive_chunks(raw: IO[bytes], file: File, records: Records, where: str) -> Iterator[Chunk]:
    with zipfile.ZipFile(raw) as archive:
        for member in map(archive.getinfo, file.members or ()):
            with readable(name := f"{file.name}/{member.filename}"):
                for chunk in _member_chunks(archive, member, name, records, where):
                    chunk.size = chunk.size * member.compress_size // max(member.file_size, 1)
                    yield chunk


def file_chunks(file: File, records: Records, where: str) -> Iterator[Chunk]:
    kind = "zip" if file.members is not None else records.format or file.format
    with readable(file.name), file.open(seekable=kind in _NEED_SEEKING) as raw:
        if kind == "zip":
            yield from _archive_chunks(raw, file, records, where)
        else:
            yield from _chunks(raw, kind, file.name, records, where)
