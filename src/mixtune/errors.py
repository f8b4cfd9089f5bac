"""The failures that mixtune reports in a few lines, without a traceback."""

import difflib
import errno
import traceback
from collections.abc import Iterable

# Installed with mixtune, but imported only where they are used, so that an image may leave them out.
_NEEDED_FOR = {
    "aiohttp": ("aiohttp", "inference=server and http(s) sources"),
    "chardet": ("chardet", "files that are not ASCII"),
    "datasets": ("datasets", "hub sources"),
    "loky": ("loky", "tokenization=processes"),
    "mlflow": ("mlflow", "tracking=mlflow"),
    "openpyxl": ("openpyxl", "Excel workbooks"),
    "scipy": ("scipy", "reports and task=search"),
}


class UserError(ValueError):
    """A mistake in the config or the data. The message names where it is and how to fix it."""


class Altered(UserError):
    """A folder holds work that the command would alter. `changes` has a line for each cause."""

    def __init__(self, what: str, changes: list[str], advice: str, is_training: bool = True) -> None:
        super().__init__(f"{what} that this command would alter:\n  " + "\n  ".join(changes) + f"\n{advice}")
        self.changes, self.is_training = changes, is_training


class JobFailed(RuntimeError):
    """The input was acceptable but the job was not done: a non-finite loss, a dead rank, pending ids."""


class LostSight(JobFailed):
    """A job on a machine that is paid for may still be running. The same command attaches to it."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the job. It can be continued."""


def is_expected(error: BaseException) -> bool:
    """Whether the message is enough, without a traceback. That includes a full disk or a denied file."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
    return isinstance(error, UserError | JobFailed | KeyboardInterrupt)


def missing_library(error: BaseException) -> str | None:
    """The install advice, if `error` is a missing optional library."""
    if not isinstance(error, ModuleNotFoundError) or error.name not in _NEEDED_FOR:
        return None
    package, use = _NEEDED_FOR[error.name]
    return f"{package} is needed for {use}, and is not installed. Run: pip install {package}"


def explain(error: BaseException) -> str:
    """The message that the user sees for `error`."""
    if advice := missing_library(error):
        return advice
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and error.filename:
        return f"cannot write {error.filename}: {error.strerror}. Free some space there, and run it again."
    return str(error) if is_expected(error) else "".join(traceback.format_exception(error)).rstrip()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def suggest(wrong: str, right: Iterable[str]) -> str:
    """A sentence naming the nearest right value, or else all of them."""
    options = list(right)
    by_folded = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(wrong.lower(), by_folded, n=1)
    if nearest:
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(options)}." if options else ""
