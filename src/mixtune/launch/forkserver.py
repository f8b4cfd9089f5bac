"""Start processes by forking them from a server that has already imported what they need.

multiprocessing's fork server is no use here. There can be only one, its modules are fixed when it starts,
its children keep its environment and streams, and they fail under Hydra's joblib launcher.
"""

import atexit
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from mixtune.errors import JobFailed
from mixtune.launch import serving

MODELS, TRACKING = "models", "tracking"
# Python and the libraries read these as they load, so a server with other values cannot stand in.
_READ_AT_IMPORT = (
    *("PYTHON", "LD_", "MALLOC_", "LANG", "LC_", "TZ", "HOME", "TMPDIR", "XDG_"),
    *("OMP_", "GOMP_", "MKL_", "OPENBLAS_"),
    *("TORCH_", "TORCHDYNAMO_", "HF_", "TRANSFORMERS_"),
)

_servers: dict[str, "Server"] = {}
_lock = threading.Lock()


def read_at_import(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_IMPORT)}


class Child:
    """A server's child, which leads a session of its own. The methods are `subprocess.Popen`'s."""

    def __init__(self, news: Connection) -> None:
        self.news = news  # Carries the process id, then the exit status.
        self.pid = int(news.recv_bytes())
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit status, or None if it still runs after `timeout` seconds."""
        if self.returncode is None and self.news.poll(timeout):
            try:
                self.returncode = int(self.news.recv_bytes())
            except (EOFError, ConnectionError):
                # The server was killed, so nothing would ever report this child's exit.
                self.kill()
                self.returncode = -signal.SIGKILL
        return self.returncode

    def poll(self) -> int | None:
        return self.wait(0)

    def terminate(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        """Kill its whole group, since it may have started helpers of its own."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


class Server:
    def __init__(self, environment: Mapping[str, str], fork: bool = False) -> None:
        """Start a server in a new interpreter or, with `fork`, as a copy of this process."""
        self._settings = read_at_import(environment)
        self._control, theirs = socket.socketpair()
        with theirs:
            if not fork:
                theirs.set_inheritable(True)
                command = serving.command(theirs)
                self.pid = os.posix_spawn(command[0], command, environment, setsid=True)
            elif pid := os.fork():
                self.pid = pid
            else:
                os.setsid()
                for other in (self, *_servers.values()):
                    other._control.close()
                _servers.clear()
                serving.serve(theirs)

    def suits(self, environment: Mapping[str, str]) -> bool:
        """Whether it is alive, and has loaded its modules as a process with `environment` would."""
        with suppress(BlockingIOError, ConnectionError):
            self._control.recv(1, socket.MSG_DONTWAIT)  # It never writes, so this is the end of the stream.
            return False
        return read_at_import(environment) == self._settings

    def preload(self, modules: Sequence[str]) -> None:
        """Have it import `modules`, and do not wait."""
        with suppress(ConnectionError):  # `start` reports a server that has died.
            self._send({"preload": modules}, []).close()

    def start(
        self,
        target: str,
        arguments: Sequence[Any],
        environment: Mapping[str, str],
        descriptors: Sequence[int],
        folder: str | None = None,
    ) -> Child:
        """Call `target` ("module:function") in a new process, which exits with the status that it returns.

        The first three `descriptors` become its standard streams, and the others its last arguments.
        """
        request = {"target": target, "arguments": arguments, "environment": dict(environment)}
        try:
            return Child(self._send(request | {"folder": folder or os.getcwd()}, descriptors))
        except (EOFError, ConnectionError):
            raise JobFailed(
                "the process that imports the libraries died. That often means that memory ran out."
            ) from None

    def _send(self, request: dict[str, Any], descriptors: Sequence[int]) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno(), *descriptors])
        ours.send_bytes(json.dumps(request).encode())
        return ours

    def close(self) -> None:
        self._control.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self.pid, signal.SIGKILL)  # It may be in the middle of a long import.
            os.waitpid(self.pid, 0)


def server(name: str, environment: Mapping[str, str]) -> Server:
    """This process's server of that name. It is replaced if it does not suit `environment`."""
    with _lock:
        if name in _servers and not _servers[name].suits(environment):
            _servers.pop(name).close()
        if name not in _servers:
            _servers[name] = Server(environment)
        return _servers[name]


def fork_servers() -> None:
    """Start the servers as copies of this process, which spares each the imports made so far.

    Call it before any work: they wait, idle, and all their children get the state of this moment.
    """
    with suppress(OSError):
        # A copy would inherit the locks that other threads hold. Without it, `server` starts a new one.
        if len(os.listdir("/proc/self/task")) == 1 and not _servers:
            sys.stdout.flush()
            for name in (MODELS, TRACKING):
                _servers[name] = Server(os.environ, fork=True)


@atexit.register
def _close_all() -> None:
    while _servers:
        _servers.popitem()[1].close()


def library_defaults() -> dict[str, str]:
    """Variables that libraries read as they load, so they must be set before torch is imported."""
    defaults = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
    # torch would send some uncompiled matmuls to Triton, which fails on a machine without a C compiler.
    defaults["TORCH_DISABLE_NATIVE_JIT"] = "1"
    if "OMP_WAIT_POLICY" not in os.environ:
        # An idle OpenMP thread spins 300,000 times, for milliseconds, before it sleeps. Beside any other busy
        # process it then keeps the thread that it waits for off the CPU, and a step takes 25 times as long.
        # This still bridges the gap between two operations; benchmarks/contention.py measures both cases.
        defaults["GOMP_SPINCOUNT"] = "3000"
    return defaults
