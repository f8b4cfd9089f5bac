"""Carry a job, which is a dataclass, to another process as JSON. Its annotations say how to rebuild it."""

import dataclasses
import pkgutil
import typing
from pathlib import Path
from typing import Any

from mixtune.config import keys


def encode(job: Any) -> Any:
    if hasattr(job, "to_dict"):
        return job.to_dict()
    if dataclasses.is_dataclass(job):
        return {field.name: encode(getattr(job, field.name)) for field in dataclasses.fields(job)}
    if isinstance(job, dict):
        return {name: encode(value) for name, value in job.items()}
    if isinstance(job, list | tuple):
        return [encode(value) for value in job]
    return str(job) if isinstance(job, Path) else job


def decode(annotation: Any, values: Any) -> Any:
    kind = keys.without_none(annotation)
    if values is None or not isinstance(kind, type):
        return values
    if hasattr(kind, "from_dict"):
        return kind.from_dict(values)
    if keys.is_section(kind):
        return keys.build(kind, values)
    if dataclasses.is_dataclass(kind):
        fields = typing.get_type_hints(kind)
        return kind(**{name: decode(fields[name], value) for name, value in values.items()})
    return Path(values) if kind is Path else values


def call(target: str, encoded: Any) -> Any:
    """Call `target` ("module:function") with the job that its parameter `job` is annotated as."""
    function = pkgutil.resolve_name(target)
    return function(decode(getattr(function, "__annotations__", {}).get("job"), encoded))
