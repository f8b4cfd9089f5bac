"""What the job hands to a target, and the way from prompts to tokens and back that all targets share."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mixtune import console
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.inference.engines.native.prompts import Prompt, Reply, Settings
from mixtune.inference.ledger import Chat, Ledger, Result
from mixtune.inference.outputs import OutputReader
from mixtune.models.locate import ModelInfo

if TYPE_CHECKING:
    from mixtune.data.tokenizer import Tokenizer

# Tokenizing takes some hundred bytes of memory per character, so a prompt is measured before that. It may
# have this many characters, or this many for each token that the model takes.
_LONGEST_PROMPT, _CHARACTERS_PER_TOKEN = 2_000_000, 8
_COUNTED_AT_ONCE = 100_000


@dataclasses.dataclass
class Work:
    config: Config
    model: ModelInfo | None  # None for a server that takes messages.
    ledger: Ledger

    def to_dict(self) -> dict[str, Any]:
        model = self.model and dataclasses.asdict(self.model)
        return {"config": self.config.to_dict(), "model": model, "ledger": str(self.ledger.path)}

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Work":
        model = values["model"] and ModelInfo(**values["model"])
        return Work(Config.from_dict(values["config"]), model, Ledger(values["ledger"]))

    @property
    def found(self) -> ModelInfo:
        assert self.model
        return self.model

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        from mixtune.data.tokenizer import load_tokenizer

        folder = self.found.name if self.found.has_tokenizer else self.found.weights
        return load_tokenizer(self.config.model, folder)

    @property
    def _control(self) -> bool:
        return self.config.inference.data.special_tokens == "control"

    @functools.cached_property
    def outputs(self) -> OutputReader:
        return OutputReader(self.config.inference, self.tokenizer if self.model else None)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        specials = self.tokenizer.description.specials
        stop_ids = {
            *self.tokenizer.stop_ids,
            *(specials[stop] for stop in self.config.inference.stop if stop in specials),
        }
        # The model's own end ids are those of its own tokenizer.
        if not (self.config.model.tokenizer.name or self.config.model.tokenizer._target_):
            stop_ids.update(self.found.end_ids)
        return sorted(stop_ids)

    def settings(self, remote: bool = False) -> Settings:
        """A `remote` engine cannot tell reasoning from an answer."""
        inference = self.config.inference
        return Settings(
            max_new_tokens=inference.max_new_tokens,
            stop_ids=self.stop_ids,
            stop=self.outputs.early_stops if remote else inference.stop,
            temperature=inference.temperature,
            top_p=inference.top_p,
            seed=self.config.seed,
        )

    @contextlib.contextmanager
    def progress(self, shown: bool = True) -> Iterator[Callable[..., None]]:
        """A bar over all records. Call what it yields, with any status to show, after saving results."""
        counts, before = self.ledger.counts(), self.ledger.saved()
        name, done = self.config.inference.name, counts.records - counts.owed
        with console.progress(name, counts.records, "record", initial=done, disable=not shown) as bar:

            def refresh(status: str = "") -> None:
                bar.set_postfix_str(status, refresh=False)
                bar.update(done + self.ledger.saved() - before - bar.n)

            yield refresh

    def seed(self, position: int) -> int:
        """For a server. Each record has its own, or equal prompts would get equal samples."""
        return (self.config.seed * 1_000_003 + position) % 2**31

    @property
    def max_length(self) -> int | None:
        inference = self.config.inference
        # A server has a limit of its own, which the model on this machine does not tell.
        return inference.max_length or (None if inference.kind == "server" else self.found.context)

    def encode(self, chats: Mapping[int, Chat]) -> list[Prompt]:
        """The prompts that can be run. Each of the others gets its error in the ledger."""
        inference = self.config.inference
        errors: dict[int, Result] = {}
        cuts: dict[int, int] = {}
        prompts = []
        for prompt in self._tokenize(self._measured(chats, errors, cuts), errors):
            room = prompt.room(inference.max_new_tokens)
            fits = self.max_length - room if self.max_length else math.inf
            if len(prompt.tokens) > fits and (inference.on_too_long == "error" or fits < 2):
                errors[prompt.id] = {
                    "error": f"the prompt's {len(prompt.tokens)} tokens and {room} for the output pass "
                    f"the limit of {self.max_length}. Set inference.on_too_long=truncate, or lower "
                    "inference.max_new_tokens."
                }
                continue
            if len(prompt.tokens) > fits:
                # The instruction is at one end or the other, and the cue to answer is at the very end.
                start, excess = int(fits) // 2, len(prompt.tokens) - int(fits)
                cuts[prompt.id] = cuts.get(prompt.id, 0) + excess
                del prompt.tokens[start : start + excess]
            prompts.append(prompt)
        self.ledger.save(errors)
        self.ledger.note_truncated(cuts)
        return prompts

    def _measured(
        self, chats: Mapping[int, Chat], errors: dict[int, Result], cuts: dict[int, int]
    ) -> dict[int, Chat]:
        """The prompts that are short enough to tokenize, or could be cut to that."""
        limit = max(_LONGEST_PROMPT, _CHARACTERS_PER_TOKEN * (self.max_length or 0))
        truncates = self.config.inference.on_too_long == "truncate" and self.max_length
        kept = {}
        for position, chat in chats.items():
            turns = [{"content": chat}] if isinstance(chat, str) else chat
            if (excess := _characters(chat) - limit) > 0:
                longest = max(turns, key=lambda turn: len(turn["content"]))
                text = longest["content"]
                if not truncates or len(text) <= excess:
                    advice = (
                        "Shorten it" if truncates else "Shorten it, or set inference.on_too_long=truncate"
                    )
                    errors[position] = {
                        "error": f"the prompt is too long: its {limit + excess} characters pass the limit of "
                        f"{limit}. {advice}."
                    }
                    continue
                start = (len(text) - excess) // 2
                longest["content"] = text[:start] + text[start + excess :]
                cuts[position] = self._count(text[start : start + excess])
            kept[position] = turns[0]["content"] if isinstance(chat, str) else chat
        return kept

    def _count(self, text: str) -> int:
        pieces = (text[start : start + _COUNTED_AT_ONCE] for start in range(0, len(text), _COUNTED_AT_ONCE))
        return sum(len(self.tokenizer.engine.encode([piece], False)[0]) for piece in pieces)

    def _tokenize(self, chats: Mapping[int, Chat], errors: dict[int, Result]) -> list[Prompt]:
        tokenizer, choices = self.tokenizer, self.config.inference.choices or ()
        try:
            encoded = tokenizer.encode_prompts(list(chats.values()), self._control)
            return [
                Prompt(
                    position, tokens, [tokenizer.encode_reply(chat, each, self._control) for each in choices]
                )
                for (position, chat), tokens in zip(chats.items(), encoded, strict=True)
            ]
        except Exception as error:  # Templates and tokenizers are the user's, and fail in any way.
            items = list(chats.items())
            if len(items) == 1:
                errors[items[0][0]] = {"error": f"the prompt could not be tokenized: {error}"}
                return []
        middle = len(items) // 2
        return self._tokenize(dict(items[:middle]), errors) + self._tokenize(dict(items[middle:]), errors)

    def as_text(self, prompts: list[Prompt]) -> dict[int, str]:
        """For a server that tokenizes for itself: the text from which it gets each prompt's very tokens."""
        stock = self.tokenizer.hf
        if stock is None:
            raise UserError("a stock server cannot run model.tokenizer._target_, so it must be sent tokens.")
        texts, errors = {}, {}
        for prompt in prompts:
            # Where the tokenizer adds a start token, the text must not bring a second one.
            for tokens in (prompt.tokens, prompt.tokens[1:]):
                text = stock.decode(tokens, clean_up_tokenization_spaces=False)
                if stock(text)["input_ids"] == prompt.tokens:
                    texts[prompt.id] = text
                    break
            else:
                errors[prompt.id] = {
                    "error": "no text gives a server this prompt's tokens. Use a target that takes tokens: "
                    "inference.send=tokens, or inference.container=handler or vllm."
                }
        self.ledger.save(errors)
        return texts

    def result(self, reply: Reply) -> Result:
        """From the engine's reply."""
        if "error" in reply:
            return {"error": str(reply["error"])}
        if choices := self.config.inference.choices:
            best = max(reply["log_likelihoods"])
            odds = [math.exp(value - best) for value in reply["log_likelihoods"]]
            probabilities = {choice: each / sum(odds) for choice, each in zip(choices, odds, strict=True)}
            return {"output": choices[odds.index(1.0)], "probabilities": probabilities}
        return self.outputs.from_ids(reply["tokens"], reply["finish"])


def _characters(value: Any) -> int:
    """In a prompt's messages, tool calls and schemas."""
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
