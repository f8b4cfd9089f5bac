"""The failures that mixtune reports in a few lines, without a traceback."""

import difflib
import errno
import traceback
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the config or the data. The message names where it is and how to fix it."""


class JobFailed(RuntimeError):
    """The input was acceptable but the job was not done: a non-finite loss, a dead rank, owed ids."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the job. It can be continued."""


def is_expected(error: BaseException) -> bool:
    """Whether its message says all. A full disk or a denied file is no fault in our code either."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
    return isinstance(error, UserError | JobFailed | KeyboardInterrupt)


def explain(error: BaseException) -> str:
    """What the user is told of `error`."""
    return str(error) if is_expected(error) else "".join(traceback.format_exception(error)).rstrip()


def suggest(wrong: str, right: Iterable[str]) -> str:
    """A sentence naming the nearest right value, or else all of them."""
    options = list(right)
    by_folded = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(wrong.lower(), by_folded, n=1)
    if nearest:
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(options)}." if options else ""
