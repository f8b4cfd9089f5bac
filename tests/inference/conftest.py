import contextlib
import functools
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import read_jsonl, write_jsonl

from mixtune.config import keys
from mixtune.config.schema import Config
from mixtune.inference.targets.local import target as local
from mixtune.launch import jobs
from mixtune.runs.folder import RunFolder
from mixtune.tasks import infer

AWKWARD = [
    "two\nlines\r\n",
    "line\u2028separator\x85",
    "\"double\" and 'single' \\",
    "😀 你好",
    '{"a": 1}\n{"b": 2}',
]
SYSTEM = "Answer Positive or Negative."
_FIELDS = {
    "mood": {"enum": ["Positive", "Negative", "très bien"]},
    "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}


class Scoring:
    """Runs `task=infer` in this process, on twelve reviews unless told otherwise."""

    def __init__(self, root, model):
        self.model = model
        self.folder = RunFolder(root / "run")
        self.file = root / "reviews.jsonl"
        self.system = SYSTEM
        texts = AWKWARD + [f"review {'number ' * index}{index}" for index in range(7)]
        self.write(
            [{"key": f"r{index}", "text": text, "label": index % 2} for index, text in enumerate(texts)]
        )

    def write(self, records):
        self.records = records
        write_jsonl(self.file, records)

    def config(self, data=(), top=(), **inference):
        values = {"label": {"0": "Negative", "1": "Positive"}}
        data = {"path": str(self.file), "system": SYSTEM, "prompt": "{text}", "id": "key"} | {
            "label": "label",
            "values": values,
            **dict(data),
        }
        inference = {"data": data, "max_new_tokens": 6, **inference}
        config = Config.from_dict(
            {"task": "infer", "model": {"name": str(self.model)}, "inference": inference, **dict(top)}
        )
        keys.check(config.inference, "inference")
        return config

    def __call__(self, **settings):
        config = self.config(**settings)
        with self.folder.claim():
            infer.job(config, self.folder).check()
            return infer.job(config, self.folder).run()

    def lines(self, name="predictions"):
        return read_jsonl(self.folder.path / f"{name}.jsonl")

    def outputs(self, name="predictions"):
        """Checks that there is one line per record, in order."""
        assert [line["id"] for line in self.lines(name)] == [record["key"] for record in self.records]
        return [line["output"] for line in self.lines(name)]

    def schema(self, schema=SCHEMA):
        (file := self.file.with_name("schema.json")).write_text(json.dumps(schema))
        return str(file)

    def closed_schema(self):
        """No free strings, in which llama.cpp fails on stray bytes and xgrammar allows control codes."""
        tags = _FIELDS["tags"] | {"items": {"enum": ["a", "b"]}}
        return self.schema(SCHEMA | {"properties": _FIELDS | {"tags": tags}})

    def fitting(self, name="predictions"):
        """Checks that each output fits `SCHEMA` or is marked unfinished, and counts the first kind."""
        import jsonschema

        finished = [
            output
            for line in self.lines(name)
            for at, output in enumerate(line.get("outputs", [line["output"]]))
            if at not in line.get("unfinished_outputs", [0] * ("unfinished" in line))
        ]
        for output in finished:
            jsonschema.validate(json.loads(output), SCHEMA)
        return len(finished)

    def chats(self):
        return [
            [{"role": "system", "content": SYSTEM}, {"role": "user", "content": record["text"]}]
            for record in self.records
        ]

    def stock(self, model=None):
        """What stock transformers generates, one prompt at a time."""
        return [_generate(str(model or self.model), json.dumps(chat)) for chat in self.chats()]


@functools.cache
def _stock(model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)


@functools.cache
def _generate(name, chat):
    model, tokenizer = _stock(name)
    inputs = tokenizer.apply_chat_template(json.loads(chat), add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


class Scripted(BaseHTTPRequestHandler):
    """Echoes each prompt, unless `server.script(prompt, attempt)` gives a (status, body, headers)."""

    def log_message(self, *_):
        pass

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):
            self.wfile.writelines([body] if isinstance(body, bytes) else body)

    def do_GET(self):
        self.answer(
            200, {"data": [{"id": name, "owned_by": self.server.owner} for name in self.server.models]}
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        chat = self.path.endswith("/v1/chat/completions")
        prompt = body["messages"][-1]["content"] if chat else str(body["prompt"])
        self.server.requests.append((body, self.headers["Authorization"]))
        self.server.attempts[prompt] += 1
        choice = {"message": {"content": prompt}} if chat else {"text": prompt}
        scripted = self.server.check(body) or self.server.script(prompt, self.server.attempts[prompt])
        if scripted != "hang up":
            self.answer(*scripted or (200, {"choices": [choice]}))


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setattr("mixtune.inference.targets.server.client._FIRST_WAIT", 0.001)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as started:
        started.models, started.requests, started.attempts = ["echo"], [], Counter()
        started.script = lambda prompt, attempt: None
        started.owner, started.check = "somebody", lambda body: None
        started.settings = {"kind": "server", "url": f"http://127.0.0.1:{started.server_port}"}
        threading.Thread(target=started.serve_forever, args=(0.01,), daemon=True).start()
        yield started
        started.shutdown()


@pytest.fixture
def answering(monkeypatch):
    """Takes a function from a position to its result, or to None for none, and makes it the target."""

    def use(result):
        def run(work):
            results = {at: result(at) for chats in work.ledger.pending(100) for at in chats}
            work.ledger.save({at: each for at, each in results.items() if each})

        monkeypatch.setattr(local, "run", run)

    return use


@pytest.fixture
def workers(monkeypatch):
    """Runs the local worker in this process, which spares its imports. Lists the calls."""
    calls = []

    def run_ranks(target, payload, processes, gpus_each):
        calls.append(target)
        jobs.call(target, jobs.encode(payload))

    monkeypatch.setattr(local, "run_ranks", run_ranks)
    return calls


@pytest.fixture
def scoring(tmp_path, tiny_model):
    return Scoring(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def model_with_start_token(tmp_path_factory, tiny_model):
    """Both its tokenizer and its chat template add a start token, as Llama 3's do."""
    import shutil

    from tokenizers import processors
    from transformers import AutoTokenizer

    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("start") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder)("a")["input_ids"][0] == 0
    return folder


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, tiny_model):
    """A LoRA adapter's folder, with no tokenizer, and a folder of the merged model."""
    import shutil

    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    root = tmp_path_factory.mktemp("adapter")
    torch.manual_seed(0)
    settings = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), settings)
    model.save_pretrained(root / "adapter")
    model.merge_and_unload().save_pretrained(shutil.copytree(tiny_model, root / "merged"))
    return root / "adapter", root / "merged"
