"""Which keys tell one run from another, and how to name a run by them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mixtune.config import keys
from mixtune.config.keys import Affects
from mixtune.config.overrides import OF_A_STAGE, unescaped
from mixtune.config.parts import Part
from mixtune.config.schema import Config
from mixtune.runs.text import as_text


class Setting(NamedTuple):
    value: Any
    is_default: bool
    affects: Affects


def is_bookkeeping(key: str) -> bool:
    section = re.split(r"[./]", key)[0]
    field = Config.__dataclass_fields__.get(section)
    return keys.rules(field).affects is Affects.NOTHING if field else section == "hydra"


def settings(config: Config) -> dict[str, Setting]:
    """Every key that bears on the run itself."""
    by_key = {}
    for key, field, value, owner, affects in keys.entries(config):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if affects is Affects.NOTHING or any(isinstance(item, keys.Section) for item in items):
            continue
        if key == "train.eval_every" and config.train.tracks_best_step:
            affects = Affects.TRAINING
        value = keys.comparable(field, value)
        is_default = value == keys.default(field)
        if isinstance(owner, Part) and field.name == "kind":
            is_default = owner.is_default
        by_key[key] = Setting(value, is_default, affects)
    return by_key


def parse_overrides(arguments: Iterable[str]) -> dict[str, str]:
    """The `key=value` words of a command."""
    pairs = (argument.partition("=") for argument in arguments if not argument.startswith(("-", "/")))
    return {unescaped(key.lstrip("+")): value for key, equals, value in pairs if equals}


def short_key(key: str) -> str:
    return key.removeprefix(OF_A_STAGE).removeprefix("mixture.sources.").removesuffix(".kind")


def short_value(value: Any) -> str:
    text = as_text(value)
    # A sweeper's draws have 17 digits.
    return f"{float(text):.4g}" if re.fullmatch(r"-?\d+\.\d{9,}(e-?\d+)?", text) else text


def label(values: Mapping[str, Any]) -> str:
    return " ".join(f"{short_key(key)}={short_value(value)}" for key, value in values.items())
