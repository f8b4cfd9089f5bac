"""Run `mixtune.api.command` in a new process, with its output on the caller's streams."""

import codecs
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TextIO

from mixtune import console
from mixtune.api import given
from mixtune.errors import JobFailed, UserError
from mixtune.launch.forkserver import library_defaults

REQUEST, OUTCOME = "request.json", "outcome.json"
_ERRORS = {"refused": UserError, "interrupted": KeyboardInterrupt}


def call(request: dict[str, Any], scratch: Path) -> Any:
    try:
        (scratch / REQUEST).write_text(json.dumps(request, default=given.plain))
    except TypeError as error:
        raise TypeError(f"overrides: {error}.") from None
    # Pass on sys.path, so that a `_target_` can name anything that the caller can import.
    env = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONIOENCODING": "utf-8"}
    if "ipykernel" in sys.modules or sys.stderr.isatty():
        env[console.WATCHED] = "1"
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    with ExitStack() as stack:
        for end in (out, out_end, err, err_end):
            stack.callback(os.close, end)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mixtune.api.command", str(scratch)],
            stdin=subprocess.PIPE,
            stdout=out_end,
            stderr=err_end,
            pass_fds=(out, err),  # So that it can still print, and so save, if the caller is killed.
            env=library_defaults() | dict(os.environ) | env,
            start_new_session=True,  # An interrupt reaches it once, from here.
        )
        was_interrupted = _relay(stack.enter_context(process), {out: sys.stdout, err: sys.stderr})
    if (scratch / OUTCOME).exists():
        outcome = json.loads((scratch / OUTCOME).read_bytes())
    else:
        outcome = {"kind": "failed", "message": f"the job's process ended with status {process.returncode}."}
    if outcome["kind"] == "done" and not was_interrupted:
        return outcome["value"]
    kind = "interrupted" if was_interrupted else outcome["kind"]
    message = "\n".join([outcome.get("message", ""), *outcome.get("notes", ())]).strip()
    raise _ERRORS.get(kind, JobFailed)(message)


def _relay(process: subprocess.Popen[bytes], streams: dict[int, TextIO]) -> bool:
    """Copy each pipe to its stream until it ends. Returns whether it passed on an interrupt."""
    was_interrupted = False
    decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in streams}
    while True:
        try:
            has_ended = process.poll() is not None
            if not (ready := wait(list(streams), 0 if has_ended else 0.1)) and has_ended:
                return was_interrupted
            for pipe in (pipe for pipe in streams if pipe in ready):
                text = decoders[pipe].decode(os.read(pipe, 2**16))
                streams[pipe].write(console.encodable(text, streams[pipe]))
                streams[pipe].flush()
        except KeyboardInterrupt:
            was_interrupted = True
            process.send_signal(signal.SIGTERM)
