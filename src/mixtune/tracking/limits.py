"""How long MLflow's client waits for a request, and how often it tries one again."""

import contextlib
import os
from collections.abc import Iterator

_TIMEOUT, _RETRIES = "MLFLOW_HTTP_REQUEST_TIMEOUT", "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
_OURS = {_TIMEOUT, _RETRIES}  # Those that the user has not set.
_SLOWEST_UPLOAD = 1_000_000  # Bytes a second.
_UPLOAD_RETRIES = 2


def _set(timeout: int, retries: int) -> None:
    wanted = {_TIMEOUT: str(timeout), _RETRIES: str(retries)}
    os.environ.update({name: value for name, value in wanted.items() if name in _OURS})


def install() -> None:
    """Call it once, in the process that talks to MLflow."""
    _OURS.difference_update(os.environ)
    _fail_fast()


def _fail_fast() -> None:
    """The tracker retries by itself. MLflow's own retries would hold a request for minutes."""
    _set(timeout=30, retries=0)


@contextlib.contextmanager
def uploading(size: int) -> Iterator[None]:
    """Use a longer timeout and retries, as a server replies to an upload only once it has stored the file."""
    _set(timeout=120 + size // _SLOWEST_UPLOAD, retries=_UPLOAD_RETRIES)
    try:
        yield
    finally:
        _fail_fast()


def upload_seconds(size: int) -> int:
    """What files of `size` bytes may add to a request of the tracker's, with every retry."""
    return (1 + _UPLOAD_RETRIES) * size // _SLOWEST_UPLOAD
