"""llama.cpp's programs. Its server runs a GGUF file on loopback, for as long as it is needed."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mixtune.errors import JobFailed, UserError

SERVER, QUANTIZE, CONVERTER = "llama-server", "llama-quantize", "convert_hf_to_gguf.py"
# Its own defaults sample from the 40 likeliest tokens, and leave out the unlikely ones.
PLAIN_SAMPLING = {"top_k": 0, "min_p": 0, "repeat_penalty": 1}
# The program is killed when its input closes, and so does not outlive this process, even under kill -9.
_TIED = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@"'


def find(program: str) -> str | None:
    """`make` installs them in the environment's own llama.cpp/."""
    return shutil.which(program) or shutil.which(program, path=Path(sys.prefix, "llama.cpp", "bin"))


def require(program: str, needed_by: str) -> str:
    if path := find(program):
        return path
    how = "Install llama.cpp, as from conda-forge or Homebrew."
    if program == CONVERTER:
        how = "Clone llama.cpp's repository, and add its folder to PATH."
    raise UserError(f"{needed_by} needs llama.cpp's {program}, which is not on PATH. {how}")


@contextmanager
def _started(command: Sequence[str], **variables: str) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    # It takes any option from such variables, among them where to listen.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            ["sh", "-c", _TIED, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=inherited | variables | {"GGML_NO_BACKTRACE": "1"},
            start_new_session=True,
        ) as process,
    ):
        yield process, log


def _failure(what: str, log: IO[bytes]) -> JobFailed:
    log.seek(0)
    lines = [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    return JobFailed("\n  ".join([f"{what}:", *(line[:300] for line in lines[-6:])]))


def call(what: str, command: Sequence[str]) -> None:
    with _started(command) as (process, log):
        if process.wait():
            raise _failure(f"{what} failed", log)


class Server:
    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self.key = f"http://127.0.0.1:{self.port}", secrets.token_hex(16)

    def open(self, path: str, **request: Any) -> IO[bytes]:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        body = json.dumps(request).encode() if request else None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(urllib.request.Request(self.url + path, body, headers))
        except urllib.error.HTTPError as error:
            raise JobFailed(f"{SERVER} answered: {error.read(500).decode(errors='replace')}") from None

    def ask(self, path: str, **request: Any) -> Any:
        with self.open(path, **request) as answer:
            return json.load(answer)


@contextmanager
def served(file: str | Path, context: int | None = None) -> Iterator[Server]:
    """Without `context`, llama.cpp takes the model's, or as much of it as fits."""
    server = Server()
    command = [require(SERVER, "running a GGUF file"), "--model", str(file), "--alias", "model", "--offline"]
    command += ["--host", "127.0.0.1", "--port", str(server.port), "--jinja"]
    command += ["--ctx-size", str(context), "--parallel", "1"] if context else []
    with _started(command, LLAMA_API_KEY=server.key) as (process, log):
        while process.poll() is None:
            with suppress(OSError, JobFailed):  # It does not listen yet, or is loading.
                server.ask("/health")
                break
            time.sleep(0.05)
        else:
            raise _failure(f"{SERVER} could not load {file}", log)
        yield server
