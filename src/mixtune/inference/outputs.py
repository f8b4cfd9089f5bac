"""From what a model wrote, as ids or as a server's text, to a record's reasoning and output."""

import functools
from typing import TYPE_CHECKING

from mixtune.config.inference import Inference
from mixtune.data.examples import reasoning
from mixtune.inference import json_schema
from mixtune.inference.ledger import Result

if TYPE_CHECKING:
    from mixtune.data.tokenizer import Tokenizer


class OutputReader:
    """`tokenizer` is None for a server that takes messages. `chats` says that prompts have a template."""

    def __init__(self, inference: Inference, tokenizer: "Tokenizer | None", chats: bool = True) -> None:
        self._inference, self._tokenizer = inference, tokenizer
        self.schema = json_schema.read(inference.json_schema)
        self._schema_error = None if self.schema is None else json_schema.judge(self.schema)
        # Special tokens are left out of outputs, as servers do, unless the data itself uses them.
        self._keeps_special = inference.data.special_tokens == "control"
        # Only a template that rendered the prompt here can say how the reply goes on from it.
        self._format = None if tokenizer is None or inference.data.raw or not chats else tokenizer.chat.format

    @functools.cached_property
    def reasons(self) -> bool:
        """Whether the model's template has a place for reasoning."""
        return self._tokenizer is not None and reasoning.is_in(self._tokenizer.description.chat_template)

    @property
    def early_stops(self) -> list[str]:
        """The stop strings for a server. It would also end the reasoning at one, before any answer."""
        return [] if self.reasons else self._inference.stop

    @property
    def needs_special_tokens(self) -> bool:
        """In a server's text."""
        return self._keeps_special or self.reasons

    @property
    def loses_reasoning_marks(self) -> bool:
        """Whether a text without special tokens would not show where the reasoning ends."""
        specials = self._tokenizer.description.specials if self._tokenizer else {}
        return self.reasons and any(closing in specials for closing in reasoning.TAGS.values())

    def answer(self, ids: list[int]) -> str:
        """As far as a reply that is still being written has one."""
        return self.so_far(ids)[1]

    def so_far(self, ids: list[int]) -> tuple[str | None, str]:
        """The reasoning and the answer of a reply that is still being written."""
        return self._read_ids(ids, finished=False)

    def from_ids(self, ids: list[int], finish: str | None) -> Result:
        if self._schema_error and self._tokenizer:  # All of it is the JSON, whatever tags its strings hold.
            return self._result(None, self._tokenizer.decode(ids), finish)
        return self._result(*self._read_ids(ids, finish != "length"), finish)

    def from_text(self, text: str, finish: str | None, thought: str | None = None) -> Result:
        """`thought` is reasoning that the server has already set apart."""
        if not isinstance(text, str) or not isinstance(thought, str | None):
            raise TypeError(f"{text!r:.80} is not text")
        if thought is not None:
            return self._result(thought.strip(), text.lstrip(), finish)
        if self._schema_error and not self._schema_error(text):
            return self._result(None, text, finish)
        parts = self._split(text, finish != "length")
        return self._result(*self._without_special(*parts) if self.reasons else parts, finish)

    def _read_ids(self, ids: list[int], finished: bool) -> tuple[str | None, str]:
        tokenizer = self._tokenizer
        assert tokenizer
        if self._format:
            return tokenizer.read_reply(ids, self._keeps_special, finished)
        return self._without_special(*self._split(tokenizer.decode(ids), finished))

    def _without_special(self, thought: str | None, text: str) -> tuple[str | None, str]:
        if self._tokenizer is None or self._keeps_special:
            return thought, text
        return thought and self._tokenizer.specials.sub("", thought), self._tokenizer.specials.sub("", text)

    def _split(self, text: str, finished: bool) -> tuple[str | None, str]:
        if self._format:
            return self._format.read(text, finished)
        # A block that is closed but never opened was opened by the prompt.
        before, closed, _ = text.partition(reasoning.CLOSE)
        return reasoning.split(text, opened=bool(closed) and reasoning.OPEN not in before)

    def _result(self, thought: str | None, text: str, finish: str | None) -> Result:
        # Servers differ in whether they return a stop string, so it is cut here for all.
        ends = [text.index(stop) for stop in self._inference.stop if stop in text]
        result: Result = {"output": text[: min(ends, default=None)]}
        if self._schema_error and finish != "length" and (problem := self._schema_error(text)):
            return {"error": f"the output does not fit inference.json_schema, as {problem}: {text!r:.200}"}
        if thought:
            result["reasoning"] = thought
        return result | {"unfinished": True} if finish == "length" and not ends else result
