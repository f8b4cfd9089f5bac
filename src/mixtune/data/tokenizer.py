"""One tokenizer for preparing, training, export and inference, whatever library is behind it."""

import copy
import dataclasses
import json
import operator
import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.config.training import Model
from mixtune.data.chat import PLAIN_TEMPLATE, ChatTemplate, Messages
from mixtune.data.chunks import BadRecord
from mixtune.data.engines import Engine, Flat, PythonEngine, RustEngine, any_of, flatten, unflatten
from mixtune.data.streams import blame
from mixtune.errors import UserError
from mixtune.imports import load_target

CUSTOM_FILE = "mixtune_tokenizer.json"
FORMAT_VERSION = 1
# Put inside a special token that a message spells, so that it survives the template as plain text.
_GUARD = "\ufdd0\ufdd1"


@dataclasses.dataclass
class Description:
    """All that decides a tokenizer's ids. With `definition`, it works without importing transformers."""

    definition: str | None  # tokenizer.json, where `tokenizers` is behind it.
    vocab_size: int
    eos_id: int
    start_ids: list[int]  # What the tokenizer puts in front of a text.
    specials: dict[str, int]
    markers: dict[str, int]  # The special tokens, and other added ones that could end a reply.
    variables: dict[str, str]  # `eos_token` and the like, for the chat template.
    chat_template: str
    tool_template: str | None = None


