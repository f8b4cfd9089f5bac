import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from transformers import AutoTokenizer

from mixtune.errors import JobFailed, UserError
from mixtune.inference import server


class Scripted(BaseHTTPRequestHandler):
    """Echoes each prompt, unless `server.script(prompt, attempt)` gives a (status, body, headers)."""

    def log_message(self, *_):
        pass

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def do_GET(self):
        self.answer(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        chat = self.path == "/v1/chat/completions"
        prompt = body["messages"][-1]["content"] if chat else str(body["prompt"])
        self.server.requests.append((body, self.headers["Authorization"]))
        self.server.attempts[prompt] += 1
        choice = {"message": {"content": prompt}} if chat else {"text": prompt}
        scripted = self.server.script(prompt, self.server.attempts[prompt])
        if scripted != "hang up":
            self.answer(*scripted or (200, {"choices": [choice]}))


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setattr(server, "_FIRST_WAIT", 0.001)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as started:
        started.models, started.requests, started.attempts = ["echo"], [], Counter()
        started.script = lambda prompt, attempt: None
        started.settings = {"kind": "server", "url": f"http://127.0.0.1:{started.server_port}"}
        threading.Thread(target=started.serve_forever, args=(0.01,), daemon=True).start()
        yield started
        started.shutdown()


def texts(scoring):
    return [record["text"] for record in scoring.records]


def test_transformers_serve_gives_what_stock_generate_does(scoring, model_with_start_token):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    model, url = str(model_with_start_token), f"http://127.0.0.1:{port}"
    command = ["serve", model, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    with subprocess.Popen([sys.executable, "-m", "transformers.cli.transformers", *command]) as process:
        try:
            while process.poll() is None:
                try:
                    urllib.request.urlopen(f"{url}/health").close()
                    break
                except OSError:
                    time.sleep(0.1)
            assert process.poll() is None
            for send in ("messages", "text"):
                scoring(kind="server", url=url, served_model=model, model=model, send=send, name=send)
                assert scoring.outputs(send) == scoring.stock(model)
        finally:
            process.kill()


def test_requests_run_side_by_side_and_come_back_in_order(scoring, endpoint):
    together = threading.Barrier(6, timeout=30)
    endpoint.script = lambda prompt, attempt: (together.wait() and None) or None
    scoring(**endpoint.settings, concurrency=6, retries=0)
    assert scoring.outputs() == texts(scoring)
    assert scoring.folder.summary()["inference"]["predictions"]["model"].startswith(
        "echo at http://127.0.0.1"
    )


@pytest.mark.parametrize(
    "trouble",
    [(429, {}), (500, {}), (503, b"<html>"), (200, b'{"choi'), (200, {"choices": []}), "hang up"],
    ids=str,
)
def test_passing_trouble_is_retried(scoring, endpoint, trouble):
    endpoint.script = lambda prompt, attempt: trouble if attempt <= 2 else None
    scoring(**endpoint.settings)
    assert scoring.outputs() == texts(scoring) and set(endpoint.attempts.values()) == {3}


def test_waits_grow_and_honour_retry_after(scoring, endpoint, monkeypatch):
    waits, sleep = [], server.asyncio.sleep
    monkeypatch.setattr(server.asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    answers = [(500, {})] * 3 + [(429, {}, [("Retry-After", "7")]), None]
    endpoint.script = lambda prompt, attempt: answers[attempt - 1]
    scoring.write(scoring.records[:1])
    scoring(**endpoint.settings)
    waits = [wait for wait in waits if wait]
    assert waits[0] <= waits[1] <= waits[2] < 1 and waits[3] == 7


def test_a_request_that_times_out_stays_owed_and_a_rerun_sends_only_it(scoring, endpoint):
    slow, release = texts(scoring)[6], threading.Event()
    endpoint.script = lambda prompt, attempt: "hang up" if prompt == slow and release.wait(30) else None
    with pytest.raises(JobFailed, match=r"(?s)1 of 12 records got no result.*'r6'.*inference.timeout"):
        scoring(**endpoint.settings, timeout=2, retries=0)
    release.set()
    endpoint.script = lambda prompt, attempt: None
    endpoint.models = ["another"]
    with pytest.raises(UserError, match="now serves 'another'"):
        scoring(**endpoint.settings)
    endpoint.models = ["echo"]
    scoring(**endpoint.settings)
    assert scoring.outputs() == texts(scoring) and len(endpoint.requests) == 13


def test_a_rejected_record_is_an_error_and_is_not_retried(scoring, endpoint):
    bad = texts(scoring)[6]
    endpoint.script = lambda prompt, attempt: (400, {"error": "too long"}) if prompt == bad else None
    for _ in range(2):
        with pytest.raises(JobFailed, match="1 of 12 records ended in an error"):
            scoring(**endpoint.settings)
    assert "too long" in scoring.lines()[6]["error"] and len(endpoint.requests) == 12
    endpoint.script = lambda prompt, attempt: None
    scoring(**endpoint.settings, retry_errors=True)
    assert scoring.outputs() == texts(scoring) and len(endpoint.requests) == 13


def test_a_server_that_is_down_ends_the_job_early(scoring, endpoint):
    scoring.write([{"key": index, "text": str(index), "label": 0} for index in range(500)])
    endpoint.script = lambda prompt, attempt: (502, {})
    with pytest.raises(JobFailed, match=r"(?s)500 of 500.*HTTP 502"):
        scoring(**endpoint.settings, retries=1, concurrency=4)
    assert len(endpoint.requests) < 30


def test_the_key_comes_from_the_environment_and_reaches_no_file(scoring, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-host")
    endpoint.script = lambda prompt, attempt: (401, {})
    with pytest.raises(UserError, match="Set MIXTUNE_API_KEY"):
        scoring(**endpoint.settings, concurrency=1)
    monkeypatch.setenv("MIXTUNE_API_KEY", "a-dummy-key-for-tests")
    endpoint.script = lambda prompt, attempt: (400, {"error": "a-dummy-key-for-tests may not do that"})
    with pytest.raises(JobFailed):
        scoring(**endpoint.settings)
    assert [key for _, key in endpoint.requests[:2]] == [None, "Bearer a-dummy-key-for-tests"]
    assert not any(b"a-dummy-key" in path.read_bytes() for path in scoring.folder.path.rglob("*.*"))


def test_one_of_several_models_must_be_named(scoring, endpoint):
    endpoint.models = ["small", "large"]
    with pytest.raises(UserError, match=r"inference\.served_model.*small, large"):
        scoring(**endpoint.settings)
    scoring(**endpoint.settings, served_model="large", stop=["number"])
    assert {body["model"] for body, _ in endpoint.requests} == {"large"}
    assert scoring.outputs() == [text.partition("number")[0] for text in texts(scoring)]


@pytest.mark.parametrize("send", ["tokens", "text"])
def test_the_server_gets_trainings_tokens_with_one_start_token(
    scoring, endpoint, model_with_start_token, send
):
    scoring(**endpoint.settings, send=send, model=str(model_with_start_token), concurrency=1)
    tokenizer = AutoTokenizer.from_pretrained(model_with_start_token)
    prompts = [body["prompt"] for body, _ in endpoint.requests]
    got = tokenizer(prompts)["input_ids"] if send == "text" else prompts
    assert got == tokenizer.apply_chat_template(scoring.chats(), add_generation_prompt=True)["input_ids"]
    assert all(ids.count(0) == 1 for ids in got)
