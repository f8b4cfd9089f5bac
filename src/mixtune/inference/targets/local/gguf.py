"""A GGUF file is scored by llama.cpp's server, with the tokenizer and the template that it ships with."""

import dataclasses
import os
from typing import Any

from mixtune.config.inference import Inference
from mixtune.errors import UserError
from mixtune.inference.targets.local import LocalInference
from mixtune.inference.work import Work
from mixtune.models import llama_cpp

_KEY = "MIXTUNE_LLAMA_CPP_API_KEY"
_NOT_TAKEN = (
    *("choices", "on_too_long", "precision", "engine"),
    *("tensor_parallel", "vllm", "processes", "batch_tokens"),
)


def check(inference: LocalInference) -> None:
    for name in _NOT_TAKEN:
        if getattr(inference, name) != getattr(LocalInference(), name):
            raise UserError(f"a GGUF file is run by llama.cpp, which takes no inference.{name}. Remove it.")
    llama_cpp.require(llama_cpp.SERVER, "a GGUF file as inference.model")


def run(work: Work[Any]) -> None:
    from mixtune.inference.targets.server import target

    with llama_cpp.served(work.inference.model, work.inference.max_length) as server:
        os.environ[_KEY] = server.key
        os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"]))
        shared = {field.name: getattr(work.inference, field.name) for field in dataclasses.fields(Inference)}
        own: dict[str, Any] = {
            "url": server.url,
            "extra_body": llama_cpp.PLAIN_SAMPLING,
            "concurrency": 4,
            "retries": 0,
        }
        inference = target.ServerInference(**shared | own, timeout=24 * 3600)
        target.run(dataclasses.replace(work, inference=inference, api_key=_KEY))