class Tokenizer:
    def __init__(self, description: Description, model: Model, loaded: Any = None) -> None:
        """`model` says how to load the library's own object, should that be needed and not be `loaded`."""
        self.description, self.model = description, model
        self.vocab_size, self.eos_id = description.vocab_size, description.eos_id
        self.specials = any_of(description.specials)
        self._starts = {token[0] for token in description.specials}
        if loaded is not None:
            self._loaded = loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.description, self.model)

    @cached_property
    def _loaded(self) -> Any:
        return _load(self.model)

    @property
    def hf(self) -> Any:
        """The transformers tokenizer, or None for a custom one."""
        return self._loaded if _is_transformers(self._loaded) else None

    @cached_property
    def engine(self) -> Engine:
        if self.description.definition:
            return RustEngine(self.description.definition)
        encode, decode = self._loaded.encode, self._loaded.decode
        if self.hf is not None:
            encode = partial(encode, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return PythonEngine(encode, decode, self.description.specials)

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
        return list(
            dict.fromkeys([self.eos_id, *map(self.description.markers.__getitem__, self.chat.end_tokens)])
        )

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included. A model may have spare ids, which have no text."""
        return self.engine.decode([int(id) for id in ids if id < self.vocab_size])

    def spells_special(self, text: str) -> bool:
        return any(start in text for start in self._starts) and self.specials.search(text) is not None

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.specials.sub(lambda match: match[0][0] + _GUARD + match[0][1:], value)
        if isinstance(value, dict):
            return {self._guarded(name): self._guarded(item) for name, item in value.items()}
        return [self._guarded(item) for item in value] if isinstance(value, list) else value

    def split(
        self, messages: Messages, guard: bool, generation_prompt: bool = False
    ) -> tuple[list[str], list[bool]]:
        """The conversation's rendered parts, and which of them are trained on.

        With `guard`, special tokens that the messages spell will be encoded as plain text."""
        chat = self._tool_chat if messages[0].get("tools") else self.chat
        messages, tools = chat.adapt(self._guarded(messages) if guard else messages)
        parts = chat.split(messages, tools, generation_prompt)
        trained = [False] * len(parts)
        trained[1::2] = [turn.get("weight") != 0 for turn in messages if turn["role"] == "assistant"]
        if not generation_prompt and messages[-1]["role"] == "assistant" and not chat.end_tokens:
            parts[-2:] = [parts[-2] + parts[-1] + self.description.variables["eos_token"], ""]
        return parts, trained

    @cached_property
    def _marks_start(self) -> bool:
        """Whether a text's first word is encoded specially, as SentencePiece puts a space before it."""
        first, line, both = unflatten(self.engine.encode(["a", "\n", "\na"], True))
        return both[: len(line)] == line and both[len(line) :] != first

    def _encode_part(self, part: str, before: str, engine: Engine) -> list[int]:
        """The ids of `part` where it follows `before`, which keeps its own ids."""
        if _GUARD in part:
            ids: list[int] = []
            for position, piece in enumerate(self.specials.split(part)):
                if position % 2:
                    ids.append(self.description.specials[piece])
                elif piece:
                    ids += self._following(
                        piece.replace(_GUARD, ""), "\n" if before or ids else "", engine, False
                    )
            return ids
        return self._following(part, before, engine, True)

    def _following(self, text: str, before: str, engine: Engine, control: bool) -> list[int]:
        for context in (before[-64:], "\n") if before and self._marks_start else ():
            alone, together = unflatten(engine.encode([context, context + text], control))
            if together[: len(alone)] == alone:
                return together[len(alone) :]
        return engine.encode([text], control)[0].tolist()

    def encode_parts(self, conversations: list[list[str]], engine: Engine) -> Flat:
        """Each part is encoded apart, so no token spans the start of a reply or changes its prompt's ids."""
        parts = [part for conversation in conversations for part in conversation]
        if not self._marks_start and not any(_GUARD in part for part in parts):
            return engine.encode(parts, True)
        befores = [before for conversation in conversations for before in ["", *conversation[:-1]]]
        if self._marks_start:
            return flatten([self._encode_part(*pair, engine) for pair in zip(parts, befores, strict=True)])
        encoded = unflatten(engine.encode(parts, True))
        for position, part in enumerate(parts):
            if _GUARD in part:
                encoded[position] = self._encode_part(part, befores[position], engine)
        return flatten(encoded)

    def _conversations(
        self, chats: list[Messages], control: bool, generation_prompt: bool
    ) -> list[list[str]]:
        try:
            return [self.split(messages, not control, generation_prompt)[0] for messages in chats]
        except BadRecord as error:
            raise BadRecord(f"a conversation {error}", error.reason) from None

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
            return [
                *self._encode_part(reply if control else self._guarded(reply), prompt, self.engine),
                self.eos_id,
            ]
        (parts,) = self._conversations([[*prompt, {"role": "assistant", "content": reply}]], control, False)
        return self._encode_part(parts[-2], parts[-3], self.engine)

    def save(self, folder: str | Path) -> None:
        """Write the tokenizer, and the chat template in use, beside an exported model."""
        if self.hf is not None:
            self.hf.save_pretrained(folder)
            return
        stored: dict[str, Any] = {
            "_target_": self.model.tokenizer._target_,
            "args": self.model.tokenizer.args,
        }
        stored |= {"vocab_size": self.vocab_size, "eos_id": self.eos_id}
        files.write_json(Path(folder, CUSTOM_FILE), {"format_version": FORMAT_VERSION, **stored})
        files.write_text(Path(folder, "chat_template.jinja"), self.description.chat_template)


def _is_transformers(loaded: Any) -> bool:
    return any(base.__name__ == "PreTrainedTokenizerBase" for base in type(loaded).__mro__)


def source_of(model: Model) -> tuple[str, str | None]:
    """The hub id or folder of the tokenizer, and its revision."""
    return (model.tokenizer.name, None) if model.tokenizer.name else (model.name, model.revision)


def _load(model: Model) -> Any:
    if target := model.tokenizer._target_:
        build = load_target(target, "model.tokenizer._target_")
        with blame(f"model.tokenizer._target_: {target}"):
            loaded = build(**copy.deepcopy(model.tokenizer.args))
    else:
        from transformers import AutoTokenizer

        name, revision = source_of(model)
        try:
            loaded = AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=model.trust_remote_code
            )
        except Exception as error:
            raise UserError(
                f"cannot load the tokenizer of '{name}': {error}\n"
                "Check model.name, or set model.tokenizer.name."
            ) from None
        if len(loaded) <= len(loaded.added_tokens_decoder):  # What transformers makes of missing files.
            raise UserError(f"'{name}' holds no tokenizer. Set model.tokenizer.name.")
    if _is_transformers(loaded):
        starts = _start_ids(loaded) == [loaded.bos_token_id]
        loaded.chat_template = given_template(model) or loaded.chat_template or _plain_template(starts)
    return loaded


def _plain_template(starts: bool) -> str:
    return ("{{ bos_token }}" if starts else "") + PLAIN_TEMPLATE


