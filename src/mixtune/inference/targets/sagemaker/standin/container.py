"""Plays a SageMaker container: `python -I container.py MODEL_DIR PORT_FILE`.

With code/inference.py in the model's folder it calls those hooks as the Hugging Face image does. Without,
it imitates a stock server with `generate`, down to reading only the first JSON document of a request.
"""

import importlib
import json
import os
import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import Any

Invoke = Callable[[bytes, Any], Any]  # From a request's body and headers.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def _hooks(model_dir: str) -> Invoke:
    sys.path.insert(0, os.path.join(model_dir, "code"))
    script = importlib.import_module("inference")
    model = script.model_fn(model_dir, SimpleNamespace(system_properties={"gpu_id": None}))

    def invoke(body: bytes, headers: Any) -> Any:
        content_type, accept = headers["Content-Type"], headers["Accept"]
        given = body.decode() if content_type == "application/json" else bytearray(body)
        return script.transform_fn(model, given, content_type, accept)

    return invoke


class _Stock:
    """What vLLM, LMI and TGI do with a request, with `generate` in place of their engines."""

    def __init__(self, model_dir: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(model_dir)
        self._model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)

    def __call__(self, body: bytes, headers: Any) -> Any:
        request, _ = json.JSONDecoder().raw_decode(body.decode())
        return getattr(self, f"_{headers['X-Container']}")(request)

    def _generate(self, prompt: str | list[int], options: dict[str, Any]) -> SimpleNamespace:
        """`options` are vLLM's. As there, generation_config.json decides those that are left out."""
        import torch

        tokenizer, defaults = self._tokenizer, self._model.generation_config
        ids = torch.tensor([tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt])
        context = getattr(self._model.config, "max_position_embeddings", 2**31)
        if ids.shape[1] + options["max_tokens"] > context:
            raise ValueError("the prompt and its output pass the model's context length")
        chosen = {
            name: options.get(name, getattr(defaults, name) or value) for name, value in _NEUTRAL.items()
        }
        chosen["top_k"] = max(0, chosen["top_k"])
        sample = chosen["temperature"] > 0
        ends = [tokenizer.eos_token_id, *options.get("stop_token_ids", ())]
        torch.manual_seed(options.get("seed", 0))
        new = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=options["max_tokens"],
            eos_token_id=ends,
            do_sample=sample,
            **chosen if sample else {"repetition_penalty": chosen["repetition_penalty"]},
        )[0, ids.shape[1] :].tolist()
        for length in range(1, len(new) + 1):
            ended = new[length - 1] in ends
            skip_special = options.get("skip_special_tokens", True)
            text = tokenizer.decode(new[: length - ended], skip_special_tokens=skip_special)
            if stop := next((stop for stop in options.get("stop", ()) if stop in text), None):
                break
        finish = "stop" if ended or stop else "length"
        return SimpleNamespace(text=text, tokens=new[:length], stop=stop, finish=finish, asked=ids.shape[1])

    def _vllm(self, request: dict[str, Any]) -> str:
        reply = self._generate(request["prompt"], {"max_tokens": 16} | request)
        text = reply.text.partition(reply.stop)[0] if reply.stop else reply.text
        choices = [{"text": text, "finish_reason": reply.finish}]
        usage = {"prompt_tokens": reply.asked}
        return json.dumps({"id": uuid.uuid4().hex, "choices": choices, "usage": usage})

    def _lmi(self, request: dict[str, Any]) -> Any:
        """It renames a few of TGI's parameters and hands on the rest. vLLM ignores those it does not know."""
        given = request.get("parameters", {})
        options = given | {"max_tokens": given.get("max_new_tokens", 30)}
        if not given.get("do_sample", True):
            options["temperature"] = 0
        reply = self._generate(request["inputs"], options)
        text = reply.text.partition(reply.stop)[0] if reply.stop else reply.text
        return _tgi_answer(request, text, reply.tokens, reply.stop)

    def _tgi(self, request: dict[str, Any]) -> Any:
        given = request.get("parameters", {})
        top_p, top_k = given.get("top_p", 0.5), given.get("top_k", 1)
        if given.get("temperature", 1) <= 0 or not 0 < top_p < 1 or top_k <= 0:
            raise ValueError("temperature and top_k must be above 0, and top_p between 0 and 1")
        if len(given.get("stop", ())) > 4:
            raise ValueError("stop takes up to 4 strings")
        options = _NEUTRAL | {
            "temperature": float(given.get("do_sample", False)),
            "max_tokens": given.get("max_new_tokens", 100),
        }
        known = ("temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop")
        options |= {name: given[name] for name in known if name in given}
        reply = self._generate(request["inputs"], options)
        finish = "stop_sequence" if reply.stop else "eos_token" if reply.finish == "stop" else "length"
        return _tgi_answer(request, reply.text, reply.tokens, finish)


def _tgi_answer(request: dict[str, Any], text: str, ids: list[int], finish: str | None) -> dict[str, Any]:
    echo = request["inputs"] if request.get("parameters", {}).get("return_full_text") else ""
    details = {"finish_reason": finish, "generated_tokens": len(ids), "tokens": [{"id": id} for id in ids]}
    return {"generated_text": echo + text, "details": details}


def main() -> None:
    model_dir, port_file = sys.argv[1:]

    def die_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=die_with_parent, daemon=True).start()
    invoke = _hooks(model_dir) if Path(model_dir, "code", "inference.py").exists() else _Stock(model_dir)

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status: int, value: Any) -> None:
            body = value if isinstance(value, str | bytes) else json.dumps(value, indent=2)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode() if isinstance(body, str) else body)

        def do_GET(self) -> None:
            self.answer(200 if self.path == "/ping" else 404, "")

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            try:
                status, value = 200, invoke(body, self.headers)
            except Exception as error:
                traceback.print_exc()
                status, value = 400, {"code": 400, "message": str(error)}
            self.answer(status, value)

    HTTPServer.request_queue_size = 128
    server = HTTPServer(("127.0.0.1", 0), Handler)
    Path(f"{port_file}.partial").write_text(str(server.server_port))
    os.rename(f"{port_file}.partial", port_file)
    server.serve_forever()


if __name__ == "__main__":
    main()
