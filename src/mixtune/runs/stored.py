"""Read the files that a run folder stores, any of which a crash or a bad disk may have damaged."""

import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mixtune import console, files
from mixtune.errors import UserError


class Damaged(UserError):
    """A stored file cannot be read. The message names it, and the way forward."""

    def __init__(self, path: Path, reason: object, remedy: str) -> None:
        said = " ".join(str(reason).split())[:200]
        super().__init__(f"{path} is damaged ({said}). Restore it, or {remedy}.")


def read_json(path: Path, version: int, shape: dict[str, Any], remedy: str) -> dict[str, Any]:
    """The object in `path`, which must have a format version up to `version`, and `shape`."""
    try:
        value = json.loads(path.read_bytes())
        _check(value, {"format_version": int}, "")
    except (ValueError, RecursionError) as error:
        raise Damaged(path, error, remedy) from None
    files.check_version(value, version, path)
    try:
        _check(value, shape, "")
    except ValueError as error:
        raise Damaged(path, error, remedy) from None
    return value


def _check(value: Any, shape: Any, where: str) -> None:
    """A shape is a type, a list of its items' shape, or a mapping of shapes by key.

    The key `*` stands for every key, and one that ends in `?` may be absent or null."""
    kind: Any = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind):
        raise ValueError(f"{where.lstrip('.') or 'its content'} is missing or of the wrong type")
    if isinstance(shape, list):
        for index, item in enumerate(value):
            _check(item, shape[0], f"{where}.{index}")
    elif isinstance(shape, dict):
        for key, inner in shape.items():
            for name in value if key == "*" else [key.removesuffix("?")]:
                if value.get(name) is not None or not key.endswith("?"):
                    _check(value.get(name), inner, f"{where}.{name}")


def parse_line(line: bytes, shape: dict[str, Any]) -> dict[str, Any] | None:
    """None for a line that is not an object of that shape."""
    try:
        # After a crash a file may end in NUL bytes, and whatever is appended follows them.
        record = json.loads(line.rpartition(b"\0")[2])
        _check(record, shape, "")
    except (ValueError, RecursionError):
        return None
    return record


def predictions(path: Path, limit: int) -> Iterator[dict[str, Any]]:
    """The valid records among the first `limit` lines of a predictions file."""
    with path.open("rb") as lines:
        for line in itertools.islice(lines, limit):
            if (record := parse_line(line, {"id": str | int})) is None or b"\0" in line:
                tell(f"{path} has damaged lines, which are left out. Its command writes it anew.")
            if record is not None:
                yield record


@functools.cache
def tell(text: str) -> None:
    """A notice that is given once, however many readers meet the damage."""
    console.notice(text)
