"""Whatever touches a tensor runs in a child process, so that it can be ended and its memory returns."""

import json
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil


class Failed(Exception):
    """The message says all."""


def start(function: Callable[[], Any], log: Path | None = None) -> BaseProcess:
    """Call `function` in a fork, which appends what it prints to `log`."""

    def child() -> None:
        if log:
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            for stream in (1, 2):
                os.dup2(descriptor, stream)
            sys.stdout, sys.stderr = (open(stream, "w", 1, closefd=False) for stream in (1, 2))  # noqa: SIM115
        function()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


def wait(process: BaseProcess, until: Callable[[], bool] = lambda: False) -> None:
    # `join` would also wait for the helpers that it leaves behind.
    while process.is_alive() and not until():
        time.sleep(0.005)


def kill(process: BaseProcess) -> None:
    """With all its descendants, which mixtune puts in sessions of their own."""
    family = []
    with suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
    process.kill()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    # Their GPU memory is free only once they are gone. One that is stuck in the driver never goes.
    deadline = time.monotonic() + 10
    while (process.is_alive() or any(map(_runs, family))) and time.monotonic() < deadline:
        time.sleep(0.01)


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def call(target: str, *arguments: Any, **options: Any) -> Any:
    """The JSON result of "module:function", which is imported and called in a process of its own."""
    with tempfile.NamedTemporaryFile("r") as file:

        def child() -> None:
            sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]  # Saving would import it, slowly.
            try:
                result = {"value": pkgutil.resolve_name(target)(*arguments, **options)}
            except Exception as error:
                traceback.print_exc()
                result = {"error": f"{type(error).__name__}: {error}"}
            Path(file.name).write_text(json.dumps(result))

        wait(process := start(child))
        result = json.loads(file.read() or "{}")
    if "value" not in result:
        raise Failed(f"{target}: {result.get('error', f'it ended with status {process.exitcode}')}")
    return result["value"]
