"""From a record's fields to an example: a text, a list of messages, or ready tokens."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixtune.config.sources import Records
from mixtune.data.examples import reasoning, unread
from mixtune.data.examples.messages import Messages, decoded, read_message
from mixtune.data.examples.records import Record
from mixtune.data.readers.chunks import BadRecord, Dropped
from mixtune.data.readers.fields import SHAPES, Fields, as_text, fill, listing, named_fields

_PROMPT_ONLY = (("instruction",), ("prompt",))
SIDES = ("chosen", "rejected")
NOT_TEXT = "has bytes that are not valid text. Save the file as UTF-8, or set the source's `encoding`."


@dataclass
class Tokens:
    ids: np.ndarray
    ignored: np.ndarray | None  # Which tokens are not targets; None for plain text.


Example = str | Messages | Tokens


def _list(value: Any, name: str) -> list[Any]:
    value = decoded(value, name)
    if value is not None and not isinstance(value, list):
        raise BadRecord(f"has {type(value).__name__} in '{name}', which must be a list.")
    return value or []


def _said(role: str, text: Any) -> Messages:
    return [{"role": role, "content": as_text(text)}]


def as_context(messages: Messages) -> Messages:
    """Their replies are not trained."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def _replies(messages: Messages) -> Messages:
    return [turn for turn in messages if turn["role"] == "assistant" and turn.get("weight") != 0]


def has_reply(messages: Messages) -> bool:
    return any(
        turn["content"].strip() or "tool_calls" in turn or reasoning.KEY in turn
        for turn in _replies(messages)
    )


def _instruction(fields: Fields) -> Messages:
    messages = []
    for pair in _list(fields.get("history"), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("has an entry of 'history' that is not a [prompt, reply] pair.")
        messages += _said("user", pair[0]) + _said("assistant", pair[1])
    parts = [as_text(fields.get(name)) for name in ("instruction", "input", "context")]
    return messages + _said("user", "\n\n".join(part for part in parts if part.strip()))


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
    def __init__(self, records: Records, where: str) -> None:
        self._where = where
        self._templates = records.templates(where)
        self._raw = getattr(records, "raw", False)
        self.has_templates = bool(self._templates)
        self._named = named_fields(records)
        self.notes: set[str] = set()  # What the last record held that its example does not.

    def _turns(self, value: Any, role: str, name: str) -> Messages:
        if isinstance(value, dict) and (
            (value.get("role") == role and "content" in value) or (name in SIDES and "from" in value)
        ):
            value = [value]
        if isinstance(value, list):
            return [read_message(turn, name, self.notes) for turn in value]
        return _said(role, value)

    def _fill(self, name: str, fields: Fields) -> str:
        return fill(self._templates[name], fields, f"{self._where}.{name}")

    def _recognise(self, fields: Fields, shapes: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        if made := getattr(fields, "shape", None):
            return made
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
                "has 'chosen' and 'rejected', which suit objective=dpo. To train on the chosen reply alone, "
                f"set {self._where}.prompt and .response.",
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
            messages = _said("user", self._fill("prompt", fields))
            # Records to score need not hold a reply.
            if "response" in self._templates and shapes is SHAPES:
                messages += _said("assistant", self._fill("response", fields))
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
        """With the record's system message and tools."""
        if "prompt" not in self._templates:
            if (system := as_text(fields.get("system"))) and messages and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif system.strip() and messages and system.strip() not in messages[0]["content"]:
                self.notes.add("have a 'system' field and another system message, which is the one used")
        if "system" in self._templates:
            messages = messages[1:] if messages and messages[0]["role"] == "system" else messages
            if system := self._fill("system", fields):
                messages.insert(0, {"role": "system", "content": system})
        if messages and "prompt" not in self._templates and (tools := _list(fields.get("tools"), "tools")):
            messages[0]["tools"] = [
                tool
                if isinstance(tool, dict) and "function" in tool
                else {"type": "function", "function": tool}
                for tool in tools
            ]
        return messages

    def example(self, fields: Fields) -> Example:
        """What a record trains on. Raises BadRecord or Dropped."""
        self.notes.clear()
        example = self._shape(fields, SHAPES)
        if isinstance(example, str):
            if "system" in self._templates:
                raise BadRecord(f"is plain text, which has no use for {self._where}.system. Remove that key.")
            if not example or example.isspace():
                raise Dropped("empty text")
        elif isinstance(example, list):
            if not has_reply(example):
                missing = "no reply but 'chosen', for objective=dpo" if fields.get("chosen") else "no reply"
                raise Dropped("empty reply" if _replies(example) else missing)
            asked = [turn["content"].strip() for turn in example if turn["role"] == "user"]
            if asked and not any(asked):
                raise Dropped("empty prompt")
            self.notes.update(unread.remarks(fields, example, self._named, "prompt" in self._templates))
        return example

    def prompt(self, record: Record) -> tuple[Messages | str, str | None]:
        """What a model is given for `record` (text if `raw`), and the reply that was left out of it."""
        try:
            example = self._shape(record.fields, SHAPES[1:-1] + _PROMPT_ONLY + SHAPES[-1:])
            if isinstance(example, Tokens):
                raise BadRecord("is already tokenized, and inference needs text.")
            if isinstance(example, str):
                system = self._fill("system", record.fields) if "system" in self._templates else ""
                example = (_said("system", system) if system else []) + _said("user", example)
            reply = example.pop()["content"] if example and example[-1]["role"] == "assistant" else None
            if not example:
                raise BadRecord("has no message to reply to.")
            if self._raw and len(example) > 1:
                raise BadRecord(f"has several messages, but {self._where}.raw takes one ready prompt.")
            try:
                json.dumps(example, ensure_ascii=False, default=str).encode()
            except UnicodeError:
                raise BadRecord(NOT_TEXT) from None
        except BadRecord as error:
            raise BadRecord(f"{self._where}: {record.place} {error}", error.reason) from None
        messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in example]
        return (messages[0]["content"] if self._raw else messages), reply
