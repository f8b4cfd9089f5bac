"""What the model makes of a sample of each source. It runs in a process of its own."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from mixtune import console, generation
from mixtune.config.objective import Format
from mixtune.config.training import Model
from mixtune.data.tokenizer import Tokenizer, load_tokenizer
from mixtune.errors import JobFailed
from mixtune.generation.native.prompts import Prompt, Settings
from mixtune.models import families
from mixtune.models.locate import ModelInfo

_NOTHING = "?"  # A prompt that says nothing. Another record's would add that one's oddities.
_AT_ONCE = 300  # The first so many replies are also tried after another prompt.
_PROMPT_TOKENS, _REPLY_TOKENS = 224, 32  # Further on, a reply follows from its own start.
Ids = list[int]
_BATCH_TOKENS = 2048


@dataclasses.dataclass
class MeasuringJob:
    model: Model
    info: ModelInfo
    precision: str
    # By the file for its array, each sample's prompts, and their replies if those are to be tried.
    samples: dict[str, tuple[list[str], list[str] | None]]


def main(job: MeasuringJob) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    info, device = job.info, "cuda:0" if torch.cuda.is_available() else "cpu"
    tokenizer = load_tokenizer(job.model, info.name if info.has_tokenizer else info.weights)
    options: dict[str, Any] = {"revision": info.commit, "trust_remote_code": job.model.trust_remote_code}
    name = (
        "classifier" if info.classes else "native" if info.family == families.DECODER else "encoder_decoder"
    )
    if info.family == families.ENCODER and not info.classes:
        from mixtune.generation.padded import load_model

        model = load_model(
            transformers.AutoModelForMaskedLM, info.weights, job.precision, device, info.adapter, **options
        )
    else:
        model = generation.find(name).load_model(info.weights, job.precision, device, info.adapter, **options)
    room = min(_PROMPT_TOKENS, max((info.context or 2**20) - _REPLY_TOKENS - 1, 8))
    total = sum(len(prompts) for prompts, _ in job.samples.values())
    with torch.inference_mode(), console.progress("audit", total, " examples") as bar:
        # An engine may patch the model, so the plain passes come first.
        for path, (prompts, replies) in job.samples.items():
            if replies is None:
                np.save(Path(path), _states(model, _encoded(tokenizer, prompts, name, room), bar))
        engine = None
        for path, (prompts, replies) in job.samples.items():
            if replies is not None:
                engine = engine or generation.find(name).create(model, tokenizer.decode, None, console.notice)
                nothing, *ids = _encoded(tokenizer, [_NOTHING, *prompts], name, room)
                np.save(Path(path), _gains(engine, nothing, ids, _replies(tokenizer, replies, name), bar))


def _encoded(tokenizer: Tokenizer, prompts: list[str], engine: str, room: int) -> list[Ids]:
    """A long one loses its middle."""
    if engine == "native":
        encoded = tokenizer.encode_prompts([[{"role": "user", "content": text}] for text in prompts])
    else:
        frame = tokenizer.form(Format.CLASSES).frame
        bodies = (tokenizer.engine.encode([text], False)[0].tolist() for text in prompts)
        encoded = [[*frame.start, *body, *frame.end] or [tokenizer.eos_id] for body in bodies]
    return [ids if len(ids) <= room else ids[: room - room // 3] + ids[-(room // 3) :] for ids in encoded]


def _replies(tokenizer: Tokenizer, replies: list[str], engine: str) -> list[Ids]:
    if engine == "native":
        return [
            tokenizer.encode_reply([{"role": "user", "content": _NOTHING}], x)[:_REPLY_TOKENS]
            for x in replies
        ]
    frame = tokenizer.form(Format.EXCHANGES).frame
    start, end = frame.reply or (frame.start, frame.end)
    return [
        [*start, *tokenizer.target_engine.encode([x], False)[0].tolist(), *end][:_REPLY_TOKENS]
        for x in replies
    ]


def _gains(
    engine: generation.Engine, nothing: Ids, prompts: list[Ids], replies: list[Ids], bar: Any
) -> np.ndarray:
    """How much likelier each reply is after its prompt than after `nothing`, over the root of its length.

    A second column has the same for the prompt before its own, or NaN."""
    found, settings = np.full((len(prompts), 3), np.nan), Settings()
    for start in range(0, len(prompts), _AT_ONCE):
        some = range(start, min(start + _AT_ONCE, len(prompts)))
        for finished in engine.run([Prompt(at, nothing, [replies[at]]) for at in some], settings):
            for prompt, reply in finished:
                found[prompt.id, 2] = reply.get("log_likelihoods", [np.nan])[0]
        shifts = (0,) if start else (0, 1)
        tried = [
            Prompt(at, prompts[at], [replies[(at + shift) % len(replies)] for shift in shifts]) for at in some
        ]
        for prompt, reply in (pair for finished in engine.run(tried, settings) for pair in finished):
            if "error" in reply:
                raise JobFailed(f"the model could not read an example: {reply['error']}")
            for shift, value in enumerate(reply["log_likelihoods"]):
                found[(prompt.id + shift) % len(replies), shift] = value
            bar.update()
    return (found[:, :2] - found[:, 2:]) / np.sqrt(list(map(len, replies)))[:, None]


def _states(model: Any, prompts: list[Ids], bar: Any) -> np.ndarray:
    """The mean of each prompt's hidden states, two thirds up and at the top."""
    import torch

    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    waiting = sorted(range(len(prompts)), key=lambda at: -len(prompts[at]))
    states: dict[int, np.ndarray] = {}
    while waiting:
        size = max(1, _BATCH_TOKENS // len(prompts[waiting[0]]))
        batch, waiting = waiting[:size], waiting[size:]
        rows = [torch.tensor(prompts[at], device=model.device) for at in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        layers = body(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
        chosen = [layers[2 * len(layers) // 3], layers[-1]]
        # A few tokens have states far larger than the rest.
        normed = torch.cat([torch.nn.functional.normalize(x.float(), dim=-1) for x in chosen], -1)
        states.update(
            zip(batch, ((normed * mask[..., None]).sum(1) / mask.sum(1, True)).cpu().numpy(), strict=True)
        )
        bar.update(len(batch))
    return np.stack([states[at] for at in range(len(prompts))])
