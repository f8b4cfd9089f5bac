"""The hooks that SageMaker's Hugging Face PyTorch image calls.

A request is one JSON object, {"format_version", "settings", "prompts": [{"id", "tokens", "choices"}]}. The
answer is one line, {"replies": [{"id", ...}]}, with a reply or an error for every id.
"""

import json
import os
from typing import Any

import torch
from transformers import AutoTokenizer

from mixtune.generation.native.core import Engine, load_model
from mixtune.generation.native.prompts import FORMAT_VERSION, Prompt, Settings


def model_fn(model_dir: str, context: Any = None) -> Engine:
    # The model server starts one worker per GPU and tells each its own.
    gpu = context.system_properties.get("gpu_id") if context else None
    device = f"cuda:{gpu or 0}" if torch.cuda.is_available() else "cpu"
    remote = {"trust_remote_code": os.environ.get("MIXTUNE_TRUST_REMOTE_CODE") == "1"}
    model = load_model(model_dir, os.environ.get("MIXTUNE_PRECISION", "auto"), device, None, **remote)
    try:
        tokenizer = AutoTokenizer.from_pretrained(model_dir, **remote)
    except Exception as error:  # A custom tokenizer, or one from a later transformers.
        print(f"No tokenizer ({error!r}): replies run past stop strings, and the client cuts them.")
        return Engine(model)
    return Engine(model, lambda ids: tokenizer.decode(ids, skip_special_tokens=True))


def transform_fn(engine: Engine, body: str | bytes, content_type: str, accept: str) -> str:
    request = json.loads(body)
    if request["format_version"] != FORMAT_VERSION:
        raise ValueError(f"This handler reads format {FORMAT_VERSION}, not {request['format_version']}.")
    settings = Settings(**request["settings"])
    prompts = [Prompt(**prompt) for prompt in request["prompts"]]
    replies = {}

    def answer(prompts: list[Prompt]) -> None:
        for finished in engine.run(prompts, settings):
            replies.update({prompt.id: reply for prompt, reply in finished})

    try:
        answer(prompts)
    except Exception:  # A failed request would lose its whole file, so find the prompt that is to blame.
        for prompt in [prompt for prompt in prompts if prompt.id not in replies]:
            try:
                answer([prompt])
            except Exception as error:
                # It may be the worker that broke, so the client sends this one again.
                replies[prompt.id] = {"failure": repr(error)}
    ordered = [{"id": prompt.id, **replies[prompt.id]} for prompt in prompts]
    return json.dumps({"replies": ordered}, separators=(",", ":"))
