"""Compare a config with the one that a run folder recorded."""

import dataclasses
import itertools
from typing import Any

from mixtune.config import keys
from mixtune.redaction import public


def changes(recorded: Any, now: Any, where: str = "") -> list[str]:
    """One line per key that differs and is fixed once the work has begun. Both are sections or values."""
    if isinstance(now, keys.Section) and isinstance(recorded, keys.Section):
        # Of the whole config that gives the keys of training, and of `inference` those of its outputs.
        pairs = [
            (f.name, keys.comparable(f, getattr(recorded, f.name)), keys.comparable(f, getattr(now, f.name)))
            for f in dataclasses.fields(now)
            if keys.rules(f).affects is None and hasattr(recorded, f.name)
        ]
    elif isinstance(now, dict) and isinstance(recorded, dict):
        pairs = [(name, recorded.get(name), now.get(name)) for name in {**recorded, **now}]
    elif isinstance(now, list) and isinstance(recorded, list) and _are_sections(recorded, now):
        pairs = [(str(at), *pair) for at, pair in enumerate(itertools.zip_longest(recorded, now))]
    else:  # What is stored has no secrets, and one may be renewed while a run lasts.
        recorded, now = public(recorded, where), public(now, where)
        return [] if recorded == now else [f"{where}: was {_show(recorded)}, now {_show(now)}"]
    return [line for name, old, new in pairs for line in changes(old, new, keys.join(where, name))]


def _are_sections(*lists: list[Any]) -> bool:
    return any(isinstance(item, keys.Section) for items in lists for item in items)


def _show(value: Any) -> str:
    if value is None:
        return "unset"
    return "set" if _are_sections(value if isinstance(value, list) else [value]) else repr(value)
