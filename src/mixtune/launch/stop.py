"""Ctrl-C and SIGTERM: normally an exception, but a request that a loop can honour at a safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mixtune.errors import Interrupted

requested = threading.Event()
_deferring = False


def _handle(number: int, frame: object) -> None:
    requested.set()
    if not _deferring:
        raise Interrupted(signal.Signals(number).name)


def install(*further: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, *further):
        signal.signal(number, _handle)


@contextmanager
def deferred(deferring: bool = True) -> Iterator[None]:
    """Within this block a signal only sets `requested`. With False, it raises again."""
    global _deferring
    outer, _deferring = _deferring, deferring
    try:
        yield
    finally:
        _deferring = outer


@contextmanager
def block_signals() -> Iterator[None]:
    """A signal that would raise within this block does so at its end."""
    before = requested.is_set()
    with deferred():
        yield
    if requested.is_set() and not (before or _deferring):
        raise Interrupted()
