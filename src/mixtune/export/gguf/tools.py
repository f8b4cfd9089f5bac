"""Convert, quantise and check a GGUF file with llama.cpp's own programs."""

import os
import sys
from pathlib import Path

import torch

from mixtune import files
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import JobFailed
from mixtune.export import place
from mixtune.export.check import ExportCheck
from mixtune.models import llama_cpp, precision

_TYPES = {"fp32": "f32", "fp16": "f16"}  # Where the converter has another name.
_TOP = 128  # The likeliest tokens, which are compared one by one. The others count as one.
_CHAT = [{"role": "user", "content": "It's 20245 words:\n\n\t(naïve)  日本語"}]


def convert(model: Path, file: Path, dtype: str, name: str, trusted: bool) -> None:
    """`model` is a scratch folder in Hugging Face's format."""
    for config in () if trusted else model.glob("*config.json"):
        # The converter runs any code that these name.
        files.write_json(config, {key: x for key, x in files.read_json(config).items() if key != "auto_map"})
    script = os.path.realpath(llama_cpp.require(llama_cpp.CONVERTER, "export.format=gguf"))
    options = ["--outfile", str(file), "--outtype", _TYPES.get(dtype, dtype), f"--model-name={name}"]
    llama_cpp.call(llama_cpp.CONVERTER, [sys.executable, script, str(model), *options])


def quantize(source: Path, file: Path, dtype: str) -> None:
    """With `copy` as the type, it only marks the file as mixtune's."""
    mark = f"{place.VERSION_KEY}=int:{place.FORMAT_VERSION}"
    program = llama_cpp.require(llama_cpp.QUANTIZE, f"export.dtype={dtype}")
    llama_cpp.call(
        llama_cpp.QUANTIZE, [program, "--override-kv", mark, str(source), str(file), dtype.upper()]
    )


def check(file: Path, reference: ExportCheck, tokenizer: Tokenizer) -> float:
    """Refuse a converted file that llama.cpp runs otherwise than the model. Returns the KL between them."""
    with llama_cpp.served(file, 512) as server:
        ids = server.ask("/tokenize", content=tokenizer.render_prompt(_CHAT), add_special=False)["tokens"]
        problem = "splits text into other tokens" if ids != tokenizer.encode_prompts([_CHAT])[0] else None
        if not problem and (error := _divergence(server, reference)) <= precision.HARMLESS:
            return error
    problem = problem or f"adds about {error:.2f} to the loss"
    raise JobFailed(f"what {llama_cpp.CONVERTER} made of this model {problem}, so nothing was written.")


def divergence(file: Path, reference: ExportCheck) -> float:
    with llama_cpp.served(file, 512) as server:
        return _divergence(server, reference)


def _divergence(server: llama_cpp.Server, reference: ExportCheck) -> float:
    ids, total = reference.ids.tolist(), 0.0
    for end, exact in enumerate(reference.predicted.double().exp(), 1):
        # The server gives no probabilities with a token that is part of a character, so one is forced.
        request = {"n_predict": 1, "n_probs": _TOP, "temperature": 0, "logit_bias": [[ids[-1], 1e4]]}
        answer = server.ask("/completion", prompt=ids[:end], **request)
        top = answer["completion_probabilities"][0]["top_logprobs"]
        theirs = torch.tensor([each["logprob"] for each in top], dtype=torch.double).exp()
        sides = [torch.cat([x, 1 - x.sum()[None]]) for x in (exact[[each["id"] for each in top]], theirs)]
        total += precision.divergence(*(side.clamp(min=1e-7).log() for side in sides))
    return max(0.0, total / len(ids))
