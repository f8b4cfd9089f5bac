"""`datasets` and `huggingface_hub` against a small hub on loopback, which then goes away."""

import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import parse_qs, unquote

import datasets
import pytest
from data_support import fields, texts

from mixtune.errors import UserError

MAIN, TAGGED, UNSEEN = "1" * 40, "2" * 40, "3" * 40
COMMITS = {"main": MAIN, "v2": TAGGED, MAIN: MAIN, TAGGED: TAGGED}
CONFIGS = [
    {"config_name": name, "data_files": f"{name}.jsonl", "default": name == "en"} for name in ("en", "fr")
]


def files(commit):
    data = {f"{name}.jsonl": json.dumps({"text": f"{name} {commit[0]}"}) for name in ("en", "fr")}
    return {"README.md": f"---\nconfigs: {json.dumps(CONFIGS)}\n---\n", **data}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        words = unquote(self.path).partition("?")[0].partition("/a/MySet")[2].split("/")
        action, revision, name = [*words[1:], "", "", ""][:3]
        commit = COMMITS[revision or "main"]
        found = files(commit)
        listed = [
            {"type": "file", "path": path, "size": len(text), "oid": commit} for path, text in found.items()
        ]
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            listed = [entry for entry in listed if entry["path"] in asked]
        answer = listed if action in ("tree", "paths-info") else {"id": "a/MySet", "sha": commit}
        body = (found.get(name, "") if action == "resolve" else json.dumps(answer)).encode()
        is_missing = name and name not in found
        self.send_response(404 if is_missing else 200)
        self.send_header("X-Error-Code", "EntryNotFound" if is_missing else "")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def go_offline(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "huggingface_hub.constants.ENDPOINT": url,
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": url
        + "/{repo_id}/resolve/{revision}/{filename}",
        "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "hub"),
        "datasets.config.HF_ENDPOINT": url,
        "datasets.config.HF_DATASETS_CACHE": tmp_path / "datasets",
        "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
        "datasets.config.USE_PARQUET_EXPORT": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(name, value)

    def go_offline():
        for module in ("huggingface_hub.constants", "datasets.config"):
            monkeypatch.setattr(f"{module}.HF_HUB_OFFLINE", True)

    with server:
        yield go_offline
        server.shutdown()


def test_offline_each_revision_and_config_is_its_own(go_offline, prepared, capsys):
    # Another program filled the cache. `datasets` would now give the last of these for any revision.
    for revision, config in [(None, "en"), (None, "fr"), ("v2", "en")]:
        datasets.load_dataset("a/MySet", config, revision=revision)
    go_offline()
    cases = [({}, "en 1"), ({"revision": "v2"}, "en 2"), ({"config": "fr", "streaming": True}, "fr 1")]
    for settings, text in [*cases, ({"revision": MAIN, "config": "en"}, "en 1")]:
        assert texts(prepared({"hub": "a/MySet", **settings}).train) == [text]
        assert fields(hub="a/MySet", **settings) == [{"text": text}]
    assert f"'a/MySet' is taken at commit {TAGGED}" in capsys.readouterr().err
    for settings in ({"revision": "v3"}, {"revision": UNSEEN}, {"revision": "v2", "config": "fr"}):
        with pytest.raises(UserError, match=f"data.revision to: .*{MAIN}"):
            prepared({"hub": "a/MySet", **settings})


def test_offline_after_mixtune_loaded_it(go_offline, prepared, tmp_path):
    assert texts(prepared({"hub": "a/MySet", "config": "fr"}).train) == ["fr 1"]
    assert texts(prepared({"hub": "a/MySet", "revision": "v2", "streaming": True}).train) == ["en 2"]
    go_offline()
    assert prepared({"hub": "a/MySet", "revision": "v2", "streaming": True}).cached
    shutil.rmtree(tmp_path / "cache")
    assert texts(prepared({"hub": "a/MySet", "config": "fr"}).train) == ["fr 1"]
    with pytest.raises(UserError, match=r"with the config en\. Set .*data\.config to one that is: fr"):
        prepared({"hub": "a/MySet"})
