"""Signed URLs and credentials in a function's arguments work, and reach no file, record or message."""

import functools
import http.server
import json
import shutil
import threading

import pytest
from huggingface_hub import ModelCard
from objective_runs import records
from support import Command, write_jsonl

from mixtune.config.compose import compose
from mixtune.config.overrides import public_command
from mixtune.errors import UserError
from mixtune.redaction import public

pytestmark = pytest.mark.slow

SECRETS = [
    "kq7Zp2Lw9XbT4",
    "c4f1e09ab7d355aa",
    "Rr8%2Fm3Vv%2Bq1Ns0",
    "u5erT0kenW8d",
    "Zx9yW8vU7tS6",
    "m0ssyB0ulder",
    "hunter2",
]
URL = "http://{3}@127.0.0.1:PORT/a.jsonl?token={0}&X-Amz-Credential=AKIAIOSFODNN7EXAMPLE%2F1&X-Amz-Signature={1}&sig={2}"
LOADER = """
def rows(lang, headers, odd, dsn, fail=False):
    assert "Zx9" in headers["Authorization"] and "m0ssy" in odd and "hunter" in dsn
    if fail:
        raise ConnectionError(f"refused {headers} and {odd}")
    return [{"text": f"{lang} line {at}"} for at in range(30)]
"""


class Signed(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.server.token in self.path and self.headers["Authorization"]:
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_jsonl(folder / "a.jsonl", [*records("seq2seq", 30), {"broken": 1}])
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Signed, directory=folder)
    ) as started:
        started.token = SECRETS[0]
        threading.Thread(target=started.serve_forever, args=(0.01,), daemon=True).start()
        yield started
        started.shutdown()


def assert_clean(folder, *printed):
    found = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} | {
        "printed": " ".join(printed).encode()
    }
    assert not [
        (name, each) for each in [*SECRETS, "m3Vv"] for name, held in found.items() if each.encode() in held
    ]


@pytest.fixture
def private(tmp_path, tmp_path_factory, tiny_model, server, monkeypatch):
    """The command and its keys, with a store of its own in `tmp_path`."""
    (code := tmp_path_factory.mktemp("code") / "own_rows.py").write_text(LOADER)
    monkeypatch.setenv("PYTHONPATH", str(code.parent), prepend=":")
    url = URL.format(*SECRETS).replace("PORT", str(server.server_port))
    keys = ["mixture=none", f"mixture.sources.web.path={url}", "mixture.sources.web.on_error=skip"]
    keys += [
        "mixture.sources.own._target_=own_rows.rows",
        f"inference.data.path={url}",
        "inference.data.on_error=skip",
    ]
    arguments = f"{{lang:fr,headers:{{Authorization:'Bearer {SECRETS[4]}'}},odd:{SECRETS[5]}}}"
    keys += [
        f"mixture.sources.own.args={arguments}",
        f"mixture.sources.own.args.dsn='host=db password={SECRETS[6]}'",
    ]
    keys += [
        "train.steps=2",
        "inference.max_new_tokens=2",
        "inference.baseline=false",
        "inference.max_errors=1",
    ]
    return Command(tmp_path, tiny_model, f"sqlite:///{tmp_path}/mlflow.db"), keys


def test_a_run_its_renewal_its_report_and_its_export(private, server, tmp_path):
    mixtune, keys = private
    printed = [mixtune(*keys, "hydra.run.dir=run")]
    server.token = "renewedT0ken99"
    printed.append(mixtune(*keys, "hydra.run.dir=expired", ok=False))
    renewed = [each.replace(SECRETS[0], server.token) for each in keys]
    printed.append(mixtune(*renewed, "mixture.sources.own.args.fail=true", "hydra.run.dir=failed", ok=False))
    printed.append(mixtune(*renewed, "hydra.run.dir=run"))
    assert "training is already finished" in printed[-1] and "ConnectionError" in printed[-2]
    printed.append(mixtune("task=export", "hydra.run.dir=run"))
    assert_clean(tmp_path, *printed)
    stored = (tmp_path / "run/config.yaml").read_text()
    assert "lang: fr" in stored and "/a.jsonl?token=***&" in stored
    published = b"".join(path.read_bytes() for path in (tmp_path / "run/export/model-bf16").iterdir())
    assert not any(each.encode() in published for each in (str(tmp_path.parent), "127.0.0.1", "own_rows"))


