"""The job's end of the pipe to `worker.py`, which is started again if it dies or hangs."""

import atexit
import json
import os
import select
import threading
from typing import Any

from mixtune.errors import JobFailed
from mixtune.launch import forkserver


class _Process:
    """The process of `worker.py`. It gets no Ctrl-C, so that it can log one, and exits when stdin closes."""

    def __init__(self) -> None:
        (their_input, requests), (replies, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        with open(their_input, "rb"), open(their_output, "wb"), open(os.devnull, "wb") as nothing:
            server = forkserver.server(forkserver.TRACKING, os.environ)
            streams = [their_input, their_output, nothing.fileno()]
            self.child = server.start("mixtune.tracking.worker:main", [], os.environ, streams)


class _Connection:
    """All jobs of a command share one process, so MLflow is imported once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: _Process | None = None

    def ask(self, request: dict[str, Any], timeout: float | None) -> dict[str, Any]:
        with self._lock:
            # Keep it only after a complete exchange, so that a late reply cannot answer the next request.
            process, self._process = self._process, None
            try:
                if process is None or process.child.poll() is not None:
                    process = _Process()
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
                answered, _, _ = select.select([process.stdout], [], [], timeout)
                line = process.stdout.readline() if answered else b""
            except (OSError, JobFailed) as error:
                return {"error": f"the tracking process failed: {error}"}
            if not line:
                process.child.kill()
                return {"error": "the tracking process died" if answered else f"no answer in {timeout} s"}
            self._process = process
            return json.loads(line)

    def close(self) -> None:
        if self._process:
            self._process.stdin.close()
            self._process.child.wait(2)
            self._process.stdout.close()


to_worker = _Connection()
atexit.register(to_worker.close)
