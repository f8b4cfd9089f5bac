"""Ctrl-C and SIGTERM: normally an exception, but a request that a loop can honour at a safe point."""

import functools
import os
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
    let_forks_end()


@functools.cache
def let_forks_end() -> None:
    """A library's pool, or a user's code, ends its forks with SIGTERM and then waits for them. With an
    inherited handler they would defer it, or miss it as they begin to wait for a lock."""
    # Python drops a signal that reaches a fork before it runs, so that one is held back.
    block, unblock = (
        functools.partial(signal.pthread_sigmask, how, [signal.SIGTERM])
        for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
    )

    def in_fork() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_fork)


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
