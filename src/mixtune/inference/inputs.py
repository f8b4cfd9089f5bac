"""From a record's prompt to the token ids, or the text, that a model is given."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mixtune.config.inference import Inference
from mixtune.data.examples.plain import prompt_text
from mixtune.data.form import Frame
from mixtune.data.tokenizer.engines import unflatten
from mixtune.errors import UserError
from mixtune.generation.native.prompts import Prompt
from mixtune.inference.ledger import Chat, Ledger, Result

if TYPE_CHECKING:
    from mixtune.data.tokenizer import Tokenizer

# Tokenizing takes some hundred bytes of memory per character, so a prompt is measured before that. It may
# have this many characters, or this many for each token that the model takes.
_LONGEST_PROMPT, _CHARACTERS_PER_TOKEN = 2_000_000, 8
_COUNTED_AT_ONCE = 100_000


class PromptEncoder:
    """`max_length` counts the tokens of prompt and output together. None is no limit."""

    def __init__(
        self, inference: Inference, tokenizer: "Tokenizer", max_length: int | None, ledger: Ledger
    ) -> None:
        self._inference, self._tokenizer = inference, tokenizer
        self._max_length, self._ledger = max_length, ledger
        self._control = inference.data.special_tokens == "control"

    def encode(self, chats: Mapping[int, Chat]) -> list[Prompt]:
        """The prompts that can be run. Each of the others gets its error in the ledger."""
        inference = self._inference
        errors: dict[int, Result] = {}
        cuts: dict[int, int] = {}
        prompts = []
        for prompt in self._tokenize(self._short_enough(chats, errors, cuts), errors):
            room = self._room(prompt)
            fits = self._max_length - room if self._max_length else math.inf
            if len(prompt.tokens) > fits and (inference.on_too_long == "error" or fits < 2):
                errors[prompt.id] = {
                    "error": f"the prompt's {len(prompt.tokens)} tokens and {room} for the output pass "
                    f"the limit of {self._max_length}. Set inference.on_too_long=truncate, or lower "
                    "inference.max_new_tokens."
                    if room
                    else f"the prompt's {len(prompt.tokens)} tokens pass the limit of {self._max_length}. "
                    "Set inference.on_too_long=truncate."
                }
                continue
            if len(prompt.tokens) > fits:
                # The instruction is at one end or the other, and the cue to answer is at the very end.
                start, excess = int(fits) // 2, len(prompt.tokens) - int(fits)
                cuts[prompt.id] = cuts.get(prompt.id, 0) + excess
                del prompt.tokens[start : start + excess]
            prompts.append(prompt)
        self._ledger.save(errors)
        self._ledger.note_truncated(cuts)
        return prompts

    def whole(self, position: int, chat: Chat) -> Prompt:
        """One prompt, however long."""
        return self._prompts({position: chat})[0]

    def _room(self, prompt: Prompt) -> int:
        return prompt.room(self._inference.max_new_tokens)

    def _short_enough(
        self, chats: Mapping[int, Chat], errors: dict[int, Result], cuts: dict[int, int]
    ) -> dict[int, Chat]:
        """The prompts that are short enough to tokenize, or could be cut to that."""
        limit = max(_LONGEST_PROMPT, _CHARACTERS_PER_TOKEN * (self._max_length or 0))
        truncates = self._inference.on_too_long == "truncate" and self._max_length
        kept = {}
        for position, chat in chats.items():
            turns = [{"content": chat}] if isinstance(chat, str) else chat
            if (excess := _characters(chat) - limit) > 0:
                longest = max(turns, key=lambda turn: len(turn["content"]))
                text = longest["content"]
                if not truncates or len(text) <= excess:
                    hint = "Shorten it, or set inference.on_too_long=truncate"
                    advice = "Shorten it" if truncates else hint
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
        return sum(len(self._tokenizer.engine.encode([piece], False)[0]) for piece in pieces)

    def _tokenize(self, chats: Mapping[int, Chat], errors: dict[int, Result]) -> list[Prompt]:
        try:
            return self._prompts(chats)
        except Exception as error:  # Templates and tokenizers are the user's, and fail in any way.
            items = list(chats.items())
            if len(items) == 1:
                errors[items[0][0]] = {"error": f"the prompt could not be tokenized: {error}"}
                return []
        middle = len(items) // 2
        return self._tokenize(dict(items[:middle]), errors) + self._tokenize(dict(items[middle:]), errors)

    def _prompts(self, chats: Mapping[int, Chat]) -> list[Prompt]:
        tokenizer, choices = self._tokenizer, self._inference.choices or ()
        encoded = tokenizer.encode_prompts(list(chats.values()), self._control)
        return [
            Prompt(position, tokens, [tokenizer.encode_reply(chat, text, self._control) for text in choices])
            for (position, chat), tokens in zip(chats.items(), encoded, strict=True)
        ]

    def as_text(self, prompts: list[Prompt]) -> dict[int, str]:
        """For a server that tokenizes for itself: the text from which it gets each prompt's very tokens."""
        stock = self._tokenizer.hf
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
        self._ledger.save(errors)
        return texts


class PlainEncoder(PromptEncoder):
    """For a model without a chat template, whose output takes none of its prompt's positions."""

    def __init__(self, frame: Frame, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._frame, data = frame, self._inference.data
        self._control |= self._tokenizer.joins_pair(data.text or data.prompt)

    def _room(self, prompt: Prompt) -> int:
        return 0

    def _framed(self, texts: list[str], are_replies: bool = False) -> list[list[int]]:
        frame, tokenizer = self._frame, self._tokenizer
        start, end = map(list, (are_replies and frame.reply) or (frame.start, frame.end))
        engine = tokenizer.target_engine if are_replies else tokenizer.engine
        bodies = unflatten(engine.encode(texts, self._control))
        if self._control:  # A text may then already contain its start and end tokens.
            bodies = [body[len(start) :] if body[: len(start)] == start else body for body in bodies]
            bodies = [body[: -len(end)] if body[-len(end) :] == end else body for body in bodies]
        return [start + body + end for body in bodies]

    def _prompts(self, chats: Mapping[int, Chat]) -> list[Prompt]:
        texts = [chat if isinstance(chat, str) else prompt_text(chat) for chat in chats.values()]
        choices = self._framed(self._inference.choices, True) if self._inference.choices else []
        pairs = zip(chats, self._framed(texts), strict=False)
        return [Prompt(position, tokens, choices) for position, tokens in pairs]


def _characters(value: Any) -> int:
    """In a prompt's messages, tool calls and schemas."""
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
