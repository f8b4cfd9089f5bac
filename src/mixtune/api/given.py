"""Records that are given in memory become files, so that ranks, reruns and the command can read them."""

import datetime
import json
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from mixtune.config.sources import Tokenization
from mixtune.errors import UserError


def source_key(name: Any) -> str:
    if not isinstance(name, str) or not name or "." in name:
        raise UserError(f"sources: a name must be text without a dot, not {name!r}.")
    return f"mixture.sources.{name}"


def plain(value: Any) -> Any:
    """For `json.dumps`: paths, dates, and the arrays and numbers of NumPy and torch."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is neither text, a number, a list nor a dict")


def write(records: Any, key: str, stem: Path) -> Path:
    if isinstance(records, str | bytes | os.PathLike):
        raise TypeError(f"{key} takes records. For a file, give the override {key}.path.")
    if isinstance(records, Mapping):
        raise TypeError(f"{key} takes records, and has a mapping of {list(records)[:5]}. Give one split.")
    library, kind = type(records).__module__.partition(".")[0], type(records).__name__
    table, lines = stem.with_suffix(".parquet"), stem.with_suffix(".jsonl")
    if library == "pandas" and kind == "DataFrame":
        try:
            records.to_parquet(table, index=False)
        except (TypeError, ValueError, NotImplementedError):  # Parquet takes no column of mixed types.
            rows = records.astype(object).where(records.notna(), None).to_dict("records")
            return _write_lines(rows, key, lines)
    elif library == "polars" and kind == "DataFrame":
        records.write_parquet(table)
    elif library == "pyarrow" and hasattr(records, "schema"):
        import pyarrow.parquet

        arrow = records.read_all() if hasattr(records, "read_all") else pyarrow.table(records)
        pyarrow.parquet.write_table(arrow, table)
    elif library == "datasets" and kind == "Dataset" and records.format["type"] != "custom":
        # A custom format is a transform, which `to_parquet` would ignore.
        records.with_format(None).to_parquet(table)
    elif library == "pandas":  # One column.
        return _write_lines(records.to_numpy(object, na_value=None), key, lines)
    else:
        return _write_lines(records.to_pylist() if library == "pyarrow" else records, key, lines)
    return table


def _write_lines(records: Iterable[Any], key: str, path: Path) -> Path:
    limit = None if isinstance(records, Sized) else Tokenization().stream_limit
    with path.open("w", encoding="utf-8") as file:
        for index, record in enumerate(records):
            if index == limit:
                raise UserError(
                    f"{key} has over {limit:,} records, and may be endless. Give a list or a Dataset."
                )
            record = "" if record is None else record  # An empty cell of a column, to be dropped and counted.
            if not isinstance(record, str | Mapping):
                raise UserError(f"{key}: record {index} is a {type(record).__name__}, and no dict or text.")
            try:
                fields = {"text": record} if isinstance(record, str) else _without_nan(record)
                line = json.dumps(fields, default=plain)
            except (TypeError, ValueError) as error:
                raise UserError(f"{key}: record {index} cannot be stored, as {error}.") from None
            file.write(line + "\n")
    return path


def _without_nan(record: Mapping[str, Any]) -> dict[str, Any]:
    """pandas gives NaN for an empty cell."""
    return {key: None if isinstance(cell, float) and cell != cell else cell for key, cell in record.items()}