def test_a_sweep_over_them(private, tmp_path):
    mixtune, keys = private
    swept = f"mixture.sources.own.args.odd={SECRETS[5]},{SECRETS[5]}2"
    assert_clean(tmp_path, mixtune("-m", *keys, swept, "task=train", "hydra.sweep.dir=sweep"))
    assert len(list(tmp_path.glob("sweep/*/model"))) == 2 and (tmp_path / "sweep/report.html").exists()


@pytest.mark.parametrize(
    "value",
    [
        {"accessToken": "abc"},
        {"storage_options": {"account_key": "plainwords"}},
        {"k": "550e8400-e29b-41d4-a716-446655440000"},
        {"db": "Server=db;Uid=me;Pwd=tulip"},
        {"login": ["me", "s3cr3tValue"]},
        {"pin": 123456},
        {"endpoint": "https://example.org/rows?abc"},
        {"header": "Bearer tulip"},
    ],
)
def test_an_argument_is_stored_only_if_it_reads_as_plain_words(value):
    stored = json.dumps(public(value, "mixture.sources.a.args"))
    assert not any(each in stored for each in ("abc", "plainwords", "550e", "tulip", "s3cr", "123456"))


def test_what_is_plain_stays():
    plain = {
        "lang": "fr",
        "name": "HuggingFaceH4/ultrachat_200k",
        "prefix": "Say why, in 2 lines: ",
        "max_tokens": 5,
    }
    assert public(plain | {"file": __file__}, "mixture.sources.a.transform_args") == plain | {
        "file": __file__
    }
    words = [
        "mixtune",
        "-m",
        "mixture.sources.a.path=s3://bucket/part-?.jsonl",
        "train.lr=1e-4,2e-4",
        "model.tokenizer.args.eos_token=</s>",
    ]
    assert public_command(words) == words


def test_a_masked_value_is_not_taken_for_the_real_one():
    with pytest.raises(UserError, match="Give the real value"):
        compose(["mixture=file", "mixture.sources.data.path=https://example.org/a.jsonl?sig=***"])


def test_the_card_has_the_licence_and_the_name_of_the_base(mixtune, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: some/model\n---\n")
    keys = ["task=train", "train.steps=1", "tracking=none"]
    mixtune(*keys, f"model.name={base}", "hydra.run.dir=first")
    mixtune(*keys, "model.name=first/model", "hydra.run.dir=second")
    mixtune("task=export", "hydra.run.dir=second")
    card = ModelCard.load(tmp_path / "second/export/model-bf16/README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "some/model")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("path", "https://h.example/my data.csv?sig=Zx81kQp0"),
        ("path", "zip://data/a.csv::https://Zx81kQp0@h.example/a.zip"),
        ("path", "s3://KEYID:abc/Zx81kQp0@bucket/a.csv"),
        ("args.db", "jdbc:sqlserver://db.example;user=bob;password=Zx81kQp0"),
        ("args.db", "postgresql://bob:ab/Zx81kQp0@db/x"),
        ("args.url", "https://api.example/v6/Zx81kQp0Zx81kQp0/latest"),
        ("args.connection_string", "sb://h.example/;SharedAccessKey=Zx81kQp0"),
        ("args.cache", "redis://Zx81kQp0@h"),
    ],
)
def test_a_secret_in_any_part_of_an_address(key, value):
    assert "Zx81" not in (stored := public(value, f"mixture.sources.a.{key}")) and "://" in stored


def test_ordinary_arguments_stay():
    given = {"text_key": "question", "pass_k": 5, "set": "openai/gsm8k", "since": "2024-01-31T09:30:00Z"}
    given |= {"model": "Qwen/Qwen2.5-0.5B-Instruct", "url": "http://localhost:8000/a@b"}
    assert public(given, "mixture.sources.a.args") == given
