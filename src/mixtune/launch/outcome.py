"""Carry a function's result or failure from one process to another, as JSON."""

import errno
import pkgutil
import time
import traceback
from typing import Any, NoReturn

from mixtune.errors import Interrupted, JobFailed, UserError

Outcome = dict[str, Any]


def capture(target: str, payload: Any) -> Outcome:
    """Call `target` ("module:function") with `payload`."""
    try:
        return {"kind": "done", "value": pkgutil.resolve_name(target)(payload)}
    except BaseException as error:
        return of_error(error)


def of_error(error: BaseException) -> Outcome:
    if isinstance(error, UserError):
        kind, message = "refused", str(error)
    elif isinstance(error, KeyboardInterrupt):
        kind, message = "interrupted", str(error)
    elif isinstance(error, JobFailed) or (isinstance(error, OSError) and error.errno == errno.ENOSPC):
        kind, message = "failed", str(error)
    else:
        kind, message = "crashed", "".join(traceback.format_exception(error)).rstrip()
    return {"kind": kind, "message": message, "time": time.time()}


def raise_failure(outcome: Outcome, rank: int) -> NoReturn:
    if outcome["kind"] == "crashed":
        raise JobFailed(f"rank {rank} crashed:\n{outcome['message']}")
    raise {"refused": UserError, "interrupted": Interrupted, "failed": JobFailed}[outcome["kind"]](
        outcome["message"]
    )
