"""The process that talks to the trackers: one JSON request a line in, one JSON reply a line out.

In a process of its own, MLflow's imports, logging, global state and hangs cannot reach the job.
"""

import contextlib
import gc
import json
import os
import pkgutil
import sys
from typing import Any

import filelock

from mixtune.config.tracking import Tracking
from mixtune.errors import UserError
from mixtune.launch import serving
from mixtune.redaction import redact
from mixtune.runs.folder import RunFolder
from mixtune.tracking import limits

_STATUS = {"finished": "FINISHED", "failed": "FAILED"}
_PERMANENT = ("INVALID_PARAMETER_VALUE", "PERMISSION_DENIED", "UNAUTHENTICATED", "ENDPOINT_NOT_FOUND")
MLFLOW, TENSORBOARD, WANDB = "MLflow", "TensorBoard", "W&B"
_MIRRORS = {MLFLOW: "mirror:Mirror", TENSORBOARD: "boards:TensorBoard", WANDB: "boards:WeightsAndBiases"}
Key = tuple[str, str]


def _key(request: dict[str, Any]) -> Key:
    return request["to"], request["folder"]


def recorded_status(folder: RunFolder) -> str:
    """MLflow's status for a folder in which nothing runs any more."""
    return _STATUS.get(folder.summary()["status"], "KILLED")


def _mirror(request: dict[str, Any], folder: RunFolder) -> Any:
    kind = pkgutil.resolve_name(f"mixtune.tracking.{_MIRRORS[request['to']]}")
    parent = request["parent"] and RunFolder(request["parent"])
    return kind(Tracking(**request["tracking"]), folder, parent, request["name"])


def _answer(request: dict[str, Any], mirrors: dict[Key, Any]) -> dict[str, Any]:
    folder = RunFolder(request["folder"])
    # Only a mirror that is up to date goes back in. After a failure a new one asks what was received.
    mirror = mirrors.pop(_key(request), None)
    try:
        with filelock.FileLock(folder.path / ".tracking.lock"):
            mirror = mirror or _mirror(request, folder)
            mirror.sync(request["status"])
    except Exception as error:
        return {
            "run_id": mirror and mirror.run_id,
            "error": " ".join(redact(str(error) or repr(error)).split())[:300],
            "permanent": isinstance(error, UserError | ImportError)
            or request["to"] != MLFLOW  # Their clients have tried again already.
            or getattr(error, "error_code", None) in _PERMANENT,
        }
    if request["status"] == "RUNNING":
        mirrors[_key(request)] = mirror
    return {"run_id": mirror.run_id}


def main() -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    limits.install()
    serving.set_name("mixtune-mlflow")
    gc.set_threshold(50_000)  # At the default of 700, a fifth of the time to import MLflow goes to this.
    replies = os.dup(1)
    os.dup2(2, 1)  # MLflow prints links.
    mirrors: dict[Key, Any] = {}
    running: dict[Key, dict[str, Any]] = {}
    for line in sys.stdin:
        request = json.loads(line)
        running[_key(request)] = request
        if request["status"] != "RUNNING":
            del running[_key(request)]
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, json.dumps(_answer(request, mirrors)).encode() + b"\n")
    # The job died without reporting, as under `kill -9`. Its runs must not stay RUNNING for ever.
    for request in running.values():
        folder = RunFolder(request["folder"])
        with contextlib.suppress(UserError):  # A new command has taken the folder over.
            with folder.claim():
                status = recorded_status(folder)
            _answer(request | {"status": status}, {})
