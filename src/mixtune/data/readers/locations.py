"""Which files a `path` stands for."""

import json
import lzma
import os
import posixpath
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec
import zstandard

from mixtune import console
from mixtune.config.sources import Records
from mixtune.data.readers.splits import common_folder, select_split
from mixtune.errors import UserError, suggest
from mixtune.imports import require_extra
from mixtune.redaction import public

_FORMATS = {".txt": "text", ".text": "text", ".md": "text", ".ndjson": "jsonl", ".tab": "tsv"}
_FORMATS |= {".feather": "arrow", ".pq": "parquet", ".xlsm": "xlsx"}
_FORMATS |= {f".{name}": name for name in ("json", "jsonl", "csv", "tsv", "parquet", "arrow", "xlsx", "zip")}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_METADATA = re.compile(r"(readme|license|licence)(\.md|\.txt)?|dataset_infos?\.json", re.IGNORECASE)
# Hidden files, Office's lock files, and what macOS and Windows leave behind.
_JUNK = re.compile(r"(^|/)(\.|~\$|__MACOSX/|Thumbs\.db$|desktop\.ini$)|/$|^$")
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, zipfile.BadZipFile)


def format_of(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix)


@dataclass
class File:
    filesystem: Any
    path: str
    name: str  # As messages show it.
    info: dict[str, Any]
    members: list[str] | None = None  # Of a zip archive: those to read.

    @property
    def is_local(self) -> bool:
        return "file" in self.filesystem.protocol

    @property
    def format(self) -> str | None:
        return format_of(self.path if self.is_local else self.path.partition("?")[0])

    @contextmanager
    def open(self, seekable: bool) -> Iterator[IO[bytes]]:
        is_web = "http" in self.filesystem.protocol
        if is_web and seekable and not self._serves_ranges():
            with self.open(False) as remote, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(remote, copy)
                copy.seek(0)
                yield copy
        else:
            options = {"block_size": 0} if is_web and not seekable else {}
            with self.filesystem.open(self.path, "rb", **options) as file:
                yield file

    def _serves_ranges(self) -> bool:
        with suppress(ValueError), self.filesystem.open(self.path, "rb", cache_type="none") as file:
            file.seek(1)
            return bool(file.read(1))
        return False


