"""One tokenizer for preparing, training, export and inference, whatever library is behind it."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.config.objective import Format
from mixtune.config.training import Model
from mixtune.data.chat.template import ChatTemplate, Rendered
from mixtune.data.examples import reasoning
from mixtune.data.examples.messages import Messages
from mixtune.data.form import Form, Frame
from mixtune.data.readers.chunks import BadRecord
from mixtune.data.tokenizer.description import (
    Description,
    added_ids,
    describe_custom,
    describe_transformers,
    given_template,
    has_token_types,
    is_transformers,
    load,
    source_of,
)
from mixtune.data.tokenizer.engines import Engine, Flat, PythonEngine, RustEngine, any_of, flatten, unflatten
from mixtune.errors import UserError
from mixtune.redaction import public

CUSTOM_FILE = "mixtune_tokenizer.json"
FORMAT_VERSION = 1
# Inserted into a special token in a message's text, so that it is encoded as plain text.
_GUARD = "\ufdd0\ufdd1"
_PLAIN_TEXT = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}


class Tokenizer:
    def __init__(self, description: Description, model: Model, loaded: Any = None) -> None:
        """`model` says how to load the library's tokenizer, if it is needed and `loaded` is None."""
        self.description, self.model = description, model
        self.vocab_size, self.eos_id = description.vocab_size, description.eos_id
        self.specials = any_of(description.specials)
        self.special_ids = frozenset(description.specials.values())
        self._starts = {token[0] for token in description.specials}
        if loaded is not None:
            self._loaded = loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.description, self.model)

    @cached_property
    def _loaded(self) -> Any:
        return load(self.model)

    @property
    def hf(self) -> Any:
        """The transformers tokenizer, or None for a custom one."""
        return self._loaded if is_transformers(self._loaded) else None

    @cached_property
    def engine(self) -> Engine:
        if self.description.definition:
            return RustEngine(self.description.definition)
        encode, decode = self._loaded.encode, self._loaded.decode
        if self.hf is not None:
            encode = partial(encode, **_PLAIN_TEXT)
        return PythonEngine(encode, decode, self.description.specials)

    @cached_property
    def target_engine(self) -> Engine:
        """For an encoder-decoder's replies, which Marian tokenizes with another model than its prompts."""
        if self.description.definition or self.hf is None:
            return self.engine
        encode, specials = partial(self.hf, **_PLAIN_TEXT), self.description.specials
        return PythonEngine(lambda text: encode(text_target=text)["input_ids"], self.hf.decode, specials)

    @cached_property
    def id_limit(self) -> int:
        """Marian's replies may have a vocabulary of their own."""
        target_vocab = () if self.description.definition else getattr(self._loaded, "target_encoder", ())
        return max(self.vocab_size, len(target_vocab))

    @property
    def unknown_id(self) -> int | None:
        """The unknown token's id. Byte-level tokenizers reuse another token for it, and never produce it."""
        variables = dict(self.description.variables)
        unknown = variables.pop("unk_token", None)
        return None if unknown in variables.values() else self.description.specials.get(unknown or "")

    @property
    def language_id(self) -> int | None:
        """The language token that a reply must start with, if the tokenizer has one."""
        start = added_ids(self.hf, "text_target")[0] if hasattr(self.hf, "tgt_lang") else ()
        return start[0] if start else None

    def joins_pair(self, template: str | None) -> bool:
        """Whether a classifier's template puts the separator between two texts, as `{a} [SEP] {b}` does."""
        separator = self.description.variables.get("sep_token")
        return bool(separator and template and separator in template)

    def form(self, kind: Format) -> Form:
        """Raises UserError if the tokenizer does not suit this format."""
        if kind.has_chat_template:
            if "eos_token" not in self.description.variables:
                raise UserError(
                    "the tokenizer has no end token, so it is not a causal model's. Set model.tokenizer.name."
                )
            return Form(kind)
        start, end = added_ids(self.hf) if self.hf else (self.description.start_ids, [self.eos_id])
        mask = self.hf.mask_token_id if self.hf else getattr(self._loaded, "mask_id", None)
        if kind is Format.TEXTS and (mask is None or len(start) != 1 or len(end) != 1):
            raise UserError(
                f"{Format.TEXTS.objectives} needs a tokenizer that has a mask token, and puts one token "
                "before a text and one after it, as BERT's does. Set model.tokenizer.name."
            )
        if kind is Format.EXCHANGES and not end:
            end = [self.eos_id]  # Else no reply would learn to stop.
        pad = self.eos_id if not self.hf or self.hf.pad_token_id is None else self.hf.pad_token_id
        specials = tuple(sorted(self.description.specials.values()))
        reply = None
        if kind is Format.EXCHANGES and self.hf:
            target = added_ids(self.hf, "text_target")
            if target != added_ids(self.hf):
                reply = tuple(target[0]), tuple(target[1])
        has_types = kind is not Format.EXCHANGES and bool(self.hf and end) and has_token_types(self.hf)
        return Form(kind, Frame(tuple(start), tuple(end), mask, specials, pad, reply, has_types))

    def _template(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self.description.variables, any_of(self.description.markers))

    @cached_property
    def chat(self) -> ChatTemplate:
        return self._template(self.description.chat_template)

    @cached_property
    def _tool_chat(self) -> ChatTemplate:
        return self._template(self.description.tool_template) if self.description.tool_template else self.chat

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every id that ends a reply or a text."""
        ends = [*self.chat.format.end_tokens, *self._tool_chat.format.end_tokens]
        return list(dict.fromkeys([self.eos_id, *map(self.description.markers.__getitem__, ends)]))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included. A model may have spare ids, which have no text."""
        return self.engine.decode([int(id) for id in ids if id < self.id_limit])

    def spells_special(self, text: str) -> bool:
        return any(start in text for start in self._starts) and self.specials.search(text) is not None

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.specials.sub(lambda match: match[0][0] + _GUARD + match[0][1:], value)
        if isinstance(value, dict):
            return {self._guarded(name): self._guarded(item) for name, item in value.items()}
        return [self._guarded(item) for item in value] if isinstance(value, list) else value

    def split(self, messages: Messages, guard: bool, generation_prompt: bool = False) -> Rendered:
        """The conversation's rendered examples.

        With `guard`, special tokens in the messages' text will be encoded as plain text."""
        chat = self._tool_chat if messages[0].get("tools") else self.chat
        messages = self.lift_reasoning(messages)
        return chat.split(self._guarded(messages) if guard else messages, generation_prompt)

    def lift_reasoning(self, messages: Messages) -> Messages:
        """Think tags in a reply are markup, not text, even if they are special tokens."""
        return [
            self.chat.format.lift(message, reasoning.CLOSE in self.description.specials)
            if reasoning.CLOSE in message["content"] and message["role"] == "assistant"
            else message
            for message in messages
        ]

    def read_reply(
        self, ids: Sequence[int], keep_special: bool = False, finished: bool = True
    ) -> tuple[str | None, str]:
        """The reasoning and the answer in what a model generated after a rendered conversation.

        `finished` is false for an output that was cut off."""
        thought, answer = self.chat.format.read(self.decode(ids), finished)
        generated = set() if keep_special else set(ids)
        hidden = any_of(text for text, id in self.description.specials.items() if id in generated)
        return thought and hidden.sub("", thought), hidden.sub("", answer)

    @cached_property
    def _adds_prefix_space(self) -> bool:
        """Whether a text's first word is encoded specially, as SentencePiece puts a space before it."""
        first, line, both = unflatten(self.engine.encode(["a", "\n", "\na"], True))
        return both[: len(line)] == line and both[len(line) :] != first

    def _encode_part(self, part: str, before: str, engine: Engine) -> list[int]:
        """The ids of `part` where it follows `before`, which keeps its own ids."""
        if _GUARD not in part:
            return self._encode_after(part, before, engine, True)
        ids: list[int] = []
        for position, piece in enumerate(self.specials.split(part)):
            if position % 2:
                ids.append(self.description.specials[piece])
            elif piece:
                context = "\n" if before or ids else ""
                ids += self._encode_after(piece.replace(_GUARD, ""), context, engine, False)
        return ids

    def _encode_after(self, text: str, before: str, engine: Engine, control: bool) -> list[int]:
        for context in (before[-64:], "\n") if before and self._adds_prefix_space else ():
            alone, together = unflatten(engine.encode([context, context + text], control))
            if together[: len(alone)] == alone:
                return together[len(alone) :]
        return engine.encode([text], control)[0].tolist()

    def encode_parts(self, conversations: list[list[str]], engine: Engine) -> Flat:
        """Encode each part separately, so no token spans the start of a reply or changes its prompt's ids."""
        parts = [part for conversation in conversations for part in conversation]
        if self._adds_prefix_space:
            befores = [before for conversation in conversations for before in ["", *conversation[:-1]]]
            return flatten([self._encode_part(*pair, engine) for pair in zip(parts, befores, strict=True)])
        flat = engine.encode(parts, True)
        if not any(_GUARD in part for part in parts):
            return flat
        encoded = zip(parts, unflatten(flat), strict=True)
        return flatten(
            [self._encode_part(part, "", engine) if _GUARD in part else ids for part, ids in encoded]
        )

    def _conversations(
        self, chats: list[Messages], control: bool, generation_prompt: bool
    ) -> list[list[str]]:
        try:
            return [self.split(messages, not control, generation_prompt).examples[-1] for messages in chats]
        except BadRecord as error:
            raise BadRecord(f"a conversation {error}", error.reason) from None

    def render_prompt(self, messages: Messages) -> str:
        """The text that the chat template puts before a reply."""
        return "".join(self.split(messages, False, generation_prompt=True).examples[-1])

    def encode_prompts(self, prompts: Sequence[Messages | str], control: bool = False) -> list[list[int]]:
        """The ids that training puts before a reply. A string is a prompt that is already rendered."""
        start = self.description.start_ids
        texts = iter(unflatten(self.engine.encode([text for text in prompts if isinstance(text, str)], True)))
        chats = self._conversations([chat for chat in prompts if not isinstance(chat, str)], control, True)
        parts, sizes = iter(unflatten(self.encode_parts(chats, self.engine))), map(len, chats)
        encoded = []
        for prompt in prompts:
            if isinstance(prompt, str):
                ids = next(texts)
                encoded.append(ids if ids[: len(start)] == start else start + ids)
            else:
                encoded.append([id for _ in range(next(sizes)) for id in next(parts)])
        return encoded

    def encode_reply(self, prompt: Messages | str, reply: str, control: bool = False) -> list[int]:
        """The supervised ids of `reply` after `prompt`, through its end token."""
        if isinstance(prompt, str):
            ids = self._encode_part(reply if control else self._guarded(reply), prompt, self.engine)
            return [*ids, self.eos_id]
        (parts,) = self._conversations([[*prompt, {"role": "assistant", "content": reply}]], control, False)
        return self._encode_part(parts[-2], parts[-3], self.engine)

    def save(self, folder: str | Path) -> None:
        """Write the tokenizer, and the chat template in use, beside an exported model."""
        if self.hf is not None:
            self.hf.save_pretrained(folder)
            return
        args = public(self.model.tokenizer.args, "model.tokenizer.args")
        stored: dict[str, Any] = {"_target_": self.model.tokenizer._target_, "args": args}
        stored |= {"vocab_size": self.vocab_size, "eos_id": self.eos_id}
        files.write_json(Path(folder, CUSTOM_FILE), {"format_version": FORMAT_VERSION, **stored})
        files.write_text(Path(folder, "chat_template.jinja"), self.description.chat_template)


