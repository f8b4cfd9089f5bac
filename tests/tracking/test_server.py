"""Real training against a real `mlflow server`."""

import contextlib
import os
import signal
import socket
import sys

import forked
import pytest
import requests
from written_runs import mlflow_runs, wait_until

from mixtune.runs.folder import MetricsTail, RunFolder
from mixtune.tracking import store

pytestmark = pytest.mark.slow


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.database = f"sqlite:///{folder}/server.db"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", self.database]
        command += ["--host", "127.0.0.1", "--port", str(self.port), "--workers", "1"]
        environment = {
            **os.environ,
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        self.process = forked.popen(command, cwd=self.folder, env=environment, start_new_session=True)
        wait_until(self._is_up)

    def _is_up(self):
        assert self.process.poll() is None
        with contextlib.suppress(requests.RequestException):
            return requests.get(f"http://127.0.0.1:{self.port}/health", timeout=5).ok

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "server")
    server.folder.mkdir()
    try:
        server.start()
        yield server
    finally:
        server.stop()


def test_training_outlives_the_server_and_the_record_catches_up(mixtune, server, tmp_path):
    secrets = {"HF_TOKEN": "hub-secret-1234", "MLFLOW_TRACKING_TOKEN": "mlflow-secret-1234"}
    uri = f"http://me:url-secret-1234@127.0.0.1:{server.port}"
    folder, log = RunFolder(tmp_path / "run"), tmp_path / "console.txt"
    tail = MetricsTail(folder.metrics_file)

    def logged_steps():
        runs = mlflow_runs(server.database, "mixtune")
        points = runs and store.connect(server.database).get_metric_history(runs[0].info.run_id, "loss")
        return sorted((point.step, point.value) for point in points)

    arguments = ["task=train", "train.steps=100000", "train.batch_size=32", "train.compile=false"]
    arguments += ["tracking.uri=null", f"hydra.run.dir={folder.path}"]
    environment = {**os.environ, **secrets, "MLFLOW_TRACKING_URI": uri}
    with log.open("w") as output, mixtune.start(*arguments, env=environment, stdout=output) as job:
        try:
            wait_until(lambda: job.poll() is not None or logged_steps())
            assert job.poll() is None, log.read_text()
            server.stop()
            wait_until(lambda: "cannot log to MLflow" in log.read_text())
            tail.read()
            unseen = wait_until(tail.read)[-1]["step"]
            assert len(logged_steps()) < unseen
            server.start()
            wait_until(lambda: len(logged_steps()) >= unseen)
            job.send_signal(signal.SIGINT)
            assert job.wait(180) == 130, log.read_text()
        finally:
            job.kill()

    (run,) = mlflow_runs(server.database, "mixtune")
    assert (run.info.status, run.info.run_id) == ("KILLED", folder.summary()["mlflow_run_id"])
    assert logged_steps() == [(record["step"], record["loss"]) for record in folder.metrics()[1:]]
    assert "MLflow has caught up" in log.read_text()
    assert list(server.folder.rglob("config.yaml"))
    leaks = [file for file in tmp_path.rglob("*") if file.is_file() and b"secret-1234" in file.read_bytes()]
    assert leaks == []
