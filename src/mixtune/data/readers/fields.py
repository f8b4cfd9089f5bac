"""A record's fields: looking them up, templates, filters and replacements."""

import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from mixtune.config.sources import Records
from mixtune.data.readers.chunks import BadRecord

Fields = dict[str, Any]

# The keys by which a record's shape is recognised, in order of precedence.
SHAPES = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("text",),
)
_DECIMAL = re.compile(r"-?[0-9]{1,15}(\.[0-9]+|(\.[0-9]+)?e[+-][0-9]{1,2})")
_STEP = re.compile(r"[^.\[\]]+")


class Struct(dict[str, Any]):
    """A mapping from a columnar file, without the nulls that Arrow fills in for the keys that it lacked.

    Asked for by name, in a template or a transform, such a key still gives None.
    """

    def __init__(self, stored: dict[str, Any], nulls: list[str]) -> None:
        super().__init__(stored)
        self.nulls = nulls
        for name in nulls:
            del self[name]

    def __missing__(self, name: str) -> None:
        if name not in self.nulls:
            raise KeyError(name)


def named_fields(records: Records) -> set[str]:
    """The fields that the config refers to."""
    names = {name for parts in records.templates("").values() for name in parts[1::2]}
    names |= {getattr(records, key, None) or "" for key in ("id", "label")}
    return (names | records.filter.keys() | records.values.keys()) - {""}


def listing(fields: Fields) -> str:
    names = [str(name)[:40] for name in fields]
    return f"(it has: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''})"


def _locate(fields: Fields, name: str, key: str) -> tuple[Any, Any]:
    """The container of a field such as `answers.text[0]`, and its key there."""
    if name in fields:
        return fields, name
    holder: Any = None
    step: Any = None
    value: Any = fields
    for step in _STEP.findall(name) or [name]:
        if isinstance(value, list | tuple) and re.fullmatch(r"-?[0-9]{1,9}", step):
            step = int(step)
            exists = -len(value) <= step < len(value)
        else:
            exists = isinstance(value, dict) and (step in value or step in getattr(value, "nulls", ()))
        if not exists:
            known = listing(value if isinstance(value, dict) else fields)
            raise BadRecord(f"has no field '{name}' {known}. Fix the file or set {key}.", "missing field")
        holder, value = value, value[step]
    return holder, step


def lookup(fields: Fields, name: str, key: str) -> Any:
    """The field `name`, which the config key `key` asks for."""
    holder, step = _locate(fields, name, key)
    return holder[step]


def as_text(value: Any) -> str:
    """How a value reads in a template: null is empty, and lists and mappings are JSON."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def fill(parts: list[str], fields: Fields, key: str) -> str:
    """A parsed template, filled in. A field's value is never read as a template itself."""
    if len(parts) == 1 and parts[0] in fields:
        raise BadRecord(
            f"has a field '{parts[0]}', but {key} is those very words. For the field, write {{{parts[0]}}}."
        )
    filled = parts.copy()
    for position in range(1, len(parts), 2):
        value = fields.get(parts[position])
        filled[position] = value if type(value) is str else as_text(lookup(fields, parts[position], key))
    return "".join(filled)


def _fold(value: Any) -> str:
    """A value as it is compared when no spelling matches exactly: 1.0 is 1, and ' TRUE' is true."""
    text = unicodedata.normalize("NFKC", as_text(value)).strip().casefold()
    if _DECIMAL.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return text


def replacer(name: str, table: dict[str, str], key: str) -> Callable[[Fields], None]:
    folded = {_fold(new): new for new in table.values()} | {_fold(old): new for old, new in table.items()}

    def replace(fields: Fields) -> None:
        holder, step = _locate(fields, name, key)
        text = as_text(holder[step])
        new = table[text] if text in table else folded.get(_fold(text))
        if new is not None:
            holder[step] = new
        elif text.strip():
            raise BadRecord(
                f"has {text[:60]!r} in '{name}', which {key} does not list {listing(table)}. "
                "Add it there, or fix the file.",
                "value not listed",
            )

    return replace


def _passes(value: Any, test: str, bound: Any, name: str) -> bool:
    if test in ("in", "not"):
        return (_fold(value) in bound) == (test == "in")
    if test == "matches":
        return bound.search(as_text(value)) is not None
    if test.endswith("_length"):
        number: float = len(value if isinstance(value, list | tuple | dict) else as_text(value))
    elif not as_text(value).strip():
        return False
    else:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise BadRecord(
                f"has {as_text(value)[:60]!r} in '{name}', where the filter needs a number such as 1234.5."
            ) from None
    return number >= bound if test.startswith("min") else number <= bound


def matcher(rules: dict[str, Any], key: str) -> Callable[[Fields], bool]:
    """The `filter` key as a function."""
    tests: list[tuple[str, str, Any]] = []
    for name, rule in rules.items():
        for test, bound in rule.items() if isinstance(rule, dict) else [("in", rule)]:
            if test in ("in", "not"):
                tests.append((name, test, set(map(_fold, bound if isinstance(bound, list) else [bound]))))
            else:
                tests.append((name, test, re.compile(str(bound)) if test == "matches" else float(bound)))
    return lambda row: all(_passes(lookup(row, name, key), test, bound, name) for name, test, bound in tests)
