"""Which files a `path` stands for, and their chunks."""

import bz2
import gzip
import json
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec
import zstandard

from mixtune import console
from mixtune.config.sources import Records
from mixtune.data.chunks import CHUNK_RECORDS, CHUNK_SIZE, Chunk
from mixtune.data.decoding import read_text
from mixtune.data.tables import table_chunks
from mixtune.data.text_files import json_chunks, text_chunks
from mixtune.errors import UserError, suggest
from mixtune.imports import require_extra

_FORMATS = {".txt": "text", ".text": "text", ".md": "text", ".ndjson": "jsonl", ".tab": "tsv"}
_FORMATS |= {".feather": "arrow", ".pq": "parquet"}
_FORMATS |= {f".{name}": name for name in ("json", "jsonl", "csv", "tsv", "parquet", "arrow")}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_ABOUT_DATA = re.compile(r"(readme|license|licence)(\.md|\.txt)?|dataset_infos?\.json", re.IGNORECASE)


@dataclass
class File:
    filesystem: Any
    path: str
    name: str  # As messages show it.
    info: dict[str, Any]

    @property
    def is_local(self) -> bool:
        return "file" in self.filesystem.protocol

    @property
    def format(self) -> str | None:
        path = PurePosixPath(self.path.lower() if self.is_local else self.path.lower().partition("?")[0])
        return _FORMATS.get((path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix)


@contextmanager
def readable(name: str) -> Iterator[None]:
    """Report a failure to read `name` as that, whichever library's exception it arrives in."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        library = type(error).__module__.partition(".")[0]
        expected = isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError | zstandard.ZstdError)
        if not expected and library not in ("aiohttp", "botocore", "pyarrow"):
            raise
        raise UserError(f"cannot read {name}: {type(error).__name__}: {error}") from None


def find_files(path: str, records: Records, where: str) -> list[File]:
    """The files of a path, folder, glob or URL, in a fixed order."""
    if path.startswith("s3://"):
        require_extra("aws", f"{where}.path")
    try:
        filesystem, inner = (
            fsspec.core.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)
        )
    except (ValueError, ImportError) as error:
        raise UserError(f"{where}: cannot open {path}: {error}") from None
    with readable(path):
        filesystem.invalidate_cache()
        if path.startswith(("http://", "https://")) or filesystem.isfile(inner):
            return [File(filesystem, inner, path, filesystem.info(inner))]
        if filesystem.isdir(inner):
            found = _in_folder(filesystem, inner.rstrip("/"), records, where)
        else:
            found = sorted(filter(filesystem.isfile, filesystem.glob(inner)))
        shown = filesystem.unstrip_protocol if "://" in path else str
        files = [File(filesystem, name, shown(name), filesystem.info(name)) for name in found]
    if not files:
        folder, name = os.path.split(path)
        near = suggest(name, os.listdir(folder)) if os.path.isdir(folder) and not os.path.exists(path) else ""
        hint = near if near.startswith("Did") else ""
        raise UserError(f"{where}: there is no data file at {path}. {hint}".strip())
    return files


def _in_folder(filesystem: Any, folder: str, records: Records, where: str) -> list[str]:
    if filesystem.isfile(f"{folder}/dataset_dict.json"):
        if not filesystem.isfile(f"{folder}/{records.split}/state.json"):
            splits = _saved(filesystem, f"{folder}/dataset_dict.json")["splits"]
            raise UserError(
                f"{where}: {folder} has no split '{records.split}'. {suggest(records.split, splits)}"
            )
        folder = f"{folder}/{records.split}"
    if filesystem.isfile(f"{folder}/state.json") and filesystem.isfile(f"{folder}/dataset_info.json"):
        listed = _saved(filesystem, f"{folder}/state.json")["_data_files"]
        return [f"{folder}/{PurePosixPath(entry['filename']).name}" for entry in listed]
    found: list[str] = []
    left_out: list[str] = []
    for name in sorted(filesystem.find(folder)):
        parts = name[len(folder) + 1 :].split("/")
        if any(part.startswith(".") for part in parts) or not parts[-1]:
            continue
        known = records.format or File(filesystem, name, name, {}).format
        (found if known and not _ABOUT_DATA.fullmatch(parts[-1]) else left_out).append(name)
    if left_out:
        console.notice(
            f"{where}: {len(left_out)} file(s) do not look like data and are left out: {left_out[0]}"
        )
    return found


def _saved(filesystem: Any, path: str) -> Any:
    try:
        return json.loads(filesystem.cat_file(path))
    except ValueError:
        raise UserError(f"{path} is not valid JSON. Save the dataset again.") from None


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


def arrow_chunks(batches: Any, label: str) -> Iterator[Chunk]:
    """Chunks of Arrow record batches or tables."""
    first = 1
    for batch in batches:
        step = max(1, len(batch) * CHUNK_SIZE // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            # Taking rows copies them, where a slice would carry the whole batch to a worker.
            rows = (
                batch if step >= len(batch) else batch.take(list(range(start, min(start + step, len(batch)))))
            )
            yield Chunk("arrow", label, range(first, first + len(rows)), rows)
            first += len(rows)


def _columnar(file: IO[bytes], kind: str, magic: bytes) -> Any:
    import pyarrow.ipc
    import pyarrow.parquet

    file.seek(0)
    if kind == "parquet":
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return parquet.iter_batches(CHUNK_RECORDS, use_threads=False)
    if magic.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pyarrow.ipc.open_stream(file)


def _chunks(raw: IO[bytes], counted: Any, file: File, records: Records, where: str) -> Iterator[Chunk]:
    kind = records.format or file.format
    if kind is None and counted.magic.startswith((b"PAR1", b"ARROW1")):
        kind = "parquet" if counted.magic.startswith(b"PAR1") else "arrow"
    if kind in ("parquet", "arrow"):
        return arrow_chunks(_columnar(raw, kind, counted.magic), f"{file.name} record")
    blocks: Any = read_text(_decompressed(counted, counted.magic), file.name, records.encoding, where)
    head = next(blocks, "")
    blocks = chain([head], blocks)
    if head.startswith("```") and kind not in (None, "text"):
        raise UserError(f"{file.name} line 1 is a Markdown code fence. Remove it and the one at the end.")
    if kind is None:
        kind = "json" if re.match(r'\s*(\[\s*)?\{\s*"', head) else "text"
    if kind in ("json", "jsonl"):
        return json_chunks(blocks, file.name, records, where)
    if kind == "text" and (records.format or not (records.columns or records.delimiter)):
        return text_chunks(blocks, file.name, records)
    return table_chunks(blocks, file.name, records, "," if kind == "csv" else "\t", where)


def file_chunks(file: File, records: Records, where: str) -> Iterator[Chunk]:
    # A web server may not serve ranges, and only the columnar formats need them.
    columnar = (records.format or file.format) in ("parquet", "arrow")
    options = {"block_size": 0} if "http" in file.filesystem.protocol and not columnar else {}
    with readable(file.name), file.filesystem.open(file.path, "rb", **options) as raw:
        counted, done = _Counted(raw), 0
        for chunk in _chunks(raw, counted, file, records, where):
            position = raw.tell() if chunk.kind == "arrow" else counted.count
            chunk.size, done = max(position - done, 0), max(position, done)
            yield chunk
