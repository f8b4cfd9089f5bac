"""What follows from the sources' labels: a classifier's heads, or which sources hold preferences."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from mixtune.config.objective import Format, ObjectiveConfig
from mixtune.config.sources import Mixture
from mixtune.data import form as forms
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError

Sources = Mapping[str, PreparedSource]
_DECIMAL = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?")
_MAX_DECIMALS = 11  # Half stars, or tenths from 0 to 1.


@dataclass(frozen=True)
class Head:
    """One task of a classifier."""

    name: str
    classes: tuple[str, ...]
    sources: tuple[str, ...]
    places: tuple[int, ...]  # The indices of those sources in the mixture.


def heads(examples: Format, mixture: Mixture, sources: Sources) -> tuple[Head, ...]:
    """Sources share a head if they name the same one, or else if they have the same labels."""
    if examples is not Format.CLASSES:
        return ()
    members: dict[str, list[str]] = {}
    classes: dict[str, set[str]] = {}
    # Sources that name a head or have several labels go first, so that the others can join them.
    order = sorted(sources, key=lambda name: (not mixture.sources[name].head, len(sources[name].labels) < 2))
    for name in order:
        labels = set(sources[name].labels)
        is_single = len(labels) == 1
        alike = (head for head, known in classes.items() if labels == known or (is_single and labels < known))
        head = mixture.sources[name].head or next(alike, "")
        if not head and (head := name) in members:
            raise UserError(
                f"source '{name}' has other labels than the head of that name. Set "
                f"mixture.sources.{name}.head."
            )
        members.setdefault(head, []).append(name)
        classes.setdefault(head, set()).update(labels)
    tasks = [
        Head(name, _in_order(classes[name]), tuple(names), tuple(map(list(sources).index, names)))
        for name, names in members.items()
    ]
    return tuple(sorted(tasks, key=lambda head: min(head.places)))


def _in_order(classes: set[str]) -> tuple[str, ...]:
    numbers = all(name.removeprefix("-").isdecimal() for name in classes)
    return tuple(sorted(classes, key=lambda name: (int(name) if numbers else 0, name)))


def check_source(examples: Format, name: str, labels: Mapping[str, int]) -> None:
    if examples.has_preferences and forms.PLAIN in labels and len(labels) > 1:
        plain = labels[forms.PLAIN]
        raise UserError(
            f"source '{name}' has {sum(labels.values()) - plain:,} example(s) with a preference and "
            f"{plain:,} without. Mend those, or make two sources of it with filter."
        )


def check(objective: ObjectiveConfig, mixture: Mixture, sources: Sources) -> None:
    kinds = {label for source in sources.values() for label in source.labels}
    if objective.examples.has_preferences and kinds <= {forms.PLAIN}:
        verdicts = ", or a 'label' of true or false" if objective.examples is Format.VERDICTS else ""
        raise UserError(
            f"objective={objective.kind} needs a source with 'chosen' and 'rejected'{verdicts}. These suit "
            f"{Format.CHATS.objectives}."
        )
    for name, source in sources.items():
        if mixture.sources[name].teacher and source.labels.keys() - {forms.PLAIN}:
            raise UserError(f"source '{name}' has preferences, so it can have no teacher. Remove that key.")
    for head in heads(objective.examples, mixture, sources):
        key = f"mixture.sources.{head.sources[0]}"
        if len(head.classes) < 2:
            raise UserError(
                f"every record of source '{head.sources[0]}' has the label {head.classes[0]!r}, so there is "
                f"nothing to tell apart. Check {key}.label, or give it the `head` of another source."
            )
        if all(mixture.sources[name].weight == 0 for name in head.sources):
            raise UserError(
                f"source '{head.sources[0]}' is only evaluated, and no trained source has its labels. "
                f"Map them with {key}.values, or give it the `head` of another source."
            )
        if len(scores := [name for name in head.classes if _DECIMAL.fullmatch(name)]) > _MAX_DECIMALS:
            raise UserError(
                f"source '{head.sources[0]}' has {len(scores):,} labels such as {scores[0]}, which are "
                "scores and not classes, and mixtune has no regression. Make classes of them with "
                f"{key}.transform or .values."
            )
        spellings: dict[str, str] = {}
        for label in head.classes:
            normalised = " ".join(label.casefold().split()).removesuffix(".0")
            if (other := spellings.setdefault(normalised, label)) != label:
                raise UserError(
                    f"source '{head.sources[0]}' has the labels {other!r} and {label!r}, which look like one "
                    f"class. Mend the file, or map them with {key}.values."
                )
