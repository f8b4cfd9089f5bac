"""Carry a function's result or failure from one process to another, as JSON."""

import time
from typing import Any, NoReturn

from mixtune.errors import Interrupted, JobFailed, UserError, explain, is_expected
from mixtune.launch import jobs

Outcome = dict[str, Any]


def capture(target: str, payload: Any) -> Outcome:
    """Call `target` ("module:function") with `payload`."""
    try:
        return {"kind": "done", "value": jobs.call(target, payload)}
    except BaseException as error:
        return of_error(error)


def of_error(error: BaseException) -> Outcome:
    if isinstance(error, UserError):
        kind = "refused"
    elif isinstance(error, KeyboardInterrupt):
        kind = "interrupted"
    else:
        kind = "failed" if is_expected(error) else "crashed"
    return {"kind": kind, "message": explain(error), "time": time.time()}


def raise_failure(outcome: Outcome, rank: int) -> NoReturn:
    if outcome["kind"] == "crashed":
        raise JobFailed(f"rank {rank} crashed:\n{outcome['message']}")
    kinds = {"refused": UserError, "interrupted": Interrupted, "failed": JobFailed}
    raise kinds[outcome["kind"]](outcome["message"])
