"""Plays a SageMaker container: `python -I standin_container.py MODEL_DIR PORT_FILE`.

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

Invoke = Callable[[bytes, str, str], Any]


def _hooks(model_dir: str) -> Invoke:
    sys.path.insert(0, os.path.join(model_dir, "code"))
    script = importlib.import_module("inference")
    model = script.model_fn(model_dir, SimpleNamespace(system_properties={"gpu_id": None}))

    def invoke(body: bytes, content_type: str, accept: str) -> Any:
        given = body.decode() if content_type == "application/json" else bytearray(body)
        return script.transform_fn(model, given, content_type, accept)

    return invoke


def _stock(model_dir: str) -> Invoke:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)

    def invoke(body: bytes, content_type: str, accept: str) -> Any:
        request, _ = json.JSONDecoder().raw_decode(body.decode())
        options = request.get("parameters", request)
        prompt = request.get("inputs") or request["prompt"]
        ids = torch.tensor([tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt])
        limit = options.get("max_new_tokens") or options["max_tokens"]
        sampling = {
            name: options[name]
            for name in ("temperature", "top_p")
            if options.get("temperature") and name in options
        }
        torch.manual_seed(options.get("seed", 0))
        new = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            do_sample=bool(sampling),
            **sampling,
        )[0, ids.shape[1] :].tolist()
        text = tokenizer.decode(new, skip_special_tokens=True)
        finish = "stop" if new[-1] == tokenizer.eos_token_id or len(new) < limit else "length"
        if "inputs" in request:
            text = prompt + text if options.get("return_full_text") else text
            return {"generated_text": text, "details": {"finish_reason": finish}}
        choices = [{"text": text, "finish_reason": finish}]
        return json.dumps(
            {"id": uuid.uuid4().hex, "choices": choices, "usage": {"prompt_tokens": ids.shape[1]}}
        )

    return invoke


def main() -> None:
    model_dir, port_file = sys.argv[1:]
    sys.modules["mixtune"] = None  # type: ignore[assignment]  # The real image cannot import it either.

    def die_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=die_with_parent, daemon=True).start()
    invoke = (_hooks if Path(model_dir, "code", "inference.py").exists() else _stock)(model_dir)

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
                status, value = 200, invoke(body, self.headers["Content-Type"], self.headers["Accept"])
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