@contextmanager
def readable(name: str) -> Iterator[None]:
    """Turn any library's failure to read `name` into a UserError."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        library = type(error).__module__.partition(".")[0]
        if not isinstance(error, _READ_ERRORS) and library not in ("aiohttp", "botocore", "pyarrow"):
            raise
        raise UserError(f"cannot read {name}: {type(error).__name__}: {error}") from None


def find_files(path: str, records: Records, where: str) -> list[File]:
    """The files of a path, folder, glob or URL, in a fixed order."""
    if path.startswith("s3://"):
        require_extra("aws", f"{where}.path")
    try:
        is_url = "://" in path
        filesystem, inner = fsspec.core.url_to_fs(path) if is_url else (fsspec.filesystem("file"), path)
    except (ValueError, ImportError) as error:
        raise UserError(f"{where}: cannot open {path}: {error}") from None
    with readable(public(path)):
        filesystem.invalidate_cache()
        if path.startswith(("http://", "https://")) or filesystem.isfile(inner):
            root, files = inner, [File(filesystem, inner, public(path), filesystem.info(inner))]
        else:
            if filesystem.isdir(inner):
                root = inner.rstrip("/") + "/"
                paths = _in_folder(filesystem, root, records, where)
            else:
                root = posixpath.dirname(re.split(r"[*?[]", inner)[0]) + "/"
                paths = sorted(filter(filesystem.isfile, filesystem.glob(inner)))
                paths = [name for name in paths if not posixpath.basename(name).startswith(("~$", "._"))]
            shown = filesystem.unstrip_protocol if "://" in path else str
            files = [File(filesystem, name, shown(name), filesystem.info(name)) for name in paths]
    if not files:
        folder, name = os.path.split(path)
        near = suggest(name, os.listdir(folder)) if os.path.isdir(folder) and not os.path.exists(path) else ""
        hint = near if near.startswith("Did") else ""
        raise UserError(f"{where}: there is no data file at {path}. {hint}".strip())
    for file in files:
        if "zip" in (file.format, records.format):
            file.members = _in_archive(file, records, where)
    # `split` is about the training data: `eval_path` is read whole.
    is_evaluation = path == getattr(records, "eval_path", None)
    return files if is_evaluation else _of_split(files, root, path, records, where)


def _of_split(files: list[File], root: str, path: str, records: Records, where: str) -> list[File]:
    def name_of(file: File, member: str) -> str:
        return f"{file.path.removeprefix(root)}/{_posix_name(member)}".strip("/")

    if files[0].path == root and not files[0].members:
        return files
    names = [name_of(file, member) for file in files for member in file.members or [""]]
    kept = set(select_split(names, records.stated_split, path, where))
    for file in files:
        file.members = file.members and [member for member in file.members if name_of(file, member) in kept]
    return [file for file in files if file.members or name_of(file, "") in kept]


def _in_folder(filesystem: Any, root: str, records: Records, where: str) -> list[str]:
    names = [name[len(root) :] for name in filesystem.find(root)]
    files = _saved_dataset(names, lambda name: filesystem.cat_file(root + name), root, records, where)
    if files is None:
        files = _data_files(names, records, where)
        # Next to other data files, a workbook or an archive is usually what they were made from.
        packed = [name for name in files if format_of(name) in ("xlsx", "zip")]
        if packed and len(packed) < len(files):
            files = sorted(set(files) - set(packed))
            console.notice(
                f"{where}: {len(packed)} workbook(s) or archive(s) beside other data files are left out: "
                f"{root}{packed[0]}. To read them, name them or use a glob."
            )
    return [root + name for name in files]


def _posix_name(member: str) -> str:
    """Some programs write `./data/a.csv`, and some on Windows `data\\a.csv`."""
    return member.replace("\\", "/").removeprefix("./")


def _in_archive(file: File, records: Records, where: str) -> list[str]:
    with readable(file.name), file.open(seekable=True) as raw, zipfile.ZipFile(raw) as archive:
        listed = [member for member in archive.namelist() if not _JUNK.search(_posix_name(member))]
        for name, count in Counter(map(_posix_name, listed)).items():
            if count > 1:
                raise UserError(f"{file.name} holds {count} files named {name}. Pack it again without them.")
        # Zipping a folder puts everything under that folder's name.
        top = common_folder(list(map(_posix_name, listed)))
        members = {_posix_name(member).removeprefix(f"{top}/"): member for member in listed}
        place = f"{file.name}/"
        files = _saved_dataset(list(members), lambda name: archive.read(members[name]), place, records, where)
    if files is None:
        files = _data_files(list(members), records, f"{where}: {file.name}", unreadable="zip")
    if not files:
        raise UserError(
            f"{where}: {file.name} holds no data file. If its files lack a known extension, set "
            f"{where}.format."
        )
    return [members[name] for name in files]


def _saved_dataset(
    names: list[str], read: Callable[[str], bytes], root: str, records: Records, where: str
) -> list[str] | None:
    """The files of what `save_to_disk` wrote, or None if this is no such folder."""

    def listed(name: str, key: str) -> Any:
        try:
            return json.loads(read(name))[key]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{root}{name} is damaged. Save the dataset again.") from None

    folder = ""
    if "dataset_dict.json" in names:
        folder = f"{records.split or 'train'}/"
        if f"{folder}state.json" not in names:
            hint = suggest(folder[:-1], listed("dataset_dict.json", "splits"))
            raise UserError(f"{where}: {root[:-1]} has no split '{folder[:-1]}'. {hint}")
    if f"{folder}state.json" not in names or f"{folder}dataset_info.json" not in names:
        return None
    entries = listed(f"{folder}state.json", "_data_files")
    files = [folder + posixpath.basename(entry["filename"]) for entry in entries]
    for name in set(files) - set(names):
        raise UserError(f"{root}{name} is missing. Save the dataset again.")
    return files


def _data_files(names: list[str], records: Records, where: str, unreadable: str = "") -> list[str]:
    files: list[str] = []
    left_out: list[str] = []
    for name in sorted(name for name in names if not _JUNK.search(name)):
        known = records.format not in (None, "zip") or format_of(name)
        is_data = known and format_of(name) != unreadable
        (files if is_data and not _METADATA.fullmatch(posixpath.basename(name)) else left_out).append(name)
    if left_out:
        console.notice(
            f"{where}: {len(left_out)} file(s) do not look like data and are left out: {left_out[0]}"
        )
    return files
