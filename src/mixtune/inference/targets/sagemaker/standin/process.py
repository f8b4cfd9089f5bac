"""The stand-in's side of a container: start its process, post to it, and end it."""

import contextlib
import http.client
import math
import os
import subprocess
import time
from pathlib import Path
from typing import Any


class RequestFailed(Exception):
    pass


class Container:
    """One unpacked archive, served by a process of its own."""

    def __init__(self, folder: Path, environment: dict[str, str], python: str) -> None:
        port_file, log_file = folder / "port", folder / "log"
        script = Path(__file__).with_name("container.py")
        with log_file.open("wb") as log:
            self._process = subprocess.Popen(
                [python, "-I", script, folder / "model", port_file],
                env={**os.environ, "HF_HUB_OFFLINE": "1", **environment},
                stdin=subprocess.PIPE,  # It ends when this closes.
                stdout=log,
                stderr=log,
                cwd=folder,
            )
        while not port_file.exists():
            if self._process.poll() is not None:
                self.close()
                raise RequestFailed(f"the container did not start: {log_file.read_text()[-600:]}")
            time.sleep(0.05)
        self._port = int(port_file.read_text())

    def invoke(self, body: bytes, headers: dict[str, str], timeout: float) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout)) as connection:
            connection.request("POST", "/invocations", body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def server_of(definition: dict[str, Any]) -> tuple[str, float]:
    """Which server a model's variables are meant for, and the seconds after which it drops a request."""
    variables = definition.get("Environment", {})
    if "SAGEMAKER_PROGRAM" in variables:
        return "handler", float(variables.get("SAGEMAKER_MODEL_SERVER_TIMEOUT", 60))
    has_options = any(name.startswith("OPTION_") for name in variables)
    if "djl-inference" in definition.get("Image", "") or has_options:
        return "lmi", float(variables.get("OPTION_PREDICT_TIMEOUT", 120))
    return "vllm" if "SM_VLLM_MODEL" in variables else "tgi", math.inf