def given_template(model: Model) -> str | None:
    template = model.chat_template
    if template and os.path.isfile(template):
        with blame(f"model.chat_template: reading {template}"):
            return Path(template).read_text(encoding="utf-8-sig")
    if template and "{{" not in template and "{%" not in template:
        raise UserError(f"model.chat_template: '{template}' is neither a file nor a Jinja template.")
    return template


def _start_ids(hf: Any) -> list[int]:
    bare, whole = hf.encode("a", add_special_tokens=False), hf.encode("a")
    return next((whole[:at] for at in range(len(whole)) if whole[at : at + len(bare)] == bare), [])


def _describe_transformers(hf: Any) -> Description:
    if hf.eos_token_id is None:
        raise UserError(
            "the tokenizer has no end token, so it is not a causal model's. Set model.tokenizer.name."
        )
    definition = None
    if type(getattr(hf, "backend_tokenizer", None)).__module__ == "tokenizers":
        parsed = json.loads(hf.backend_tokenizer.to_str())
        definition = json.dumps(parsed | {"truncation": None, "padding": None, "post_processor": None})
    added = hf.added_tokens_decoder
    specials = {token.content: id for id, token in added.items() if token.special} | {
        hf.eos_token: hf.eos_token_id
    }
    bracketed = {token.content: id for id, token in added.items() if token.content.startswith(("<", "["))}
    templates = hf.chat_template if isinstance(hf.chat_template, dict) else {"default": hf.chat_template}
    if "default" not in templates:
        raise UserError("the model has several chat templates and no default. Set model.chat_template.")
    return Description(
        definition=definition,
        vocab_size=max(hf.get_vocab().values()) + 1,
        eos_id=hf.eos_token_id,
        start_ids=_start_ids(hf),
        specials=dict(sorted(specials.items())),
        markers=dict(sorted((bracketed | specials).items())),
        variables={
            name: token for name, token in sorted(hf.special_tokens_map.items()) if isinstance(token, str)
        },
        chat_template=templates["default"],
        tool_template=templates.get("tool_use"),
    )


def _describe_custom(custom: Any, model: Model, template: str | None) -> Description:
    where = f"model.tokenizer._target_: {model.tokenizer._target_}"
    missing = [name for name in ("encode", "decode", "vocab_size", "eos_id") if not hasattr(custom, name)]
    if missing:
        raise UserError(
            f"{where} has no {', '.join(missing)}. A tokenizer needs encode(text) -> ids, "
            "decode(ids) -> text, vocab_size and eos_id."
        )
    with blame(where):
        vocab_size, eos_id = operator.index(custom.vocab_size), operator.index(custom.eos_id)
        start_ids = [] if getattr(custom, "bos_id", None) is None else [operator.index(custom.bos_id)]
        specials = {
            str(name): operator.index(id) for name, id in getattr(custom, "special_tokens", {}).items()
        }
    variables = {}
    for name, id in [("eos", eos_id), *(("bos", id) for id in start_ids)]:
        variables[f"{name}_token"] = next((text for text in specials if specials[text] == id), f"<|{name}|>")
        specials[variables[f"{name}_token"]] = id
    if not all(0 <= id < vocab_size for id in specials.values()):
        raise UserError(f"{where} has a special token outside its vocab_size of {vocab_size}: {specials}.")
    template = template or getattr(custom, "chat_template", None) or _plain_template(bool(start_ids))
    return Description(None, vocab_size, eos_id, start_ids, specials, specials, variables, template)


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
    loaded = _load(model)
    if _is_transformers(loaded):
        return Tokenizer(_describe_transformers(loaded), model, loaded)
    saved = marker.with_name("chat_template.jinja")
    template = given_template(model) or (saved.read_text("utf-8") if stored and saved.is_file() else None)
    description = _describe_custom(loaded, model, template)
    if stored and (stored["vocab_size"], stored["eos_id"]) != (description.vocab_size, description.eos_id):
        raise UserError(
            f"model.tokenizer._target_ gives another vocabulary than {marker.parent} was trained with. "
            f"Use the model.tokenizer.args that {marker} lists."
        )
    return Tokenizer(description, model, loaded)
