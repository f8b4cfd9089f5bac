"""A loaded model that answers one conversation at a time, and tells what it has written so far."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from mixtune import console, generation
from mixtune.config.inference import Inference
from mixtune.config.training import Model
from mixtune.data.readers.chunks import BadRecord
from mixtune.errors import JobFailed, UserError
from mixtune.inference import length
from mixtune.inference.ledger import Chat, Ledger, Result
from mixtune.inference.targets.local import target
from mixtune.inference.work import Work
from mixtune.models import llama_cpp
from mixtune.models.locate import ModelInfo

Watch = Callable[[str | None, str], None]  # It gets the reasoning and the answer so far.
_MOST_TOKENS = 4096  # Of an answer, unless inference.max_new_tokens is set.


class Speaker(Protocol):
    remembers: bool  # Whether it reads the earlier turns. A classifier does not.

    def reply(self, chat: Chat, turn: int, watch: Watch) -> Result: ...


@contextmanager
def opened(inference: Inference, model: Model, info: ModelInfo, seed: int) -> Iterator[Speaker]:
    if info.is_gguf:
        with llama_cpp.served(info.name, inference.max_length) as server:
            yield _LlamaCpp(server, inference, model, seed)
    else:
        with Ledger("") as unused:
            yield _Loaded(Work(inference, model, seed, info, unused))


class _Loaded:
    def __init__(self, work: Work[Any]) -> None:
        import torch

        reasons = length.may_reason(work.model, work.tokenizer)
        most = work.inference.max_new_tokens or _MOST_TOKENS * (2 if reasons else 1)
        work.inference = dataclasses.replace(work.inference, max_new_tokens=most)
        self._work, self._settings, self.remembers = work, work.settings(), work.engine == "native"
        model = target.load(work, "cuda:0" if torch.cuda.is_available() else "cpu", work.engine)
        self._engine = generation.find(work.engine).create(model, work.outputs.answer, None, console.notice)

    def reply(self, chat: Chat, turn: int, watch: Watch) -> Result:
        work, most = self._work, self._settings.max_new_tokens
        try:
            prompt = work.inputs.whole(turn, chat)
        except BadRecord as error:
            raise UserError(f"the chat template refuses this: {error}") from None
        if limit := work.max_length:
            if len(prompt.tokens) + self.remembers > limit:
                raise UserError(
                    f"the conversation has {len(prompt.tokens):,} tokens, and the model takes {limit:,}."
                )
            most = min(most, limit - len(prompt.tokens) * self.remembers)
        prompt.watch = lambda ids: watch(*work.outputs.so_far(ids))
        settings = dataclasses.replace(self._settings, max_new_tokens=most)
        ((_, reply),) = (pair for finished in self._engine.run([prompt], settings) for pair in finished)
        if "error" in (result := work.result(reply)):
            raise JobFailed(result["error"])
        return result


@dataclasses.dataclass
class _LlamaCpp:
    server: llama_cpp.Server
    inference: Inference
    model: Model
    seed: int
    remembers = True

    def reply(self, chat: Chat, turn: int, watch: Watch) -> Result:
        inference = self.inference
        request: dict[str, Any] = {
            name: getattr(inference, name) for name in ("temperature", "top_p", "stop")
        }
        request |= {"max_tokens": inference.max_new_tokens or 2 * _MOST_TOKENS, "seed": self.seed + turn}
        if isinstance(chat, str):
            path, request["prompt"] = "/v1/completions", chat
        else:
            path, request["messages"] = "/v1/chat/completions", chat
            request["chat_template_kwargs"] = self.model.chat_template_args
        thought, answer, finish = "", "", None
        with self.server.open(path, stream=True, **request, **llama_cpp.PLAIN_SAMPLING) as events:
            for event in (json.loads(line[6:]) for line in events if line.startswith(b"data: {")):
                for choice in event.get("choices", ()):
                    new = choice.get("delta") or {"content": choice.get("text")}
                    thought += new.get("reasoning_content") or ""
                    answer += new.get("content") or ""
                    finish = choice.get("finish_reason") or finish
                    watch(thought, answer)
                if "error" in event:
                    raise JobFailed(f"{llama_cpp.SERVER} gave up: {event['error']}")
        if finish is None:
            raise JobFailed(f"{llama_cpp.SERVER} stopped in the middle of its answer.")
        return {"output": answer, "reasoning": thought, "unfinished": finish == "length"}
