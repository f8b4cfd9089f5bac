"""Keep the status of a run folder, and of each of its stages, true in summary.json."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from mixtune.config.overrides import public_command
from mixtune.errors import JobFailed, UserError
from mixtune.redaction import redact
from mixtune.runs.folder import RunFolder


@contextmanager
def _recorded(record: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    record({"status": "running", "error": None})
    try:
        yield
    except BaseException as error:
        with suppress(OSError, UserError):  # A full disk must not hide the first error.
            if isinstance(error, KeyboardInterrupt):
                record({"status": "interrupted", "error": None})
            else:
                record({"status": "failed", "error": redact(str(error))})
        raise
    record({"status": "finished", "error": None})


def stage(folder: RunFolder, name: str) -> AbstractContextManager[None]:
    return _recorded(lambda status: folder.update_summary(stages={name: status}))


@contextmanager
def command(folder: RunFolder, words: list[str], owns_folder: bool) -> Iterator[None]:
    """The folder's command and status are those of its owner: its training, if it has one."""
    try:
        if owns_folder:
            folder.update_summary(command=words)
            with _recorded(lambda status: folder.update_summary(**status)):
                yield
        else:
            yield
            # This may have been the last stage that the training's command had left to do.
            stages = folder.summary()["stages"].values()
            if folder.model.exists() and all(entry["status"] == "finished" for entry in stages):
                folder.update_summary(status="finished", error=None)
    except (KeyboardInterrupt, JobFailed) as error:
        error.add_note(f"To continue this run: {shlex.join(public_command(words))}")
        raise
