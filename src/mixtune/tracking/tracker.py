"""Mirror a run folder to its trackers from the background. A failure here is a notice, never the job's."""

import atexit
import dataclasses
import importlib.util
import json
import os
import select
import threading
import time
from typing import Any, Self

from mixtune import console
from mixtune.config.tracking import Tracking
from mixtune.errors import JobFailed
from mixtune.launch import forkserver
from mixtune.runs import stored
from mixtune.runs.folder import RunFolder
from mixtune.tracking import limits
from mixtune.tracking.worker import MLFLOW, TENSORBOARD, WANDB, recorded_status

_POLL_SECONDS = 2
# A request that takes longer has hung. Large files add to it, and sending a model has no such limit.
_REQUEST_SECONDS = 600


def tracking_uri(tracking: Tracking) -> str:
    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///outputs/mlflow.db"
    if uri.startswith("sqlite:///"):
        return "sqlite:///" + os.path.abspath(os.path.expanduser(uri.removeprefix("sqlite:///")))
    return uri


def _unusable(tracking: Tracking) -> str | None:
    """Why a managed MLflow would certainly reject these settings, and how to fix them."""
    uri = tracking.uri or ""
    if uri.startswith("arn:") and not importlib.util.find_spec("sagemaker_mlflow"):
        return (
            "SageMaker's MLflow needs the 'sagemaker-mlflow' extra. "
            "In mixtune's checkout, run: pip install '.[sagemaker-mlflow]'."
        )
    if uri.startswith("databricks") and not tracking.experiment.startswith("/"):
        return (
            "on Databricks an experiment is an absolute path in the workspace. "
            f"Set tracking.experiment=/Users/<your user name>/{tracking.experiment}."
        )
    return None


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
    """All jobs of a command share one process, so MLflow is imported once. A dead or hung one is replaced."""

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


_to_worker = _Connection()
atexit.register(_to_worker.close)


class Tracker:
    """While it is entered, `folder` is followed by one MLflow run, a child of `parent`'s if that is given."""

    def __init__(
        self,
        tracking: Tracking,
        folder: RunFolder,
        parent: RunFolder | None = None,
        run_name: str | None = None,
        owns_folder: bool = True,
    ) -> None:
        """A command that does not own the folder, such as a later inference, keeps the run's status."""
        self._owns_folder = owns_folder
        self._tracking = dataclasses.replace(tracking, uri=tracking_uri(tracking))
        if self._tracking.kind != "none" and (problem := _unusable(self._tracking)):
            stored.tell(f"nothing is logged to MLflow: {problem} The same command then logs the folder.")
            self._tracking.kind = "none"
        wanted = {
            MLFLOW: self._tracking.kind != "none",
            TENSORBOARD: tracking.tensorboard,
            WANDB: tracking.wandb,
        }
        self._trackers = [name for name, is_wanted in wanted.items() if is_wanted]
        self._folder, self._parent, self._name = folder, parent, run_name
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="tracker", daemon=True)

    def __enter__(self) -> Self:
        if self._trackers:
            self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._trackers:
            return
        self._stop.set()
        self._thread.join()
        interrupted = isinstance(error, KeyboardInterrupt)
        # A sweep tries again for its jobs when it ends, so they do not wait.
        patience = 0 if interrupted or self._parent else self._tracking.patience
        status = "KILLED" if interrupted else "FAILED" if error else "FINISHED"
        for to in self._trackers:
            self._end(to, status if self._owns_folder else recorded_status(self._folder), patience)

    def catch_up(self, patience: float) -> bool:
        """Log a folder in which nothing runs any more. False if a tracker could not be reached."""
        reached = [self._end(to, recorded_status(self._folder), patience) for to in self._trackers]
        return all(reached)

    def _sync(self, to: str, status: str) -> dict[str, Any]:
        request = {
            "to": to,
            "tracking": dataclasses.asdict(self._tracking),
            "folder": str(self._folder.path),
            "parent": self._parent and str(self._parent.path),
            "name": self._name,
            "status": status,
        }
        with_model = status == "FINISHED" and (self._tracking.log_model or self._tracking.register_model)
        logs = () if status == "RUNNING" else self._folder.path.glob("*.jsonl")
        size = sum(file.stat().st_size for file in logs)
        return _to_worker.ask(request, None if with_model else _REQUEST_SECONDS + limits.upload_seconds(size))

    def _follow(self) -> None:
        failing = dict.fromkeys(self._trackers, False)
        while True:
            for to in self._trackers:
                error = self._sync(to, "RUNNING").get("error")
                if error and not failing[to] and not self._stop.is_set():
                    console.notice(f"cannot log to {to} ({error}). The job goes on, and will try again.")
                elif failing[to] and not error:
                    console.notice(f"{to} has caught up.")
                failing[to] = bool(error)
            if self._stop.wait(_POLL_SECONDS):
                return

    def _end(self, to: str, status: str, patience: float) -> bool:
        deadline = time.monotonic() + patience
        reply = self._sync(to, status)
        while "error" in reply and not reply.get("permanent") and time.monotonic() < deadline:
            time.sleep(1)
            reply = self._sync(to, status)
        if reply.get("run_id") and reply["run_id"] != self._folder.summary().get("mlflow_run_id"):
            self._folder.update_summary(mlflow_run_id=reply["run_id"])
        if "error" in reply:
            place = f"{to} at {self._tracking.uri}" if to == MLFLOW else to
            console.notice(
                f"{place} lacks part of this run ({reply['error']}). "
                f"{self._folder.path} has all of it, and the same command on that folder sends the rest."
            )
        return "error" not in reply
