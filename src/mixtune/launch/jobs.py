"""Carry a job to another process, and its result or failure back, as JSON.

A job is a dataclass, whose annotations say how to rebuild it.
"""

import dataclasses
import json
import pkgutil
import time
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from mixtune.config import keys
from mixtune.errors import Interrupted, JobFailed, UserError, explain, is_expected

Outcome = dict[str, Any]
FILE = "job.json"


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


def capture(target: str, payload: Any) -> Outcome:
    """Call `target` ("module:function") with `payload`."""
    try:
        return {"kind": "done", "value": call(target, payload)}
    except BaseException as error:
        return of_error(error)


def store(folder: Path, target: str, job: Any) -> None:
    (folder / FILE).write_text(json.dumps({"target": target, "payload": encode(job)}))


def capture_stored(folder: Path) -> Outcome:
    stored = json.loads((folder / FILE).read_bytes())
    return capture(stored["target"], stored["payload"])


def of_error(error: BaseException) -> Outcome:
    if isinstance(error, UserError):
        kind = "refused"
    elif isinstance(error, KeyboardInterrupt):
        kind = "interrupted"
    else:
        kind = "failed" if is_expected(error) else "crashed"
    return {"kind": kind, "message": explain(error), "time": time.time()}


def raise_first_failure(outcomes: Mapping[int, Outcome]) -> None:
    """Of these ranks, if any failed. It breaks the others' collectives, so their failures say less."""
    if failed := [rank for rank, outcome in outcomes.items() if outcome["kind"] != "done"]:
        first = min(failed, key=lambda rank: outcomes[rank]["time"])
        raise_failure(outcomes[first], first)


def raise_failure(outcome: Outcome, rank: int) -> NoReturn:
    if outcome["kind"] == "crashed":
        raise JobFailed(f"rank {rank} crashed:\n{outcome['message']}")
    kinds = {"refused": UserError, "interrupted": Interrupted, "failed": JobFailed}
    raise kinds[outcome["kind"]](outcome["message"])
