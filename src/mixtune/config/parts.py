"""Config groups whose options declare themselves: objectives, samplers, backends, launchers and targets.

A group is a direct subclass of `Part`, with the keys that all of its options share. An option is a folder in
the group's `package`, whose `__init__.py` defines one subclass of the group with the option's own keys and
needs. That file is read for `--help`, so it imports no heavy library.
"""

import dataclasses
import functools
import importlib
import pkgutil
from typing import Any, ClassVar, Self

from mixtune import console
from mixtune.config import keys
from mixtune.errors import UserError, suggest


@dataclasses.dataclass
class Part(keys.Section):
    package: ClassVar[str]
    is_default: ClassVar[bool] = False
    ignores: ClassVar[tuple[str, ...]] = ()  # Shared keys for which this option has no use.

    kind: str = keys.key("", "The option's name, which its YAML file sets.")

    def __post_init__(self) -> None:
        self.kind = type(self).__module__.rpartition(".")[2]

    @classmethod
    def options(cls) -> dict[str, type[Self]]:
        """By name, with the default first."""
        return dict(sorted(discover(cls.package).items(), key=lambda item: not item[1].is_default))

    @classmethod
    def of(cls, kind: str | None = None, **values: Any) -> Self:
        """The option `kind`, or else the default one."""
        return keys.build(cls, values if kind is None else {"kind": kind, **values})

    def with_changes(self, **changes: Any) -> Self:
        """A copy. If `kind` changes, the keys that both options have keep their values."""
        option = self.options()[changes.get("kind", self.kind)]
        shared = {name: value for name, value in vars(self).items() if name in option.__dataclass_fields__}
        return option(**shared | changes)

    def implementation(self, module: str) -> Any:
        """A module in this option's folder."""
        return importlib.import_module(f"{type(self).__module__}.{module}")

    def check_config(self, config: Any) -> None:
        """Refuse keys in other sections of the `Config` that this option cannot work with."""

    def check_environment(self) -> None:
        """Refuse to start where this option cannot run, such as without its extra."""

    @classmethod
    def variants(cls) -> dict[str, type[keys.Section]]:
        return dict(cls.options())

    @classmethod
    def variant_for(cls, values: dict[str, Any], where: str) -> tuple[type[keys.Section], dict[str, Any]]:
        """An option ignores the keys of the others, so that one sweep can span a group."""
        options = cls.options()
        kind = values.get("kind") or next(iter(options))
        if not isinstance(kind, str) or kind not in options:
            raise UserError(f"{keys.join(where, 'kind')} cannot be {kind!r}. {suggest(str(kind), options)}")
        option, fields = options[kind], keys.fields_of(cls)
        used = option.__dataclass_fields__.keys() - set(option.ignores)
        for name in sorted(fields.keys() & values.keys() - used):
            if keys.convert(fields[name], values[name], where) != keys.default(fields[name]):
                option.on_ignored(where, kind, name)
        return option, {name: value for name, value in values.items() if name in used or name not in fields}

    @classmethod
    def on_ignored(cls, where: str, kind: str, name: str) -> None:
        console.notice(f"{where}={kind} ignores {where}.{name}.")


@functools.cache
def discover(package: str) -> dict[str, Any]:
    """By folder, the section that each folder of `package` defines, other than those that it nests."""
    options = {}
    for folder in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if folder.ispkg:
            module = importlib.import_module(f"{package}.{folder.name}")
            sections = filter(keys.is_section, vars(module).values())
            parts = [cls for cls in sections if cls.__module__ == module.__name__]
            parts = [cls for cls in parts if keys.Section not in cls.__bases__]
            if len(parts) != 1:
                raise TypeError(f"{module.__name__} must define one option of its group, not {len(parts)}.")
            options[folder.name] = parts[0]
    return options