def load_tokenizer(model: Model, folder: str | None = None) -> Tokenizer:
    """The tokenizer that `model` asks for or, with `folder`, the one of that exported model or hub id."""
    if folder is not None and str(folder) != model.name:
        tokenizer = dataclasses.replace(model.tokenizer, name=None)
        model = dataclasses.replace(model, name=str(folder), revision=None, tokenizer=tokenizer)
    marker = Path(source_of(model)[0], CUSTOM_FILE)
    stored = files.read_json(marker) if marker.is_file() else None
    if stored:
        files.check_version(stored, FORMAT_VERSION, marker)
        if not model.tokenizer._target_:
            raise UserError(
                f"{marker.parent} was trained with the custom tokenizer {stored['_target_']}, and "
                "mixtune runs only code that you name. If you trust it, set "
                f"model.tokenizer._target_={stored['_target_']} and the model.tokenizer.args "
                f"that {marker} lists."
            )
    loaded = load(model)
    if is_transformers(loaded):
        return Tokenizer(describe_transformers(loaded), model, loaded)
    saved = marker.with_name("chat_template.jinja")
    template = given_template(model) or (saved.read_text("utf-8") if stored and saved.is_file() else None)
    description = describe_custom(loaded, model, template)
    if stored and (stored["vocab_size"], stored["eos_id"]) != (description.vocab_size, description.eos_id):
        raise UserError(
            f"model.tokenizer._target_ gives another vocabulary than {marker.parent} was trained with. "
            f"Use the model.tokenizer.args that {marker} lists."
        )
    return Tokenizer(description, model, loaded)
