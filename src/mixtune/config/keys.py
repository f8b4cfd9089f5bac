"""Declare config keys, and turn plain values into checked dataclasses."""

import contextlib
import copy
import dataclasses
import enum
import math
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin

from mixtune.errors import UserError, suggest


class Affects(enum.Enum):
    """What a key can change. A key that does not say is like its section."""

    TRAINING = enum.auto()  # The trained model. It is fixed once a training has begun.
    OUTPUTS = enum.auto()  # An inference's outputs. It is fixed once that has any.
    # Where the work is done, or where its input is read from. It may change when a run is resumed, as the
    # content is checked instead. It does tell the runs of a sweep apart.
    SETUP = enum.auto()
    SPEED = enum.auto()  # Runs that differ only in such keys are the same run.
    NOTHING = enum.auto()  # Bookkeeping, which all runs of a sweep share.


@dataclasses.dataclass(frozen=True)
class Rules:
    help: str
    choices: Sequence[Any] = ()
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None
    used_by: Sequence[str] = ()  # The group's options that read this key; all of them if empty.
    affects: Affects | None = None
    ending: bool = False  # It affects only the rest of a run and its end, so `train.extend` may change it.
    path: bool = False  # Made absolute, unless it is a URL.
    unset_like: Any = None  # A value that compares equal to unset, because earlier runs recorded it so.
    # mixtune fills it in if it is left unset, before any code reads it. So its type need not allow None.
    chosen: bool = False
    was: Any = None  # The default of such a key in a run folder of version 1.


def key(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field: its default, its line in the reference, and the `Rules` for its value."""
    return section_key(lambda: copy.deepcopy(default), help, **rules)


def section_key(make_default: Callable[[], Any], help: str, **rules: Any) -> Any:
    return dataclasses.field(default_factory=make_default, metadata={"rules": Rules(help, **rules)})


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

    @classmethod
    def variants(cls) -> dict[str, type["Section"]]:
        """By name, the classes that may stand for this section. See `parts.Part`."""
        return {"": cls}

    @classmethod
    def variant_for(cls, values: dict[str, Any], where: str) -> tuple[type["Section"], dict[str, Any]]:
        """The one of `variants` that `values` are for, and the values that it takes."""
        return cls, values


def stated(section: Section) -> dict[str, Any]:
    """The keys that differ from their defaults."""
    defaults = vars(type(section)())
    return {name: value for name, value in vars(section).items() if value != defaults[name]}


class UnknownKey(UserError):
    """`compose` adds advice, for which it needs the whole schema."""

    def __init__(self, schema: type[Section], where: str, name: str) -> None:
        super().__init__(f"unknown key '{join(where, name)}'.")
        self.where, self.name, self.nearby = where, name, [dotted for dotted, _ in declared(schema, where)]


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


def fields_of(schema: type[Section]) -> dict[str, dataclasses.Field[Any]]:
    """Those of all of its variants."""
    fields: dict[str, dataclasses.Field[Any]] = {}
    for variant in schema.variants().values():
        fields |= {field.name: field for field in dataclasses.fields(variant) if field.name not in fields}
    return fields


def build(schema: type[S], values: Any, where: str = "") -> S:
    """Check plain `values` against `schema`. Omitted keys take their defaults."""
    if not isinstance(values, dict):
        raise UserError(f"{where} must be a mapping of keys to values, not {values!r}.")
    variant, values = schema.variant_for(values, where)
    fields = {field.name: field for field in dataclasses.fields(variant)}
    for name in values:
        if name not in fields:
            raise UnknownKey(schema, where, str(name))
    return cast(S, variant(**{name: convert(fields[name], value, where) for name, value in values.items()}))


def convert(field: dataclasses.Field[Any], value: Any, where: str) -> Any:
    return _convert(field.type, value, rules(field), join(where, field.name))


def check(section: Section, where: str = "") -> None:
    """Run every section's own `check`, outermost first."""
    section.check(where)
    for entry in entries(section, where):
        if isinstance(entry.value, Section):
            entry.value.check(entry.key)


class Entry(NamedTuple):
    key: str  # Dotted.
    field: dataclasses.Field[Any]
    value: Any
    owner: Section
    affects: Affects


def entries(section: Section, where: str = "", affects: Affects = Affects.TRAINING) -> Iterator[Entry]:
    """Every key in `section`, each nested section before its own keys."""
    for field in dataclasses.fields(section):
        dotted, value = join(where, field.name), getattr(section, field.name)
        effect = rules(field).affects or affects
        yield Entry(dotted, field, value, section, effect)
        if isinstance(value, Section):
            yield from entries(value, dotted, effect)
        elif isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, Section):
                    yield Entry(join(dotted, name), field, item, section, effect)
                    yield from entries(item, join(dotted, name), effect)


def declared(schema: type[Section], where: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Every leaf key of `schema`, with `<name>` standing for a name of the user's."""
    for field in fields_of(schema).values():
        annotation = without_none(field.type)
        if is_section(annotation):
            yield from declared(annotation, join(where, field.name))
        elif get_origin(annotation) is dict and is_section(get_args(annotation)[1]):
            yield from declared(get_args(annotation)[1], join(where, f"{field.name}.<name>"))
        else:
            yield join(where, field.name), field


def annotation_of(schema: type[Section], dotted: str) -> Any:
    """The type of the key `dotted`, which is refused if `schema` has no such key."""
    annotation: Any = schema
    where = ""
    for name in dotted.split("."):
        if get_origin(annotation) is list and is_section(get_args(annotation)[0]) and not name.isdigit():
            (annotation,) = get_args(annotation)  # One section stands for a list of one.
        if is_section(annotation):
            fields = fields_of(annotation)
            if name not in fields:
                raise UnknownKey(annotation, where, name)
            annotation = without_none(fields[name].type)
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
    return _apply_rules(rule, _scalar(annotation, value, where), where)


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


def _apply_rules(rule: Rules, value: Any, where: str) -> Any:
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
