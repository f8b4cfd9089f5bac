"""Keys that mixtune chooses when they are left unset. `planning/settings.py` has the rules of training's."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from mixtune.config import keys

S = TypeVar("S", bound=keys.Section)


class Choice(NamedTuple):
    value: Any
    reason: str


Choices = dict[str, Choice]  # By dotted key.


def _chosen_keys(section: keys.Section) -> list[keys.Entry]:
    return [entry for entry in keys.entries(section) if keys.rules(entry.field).chosen]


def values(section: keys.Section) -> dict[str, Any]:
    """By dotted key; None where it is still unset."""
    return {entry.key: entry.value for entry in _chosen_keys(section)}


def filled(section: S, given: Mapping[str, Any]) -> S:
    """A copy, in which each unset key has its value in `given`."""
    section = copy.deepcopy(section)
    for entry in _chosen_keys(section):
        if entry.value is None:
            setattr(entry.owner, entry.field.name, given.get(entry.key))
    return section


def applied(section: S, choices: Choices) -> S:
    return filled(section, {dotted: choice.value for dotted, choice in choices.items()})


def with_fixed_defaults(section: S) -> S:
    """A copy, in which each unset key has the value that it stood for in a run folder of version 1."""
    return filled(section, {entry.key: keys.rules(entry.field).was for entry in _chosen_keys(section)})


def without_fixed_defaults(section: S) -> S:
    """Version 1 left a default out of its digests, and a key that is unset is left out of them now."""
    section = copy.deepcopy(section)
    for entry in _chosen_keys(section):
        if entry.value == keys.rules(entry.field).was:
            setattr(entry.owner, entry.field.name, None)
    return section


def to_dict(choices: Choices) -> dict[str, dict[str, Any]]:
    return {dotted: choice._asdict() for dotted, choice in choices.items()}
