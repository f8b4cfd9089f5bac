"""Declare config keys, and turn plain values into checked dataclasses."""

import contextlib
import copy
import dataclasses
import math
import os
import types
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args, get_origin

from mixtune.errors import UserError, suggest


@dataclasses.dataclass(frozen=True)
class Rules:
    help: str
    choices: Sequence[Any] = ()
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None
    used_by: Sequence[str] = ()  # The group's options that read this key; all of them if empty.
    free: bool = False  # It cannot alter a result, so it may change when a run is continued.
    path: bool = False  # Made absolute, unless it is a URL.
    unset_like: Any = None  # A value that compares equal to unset, because earlier runs recorded it so.
    # mixtune fills it in if it is left unset, before any code reads it. So its type need not allow None.
    chosen: bool = False
    was: Any = None  # The default of such a key in a run folder of version 1.


def key(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field: its default, its line in the reference, and the `Rules` for its value."""
    return dataclasses.field(
        default_factory=lambda: copy.deepcopy(default), metadata={"rules": Rules(help, **rules)}
    )


def chosen_key(help: str, was: Any, **rules: Any) -> Any:
    return key(None, help, chosen=True, was=was, **rules)


def rules(field: dataclasses.Field[Any]) -> Rules:
    return field.metadata["rules"]


def default(field: dataclasses.Field[Any]) -> Any:
    assert callable(field.default_factory)
    return field.default_factory()


def comparable(field: dataclasses.Field[Any], value: Any) -> Any:
    """`value` as it counts when two runs are compared."""
    return None if value == rules(field).unset_like else value


@dataclasses.dataclass
class Section:
    def check(self, where: str) -> None:
        """Refuse what no single key's rules can. `where` is this section's dotted key."""


S = TypeVar("S", bound=Section)


def join(where: str, name: object) -> str:
    return f"{where}.{name}" if where else str(name)


def merge(old: Any, new: Any) -> Any:
    """`new` laid over `old`, mapping by mapping."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: merge(old.get(name), value) for name, value in new.items()}


def without_none(annotation: Any) -> Any:
    if isinstance(annotation, types.UnionType):
        (annotation,) = (member for member in get_args(annotation) if member is not types.NoneType)
    return annotation


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def build(schema: type[S], values: Any, where: str = "") -> S:
    """Check plain `values` against `schema`. Omitted keys take their defaults."""
    if not isinstance(values, dict):
        raise UserError(f"{where} must be a mapping of keys to values, not {values!r}.")
    fields = {field.name: field for field in dataclasses.fields(schema)}
    built = {}
    for name, value in values.items():
        if name not in fields:
            raise unknown_key(schema, where, str(name))
        built[name] = _convert(fields[name].type, value, rules(fields[name]), join(where, name))
    return schema(**built)


def check(section: Section, where: str = "") -> None:
    """Run every section's own `check`, outermost first."""
    section.check(where)
    for dotted, _, value in entries(section, where):
        if isinstance(value, Section):
            value.check(dotted)


def entries(section: Section, where: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Every (dotted key, field, value) in `section`, each nested section before its own keys."""
    for field in dataclasses.fields(section):
        dotted, value = join(where, field.name), getattr(section, field.name)
        yield dotted, field, value
        if isinstance(value, Section):
            yield from entries(value, dotted)
        elif isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, Section):
                    yield join(dotted, name), field, item
                    yield from entries(item, join(dotted, name))


def declared(schema: type[Section], where: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Every leaf key of `schema`, with `<name>` standing for a name of the user's."""
    for field in dataclasses.fields(schema):
        annotation = without_none(field.type)
        if is_section(annotation):
            yield from declared(annotation, join(where, field.name))
        elif get_origin(annotation) is dict and is_section(get_args(annotation)[1]):
            yield from declared(get_args(annotation)[1], join(where, f"{field.name}.<name>"))
        else:
            yield join(where, field.name), field


def unknown_key(schema: type[Section], where: str, name: str) -> UserError:
    from mixtune.config import advice

    nearby = [dotted for dotted, _ in declared(schema, where)]
    return UserError(f"unknown key '{join(where, name)}'. {advice.for_key(where, name, nearby)}")


def annotation_of(schema: type[Section], dotted: str) -> Any:
    """The type of the key `dotted`, which is refused if `schema` has no such key."""
    annotation: Any = schema
    where = ""
    for name in dotted.split("."):
        if is_section(annotation):
            fields = {field.name: field.type for field in dataclasses.fields(annotation)}
            if name not in fields:
                raise unknown_key(annotation, where, name)
            annotation = without_none(fields[name])
        elif get_origin(annotation) in (dict, list):
            annotation = without_none(get_args(annotation)[-1])
        elif annotation is not Any:
            raise UserError(f"unknown key '{dotted}': {where} has no keys of its own.")
        where = join(where, name)
    return annotation


def _convert(annotation: Any, value: Any, rule: Rules, where: str) -> Any:
    if annotation is Any or (value is None and (rule.chosen or isinstance(annotation, types.UnionType))):
        return value
    annotation = without_none(annotation)
    if is_section(annotation):
        return build(annotation, value, where)
    if get_origin(annotation) is list:
        # One value stands for a list of one.
        items = value if isinstance(value, list) else [value]
        inner = get_args(annotation)[0]
        return [_convert(inner, item, rule, join(where, index)) for index, item in enumerate(items)]
    if get_origin(annotation) is dict:
        if not isinstance(value, dict):
            raise UserError(f"{where} must be a mapping of keys to values, not {value!r}.")
        inner = get_args(annotation)[1]
        return {str(name): _convert(inner, item, rule, join(where, name)) for name, item in value.items()}
    return _follow(rule, _scalar(annotation, value, where), where)


_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def _scalar(annotation: type, value: Any, where: str) -> Any:
    if annotation is bool:
        if str(value).lower() in _WORDS:
            return _WORDS[str(value).lower()]
    elif annotation is str:
        if isinstance(value, str | int | float):
            return str(value).lower() if isinstance(value, bool) else str(value)
    elif not isinstance(value, bool):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            if math.isfinite(number) and (annotation is float or number.is_integer()):
                return annotation(value if isinstance(value, int) else number)
    hint = " Put it in quotes." if annotation is str and isinstance(value, dict | list) else ""
    shown = "null" if value is None else repr(value)
    raise UserError(f"{where} must be {_NAMES[annotation]}, not {shown}.{hint}")


def _follow(rule: Rules, value: Any, where: str) -> Any:
    if rule.choices and value not in rule.choices:
        raise UserError(f"{where} cannot be {value!r}. {suggest(str(value), map(str, rule.choices))}")
    if rule.minimum is not None and value < rule.minimum:
        raise UserError(f"{where} must be at least {rule.minimum}, not {value}.")
    if rule.above is not None and value <= rule.above:
        raise UserError(f"{where} must be above {rule.above}, not {value}.")
    if rule.maximum is not None and value > rule.maximum:
        raise UserError(f"{where} must be at most {rule.maximum}, not {value}.")
    if rule.path and "://" not in value:
        return os.path.abspath(os.path.expanduser(value))
    return value
