import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import requests
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

from mixtune.tracking import artifacts


def test_an_upload_waits_longer_than_other_requests_and_is_tried_again(tmp_path, monkeypatch):
    received, timeouts, send = [], [], requests.Session.send

    class Flaky(BaseHTTPRequestHandler):
        def do_PUT(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(503 if len(received) == 1 else 200)
            self.end_headers()

    def timed(session, request, **options):
        timeouts.append(options["timeout"])
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", timed)
    for name in ("MLFLOW_HTTP_REQUEST_TIMEOUT", "MLFLOW_HTTP_REQUEST_MAX_RETRIES"):
        monkeypatch.setenv(name, "0")  # So that they are restored.
    file = tmp_path / "predictions.jsonl"
    file.write_text("{}\n" * 1_000_000)
    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        store = HttpArtifactRepository(f"http://127.0.0.1:{server.server_port}/files")
        artifacts.send_file(
            SimpleNamespace(log_artifact=lambda run, path: store.log_artifact(path)), "run", file
        )
        store.log_artifact(str(file))
        server.shutdown()
    assert received == [file.read_bytes()] * 3 and timeouts == [123, 30]
