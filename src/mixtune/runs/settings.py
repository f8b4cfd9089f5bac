"""Which keys tell one run from another, and how to name a run by them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mixtune.config import keys
from mixtune.config.overrides import unescaped
from mixtune.config.schema import Config
from mixtune.runs.text import as_text

_BOOKKEEPING = ("cache_dir", "tracking", "report", "export", "search", "hydra")
_PLUMBING = ("tokenization", "launcher")
# These and every path may change while a folder's work goes on, yet two jobs that differ in one can find
# different things.
_MAY_ALTER = (
    *("model.trust_remote_code", "inference.model", "inference.engine", "inference.vllm"),
    *("inference.image", "inference.environment", "inference.endpoint_url"),
    "inference.instance_type",  # It decides the image and the precision.
)


class Setting(NamedTuple):
    value: Any
    is_default: bool
    is_free: bool  # It can change how fast a run is, but not what it finds.
    may_change: bool  # When a run is continued. Version 1 of a sweep took all of these for free.


def is_bookkeeping(key: str) -> bool:
    return re.split(r"[./]", key)[0] in _BOOKKEEPING


def settings(config: Config) -> dict[str, Setting]:
    """Every key that bears on the run itself."""
    found = {}
    for key, field, value in keys.entries(config):
        items = (
            list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
        )
        if not is_bookkeeping(key) and not any(isinstance(item, keys.Section) for item in items):
            rules, value = keys.rules(field), keys.comparable(field, value)
            # A continued run may find its data at a new path, but two runs on two paths differ.
            may_change = (rules.free and field.name != "path") or key.partition(".")[0] in _PLUMBING
            is_free = may_change and not rules.path and key not in _MAY_ALTER
            is_free = is_free and not (config.train.judges and key == "train.eval_every")
            found[key] = Setting(value, value == keys.default(field), is_free, may_change)
    return found


def parse_overrides(arguments: Iterable[str]) -> dict[str, str]:
    """The `key=value` words of a command."""
    pairs = (argument.partition("=") for argument in arguments if not argument.startswith(("-", "/")))
    return {unescaped(key.lstrip("+")): value for key, equals, value in pairs if equals}


def short_key(key: str) -> str:
    return key.removeprefix("mixture.sources.").removesuffix(".kind")


def short_value(value: Any) -> str:
    text = as_text(value)
    # A sweeper's draws have 17 digits.
    return f"{float(text):.4g}" if re.fullmatch(r"-?\d+\.\d{9,}(e-?\d+)?", text) else text


def label(values: Mapping[str, Any]) -> str:
    return " ".join(f"{short_key(key)}={short_value(value)}" for key, value in values.items())
