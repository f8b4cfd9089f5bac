"""The process that talks to MLflow: one JSON request a line in, one JSON reply a line out.

In a process of its own, MLflow's imports, logging, global state and hangs cannot reach the job.
"""

import contextlib
import gc
import json
import os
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


def recorded_status(folder: RunFolder) -> str:
    """MLflow's status for a folder in which nothing runs any more."""
    return _STATUS.get(folder.summary()["status"], "KILLED")


def _answer(request: dict[str, Any], mirrors: dict[str, Any]) -> dict[str, Any]:
    folder = RunFolder(request["folder"])
    # Only a mirror that is up to date goes back in. After a failure a new one asks MLflow what it has.
    mirror = mirrors.pop(request["folder"], None)
    try:
        from mixtune.tracking.mirror import Mirror

        with filelock.FileLock(folder.path / ".tracking.lock"):
            parent = request["parent"] and RunFolder(request["parent"])
            mirror = mirror or Mirror(Tracking(**request["tracking"]), folder, parent, request["name"])
            mirror.sync(request["status"])
    except Exception as error:
        return {
            "run_id": mirror and mirror.run_id,
            "error": " ".join(redact(str(error) or repr(error)).split())[:300],
            "permanent": isinstance(error, UserError | ImportError)
            or getattr(error, "error_code", None) in _PERMANENT,
        }
    if request["status"] == "RUNNING":
        mirrors[request["folder"]] = mirror
    return {"run_id": mirror.run_id}


def main() -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    limits.install()
    serving.set_name("mixtune-mlflow")
    gc.set_threshold(50_000)  # At the default of 700, a fifth of the time to import MLflow goes to this.
    replies = os.dup(1)
    os.dup2(2, 1)  # MLflow prints links.
    mirrors: dict[str, Any] = {}
    running: dict[str, dict[str, Any]] = {}
    for line in sys.stdin:
        request = json.loads(line)
        running[request["folder"]] = request
        if request["status"] != "RUNNING":
            del running[request["folder"]]
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, json.dumps(_answer(request, mirrors)).encode() + b"\n")
    # The job died without reporting, as under `kill -9`. Its runs must not stay RUNNING for ever.
    for request in running.values():
        folder = RunFolder(request["folder"])
        with contextlib.suppress(UserError):  # A new command has taken the folder over.
            with folder.claim():
                status = recorded_status(folder)
            _answer(request | {"status": status}, {})
