"""From a record's fields to an example: a text, a list of messages, or ready tokens."""

import copy
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixtune.config.objective import Format
from mixtune.config.sources import Records
from mixtune.data.examples import reasoning, unread
from mixtune.data.examples.messages import (
    Messages,
    decoded,
    holds_messages,
    read_content,
    read_message,
    read_tool,
)
from mixtune.data.examples.predictions import Prediction
from mixtune.data.examples.records import Record
from mixtune.data.readers.chunks import BadRecord, Dropped
from mixtune.data.readers.fields import SHAPES, Fields, as_text, fill, listing, lookup, named_fields

_PROMPT_ONLY = (("instruction",), ("prompt",))
SIDES = ("chosen", "rejected")
# Other tools' names for the fields of a shape, OpenAI's among them.
_ALIASES = dict.fromkeys(("preferred_output", "chosen_response"), "chosen") | {"functions": "tools"}
_ALIASES |= dict.fromkeys(("non_preferred_output", "rejected_response"), "rejected")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*['"](role|content|from)['"]\s*:""")
NOT_TEXT = "has bytes that are not valid text. Save the file as UTF-8, or set the source's `encoding`."


@dataclass
class Tokens:
    ids: np.ndarray
    ignored: np.ndarray | None  # Which tokens are not targets; None for plain text.


class Sampled(Messages):
    """A conversation that ends in one of a model's replies to it."""


Example = str | Messages | Tokens


def _list(value: Any, name: str) -> list[Any]:
    value = decoded(value, name)
    if value is not None and not isinstance(value, list):
        raise BadRecord(f"has {type(value).__name__} in '{name}', which must be a list.")
    return value or []


def with_usual_names(fields: Fields) -> Fields:
    """The record, with aliased fields also under mixtune's names."""
    request = fields.get("input")
    added = {ours: fields[alias] for alias, ours in _ALIASES.items() if fields.get(alias) is not None}
    if isinstance(request, dict) and "messages" in request:
        added |= {name: request.get(name) for name in ("messages", "tools")}
    if added:
        fields = copy.copy(fields)
        fields.update({name: value for name, value in added.items() if fields.get(name) is None})
    return fields


def _system(value: Any) -> str:
    """Anthropic and Bedrock give it as a list of parts."""
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value)
    return read_content(value)[0] if is_parts else as_text(value)


def _message(role: str, text: Any) -> Messages:
    return [{"role": role, "content": as_text(text)}]


