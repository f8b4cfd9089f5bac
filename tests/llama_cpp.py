"""llama.cpp's own server, on loopback."""

import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

# `make test` installs it in the first place, if it finds micromamba.
SERVER = shutil.which("llama-server", path=Path(sys.prefix, "llama.cpp/bin")) or shutil.which("llama-server")
# Its defaults would round the keys and values to fp16.
_EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


@contextmanager
def served(file, *options):
    """Yields the server's address, and a function from a path and a request to its answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, opener = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **request):
        with opener.open(url + path, json.dumps(request).encode() if request else None, 300) as answer:
            return json.load(answer)

    command = [
        SERVER,
        "--model",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
        *_EXACT,
        *options,
    ]
    with open(f"{file}.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while True:
                assert process.poll() is None, Path(log.name).read_text()[-3000:]
                try:
                    ask("/health")
                    break
                except OSError:
                    time.sleep(0.05)
            yield url, ask
        finally:
            process.kill()
