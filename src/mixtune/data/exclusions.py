"""A source's `exclude`: numbers of records, and the files in which the audit lists them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mixtune import files
from mixtune.data.builder import identity
from mixtune.data.builder.build import Input
from mixtune.errors import UserError

FORMAT_VERSION = 1


def write(path: Path, item: Input, records: Iterable[int], cache_dir: str) -> None:
    about = {"source": item.name, "data": identity.records_key(item.source, item.files, cache_dir)}
    files.write_json(path, {"format_version": FORMAT_VERSION, **about, "records": sorted(set(records))})


def read(item: Input, cache_dir: str) -> np.ndarray:
    """The records, in order."""
    lists = [[x] if isinstance(x, int) else _listed(Path(x), item, cache_dir) for x in item.source.exclude]
    return np.unique(np.array([number for numbers in lists for number in numbers], np.int64))


def _listed(path: Path, item: Input, cache_dir: str) -> list[int]:
    key = f"{item.where}.exclude"
    if not path.is_file():
        raise UserError(f"{key}: there is no file {path}. Give record numbers, or a list of task=audit.")
    stored = files.read_json(path)
    is_list = isinstance(stored, dict) and stored.keys() >= {"format_version", "source", "data", "records"}
    if is_list:
        files.check_version(stored, FORMAT_VERSION, path)
        records = stored["records"]
        is_list = isinstance(records, list) and all(type(x) is int and 0 <= x < 2**63 for x in records)
    if not is_list:
        raise UserError(f"{key}: {path} is no list of records. task=audit writes those in its exclude/.")
    if stored["data"] != identity.records_key(item.source, item.files, cache_dir):
        raise UserError(
            f"{key}: {path} was made for another version of {item.source.location}, or for other data, in "
            f"which the numbers meant other records (of source '{stored['source']}'). Run task=audit again, "
            "without this list."
        )
    return records


def check_range(item: Input, excluded: np.ndarray, records: int) -> None:
    if len(excluded) and excluded[-1] >= records:
        raise UserError(
            f"{item.where}.exclude has the number {excluded[-1]}, and the source's {records:,} records are "
            f"numbered from 0 to {records - 1}."
        )