def as_context(messages: Messages) -> Messages:
    """Mark the replies as not trained."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def _replies(messages: Messages) -> Messages:
    return [turn for turn in messages if turn["role"] == "assistant" and turn.get("weight") != 0]


def has_reply(messages: Messages) -> bool:
    replies = _replies(messages)
    return any(turn["content"].strip() or "tool_calls" in turn or reasoning.KEY in turn for turn in replies)


def _instruction(fields: Fields) -> Messages:
    messages = []
    for pair in _list(fields.get("history"), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("has an entry of 'history' that is not a [prompt, reply] pair.")
        messages += _message("user", pair[0]) + _message("assistant", pair[1])
    parts = [as_text(fields.get(name)) for name in ("instruction", "input", "context")]
    return messages + _message("user", "\n\n".join(part for part in parts if part.strip()))


def _integers(fields: Fields, name: str, length: int | None = None) -> np.ndarray:
    try:
        array = np.array(_list(fields[name], name))
    except (ValueError, OverflowError):
        array = np.array([None])
    if array.size and (array.ndim != 1 or array.dtype.kind not in "iub"):
        raise BadRecord(f"has values in '{name}' that are not whole numbers.")
    if length is not None and len(array) != length:
        raise BadRecord(f"has {len(array)} values in '{name}' for {length} input_ids.")
    return array.astype(np.int64).reshape(-1)


def _tokens(fields: Fields) -> Tokens:
    ids = _integers(fields, "input_ids")
    names = ("labels", "completion_mask", "assistant_masks", "attention_mask")
    given = {name: _integers(fields, name, len(ids)) for name in names if fields.get(name) is not None}
    real = given.pop("attention_mask", np.ones_like(ids)) != 0
    labels = given.pop("labels", ids)
    if (real & (labels != ids) & (labels != -100)).any():
        raise BadRecord(
            "has labels that are neither -100 nor the input id at their position. Do not shift them."
        )
    ignored = np.logical_or.reduce([labels == -100, *(mask == 0 for mask in given.values())])[real]
    return Tokens(ids[real], ignored if ignored[1:].any() else None)


class Shaper:
    notes_unread = True  # Whether it looks for fields that are not trained, which takes a third of its time.

    def __init__(self, records: Records, where: str) -> None:
        self._where = where
        self._templates = records.templates(where)
        self._raw = getattr(records, "raw", False)
        self._label: str | None = getattr(records, "label", None)
        self.has_templates = bool(self._templates)
        self._named = named_fields(records)
        self.notes: set[str] = set()  # What the last record held that its example does not.

    def _turns(self, value: Any, role: str, name: str) -> Messages:
        if isinstance(value, dict) and holds_messages(value):
            value = value.get("messages", [value])
        elif isinstance(value, dict) and value.keys() == {"content"} and name in SIDES:
            value = [{"role": role, **value}]
        if isinstance(value, list):
            return [read_message(turn, name, self.notes) for turn in value]
        if isinstance(value, str) and value[:1] == "[" and _MESSAGES_AS_TEXT.match(value):
            self.notes.add(
                f"have a list of messages written out as text in '{name}', which is trained as that text"
            )
        return _message(role, value)

    def _after(self, prompt: Messages, reply: Messages, name: str) -> Messages:
        """The whole conversation. A `reply` that starts before the assistant's turn has the prompt too."""
        if not reply or reply[0]["role"] == "assistant":
            return prompt + reply
        contents = {turn["content"].strip() for turn in reply}
        if "prompt" in self._templates and any(turn["content"].strip() not in contents for turn in prompt):
            raise BadRecord(
                f"has a whole conversation in '{name}', with another prompt than {self._where}.prompt gives. "
                "Name only its reply, as in '{chosen[1].content}'.",
                "prompts differ",
            )
        return reply

    def _given(self, name: str, fields: Fields) -> Any:
        """A filled template: its text, or the messages in the one field that it names."""
        parts = self._templates[name]
        if len(parts) == 3 and not (parts[0] + parts[2]).strip():
            value = lookup(fields, parts[1], f"{self._where}.{name}")
            if not isinstance(value, str) and holds_messages(value):
                return value
        return self._fill(name, fields)

    def _fill(self, name: str, fields: Fields) -> str:
        return fill(self._templates[name], fields, f"{self._where}.{name}")

    def _recognise(self, fields: Fields, shapes: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        if stated := getattr(fields, "shape", None):
            return stated
        # In a columnar file that mixes shapes, a record has the other shapes' keys too, as nulls.
        empty = None
        for shape in shapes:
            if shape[0] in fields and shape[-1] in fields:
                replies_elsewhere = fields[shape[-1]] is None and fields.get("response") is not None
                if fields[shape[0]] is not None and not replies_elsewhere:
                    return shape
                empty = empty or shape
        if empty:
            return empty
        if shapes is SHAPES and all(side in fields for side in SIDES):
            raise BadRecord(
                f"has 'chosen' and 'rejected', which suit {Format.PAIRS.objectives}. To train on the chosen "
                f"reply alone, set {self._where}.prompt and .response.",
                "missing field",
            )
        lists = [name for name, value in fields.items() if isinstance(value, list)]
        keys = "text, or .prompt and .response, to templates" if shapes is SHAPES else "prompt to a template"
        raise BadRecord(
            f"has no known shape {listing(fields)}. Set {self._where}.{keys} such as '{{field}}'."
            + (f" If the records are the list in '{lists[0]}', set {self._where}.field." if lists else ""),
            "missing field",
        )

    def _shape(self, fields: Fields, shapes: tuple[tuple[str, ...], ...]) -> Example:
        if "text" in self._templates:
            return self._fill("text", fields)
        if "prompt" in self._templates:
            messages = as_context(self._turns(self._given("prompt", fields), "user", "prompt"))
            # Records to score need not hold a reply.
            if "response" in self._templates and shapes is SHAPES:
                response = self._turns(self._given("response", fields), "assistant", "response")
                messages = self._after(messages, response, "response")
        else:
            first, *reply = self._recognise(fields, shapes)
            if first == "text":
                return as_text(fields["text"])
            if first == "input_ids":
                return _tokens(fields)
            messages = self._opening(fields, first)
            if reply:
                messages += self._turns(fields[reply[0]], "assistant", reply[0])
        return self._with_system(messages, fields)

    def _opening(self, fields: Fields, name: str) -> Messages:
        """The messages in the first field of a shape."""
        if name == "instruction":
            return _instruction(fields)
        if (name,) in SHAPES:
            return self._turns(_list(fields[name], name), "", name)
        return as_context(self._turns(fields[name], "user", name))

    def _with_system(self, messages: Messages, fields: Fields) -> Messages:
        """Add the record's system message and tools."""
        is_recorded = "system" in fields or "tools" in fields
        if is_recorded and "prompt" in self._templates:  # They do not count if a template writes the prompt.
            is_recorded = not isinstance(self._given("prompt", fields), str)
        if is_recorded:
            if (system := _system(fields.get("system"))) and messages and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif system.strip() and messages and system.strip() not in messages[0]["content"]:
                self.notes.add("have a 'system' field and another system message, which is the one used")
        if "system" in self._templates:
            messages = messages[1:] if messages and messages[0]["role"] == "system" else messages
            if system := self._fill("system", fields):
                messages.insert(0, {"role": "system", "content": system})
        if messages and is_recorded and (tools := _list(fields.get("tools"), "tools")):
            messages[0]["tools"] = list(map(read_tool, tools))
        return messages

    def example(self, fields: Fields) -> Example:
        """What a record trains on. Raises BadRecord or Dropped."""
        self.notes.clear()
        example = self._shape(fields := with_usual_names(fields), SHAPES)
        if isinstance(example, str):
            if "system" in self._templates:
                raise BadRecord(f"is plain text, which has no use for {self._where}.system. Remove that key.")
            if not example or example.isspace():
                raise Dropped("empty text")
            if len(fields) > 1:
                self.notes.update(unread.beside_text(fields, example, self._named, self.has_templates))
        elif isinstance(example, list):
            if not has_reply(example):
                if _replies(example):
                    raise Dropped("empty reply")
                if fields.get("chosen"):
                    raise Dropped(f"no reply but 'chosen', for {Format.PAIRS.objectives}")
                raise Dropped("no reply")
            asked = [turn["content"].strip() for turn in example if turn["role"] == "user"]
            if asked and not any(asked):
                raise Dropped("empty prompt")
            if type(fields) is Prediction:
                return Sampled(example)
            if self.notes_unread:
                self.notes.update(unread.remarks(fields, example, self._named, "prompt" in self._templates))
        return example

    def asked(self, fields: Fields) -> tuple[Messages, str | None]:
        """The messages that a model is to answer, and the reply that was left out of them."""
        example = self._shape(with_usual_names(fields), SHAPES[1:-1] + _PROMPT_ONLY + SHAPES[-1:])
        if isinstance(example, Tokens):
            raise BadRecord("is already tokenized, and inference needs text.")
        if isinstance(example, str):
            system = self._fill("system", fields) if "system" in self._templates else ""
            example = (_message("system", system) if system else []) + _message("user", example)
        reply = example.pop()["content"] if example and example[-1]["role"] == "assistant" else None
        if not example:
            raise BadRecord("has no message to reply to.")
        if self._raw and len(example) > 1:
            raise BadRecord(f"has several messages, but {self._where}.raw takes one ready prompt.")
        try:
            json.dumps(example, ensure_ascii=False, default=str).encode()
        except UnicodeError:
            raise BadRecord(NOT_TEXT) from None
        return [{key: value for key, value in turn.items() if key != "weight"} for turn in example], reply

    def prompt(self, record: Record) -> tuple[Messages | str, str | None]:
        """As `asked`, but text if `raw`. An error names the record."""
        try:
            messages, reply = self.asked(record.fields)
        except BadRecord as error:
            raise BadRecord(f"{self._where}: {record.place} {error}", error.reason) from None
        return (messages[0]["content"] if self._raw else messages), reply


def is_empty(prompt: Messages | str) -> bool:
    """A system message does not make up for a user who says nothing."""
    if isinstance(prompt, str):
        return not prompt.strip()
    asked = [turn for turn in prompt if turn["role"] == "user"] or prompt
    return not any(turn["content"].strip() for turn in asked)


def last_said(prompt: Messages | str | None) -> str:
    """What the user last said."""
    if isinstance(prompt, list):
        return next((turn["content"] for turn in reversed(prompt) if turn["role"] == "user"), "")
    return prompt or ""
