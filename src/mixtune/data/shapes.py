"""From a record's fields to an example: a text, a list of messages, or ready tokens."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixtune.config.sources import Records
from mixtune.data.chat import Messages
from mixtune.data.chunks import BadRecord, Dropped
from mixtune.data.fields import SHAPES, Fields, as_text, fill, listing
from mixtune.data.records import Record

_ROLES = {name: name for name in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "developer": "system", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")
_PROMPT_ONLY = (("instruction",), ("prompt",))
NOT_TEXT = "has bytes that are not valid text. Save the file as UTF-8, or set the source's `encoding`."


@dataclass
class Tokens:
    ids: np.ndarray
    ignored: np.ndarray | None  # Which tokens are not targets; None for plain text.


Example = str | Messages | Tokens


def _decoded(value: Any, name: str) -> Any:
    """Tables, and some JSON sets, hold nested values as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadRecord(f"has text in '{name}' that is not valid JSON.") from None


def _list(value: Any, name: str) -> list[Any]:
    value = _decoded(value, name)
    if value is not None and not isinstance(value, list):
        raise BadRecord(f"has {type(value).__name__} in '{name}', which must be a list.")
    return value or []


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return as_text(value)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        raise BadRecord("has a message part that is not text. Only text can be trained on.")
    return "".join(part["text"] for part in value)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("has a tool call without a name.")
    arguments = _decoded(function.get("arguments"), "arguments") or {}
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(turn: Any, name: str) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise BadRecord(f"has an entry of '{name}' that is not a message with a role and content.")
    speaker = as_text(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(f"has a message with the role '{speaker[:40]}'. Use system, user, assistant or tool.")
    if "content" not in turn and "value" not in turn and not turn.get("tool_calls"):
        raise BadRecord(f"has a message without content {listing(turn)}.", "missing field")
    content = turn.get("content") or turn.get("value", turn.get("content"))
    message: dict[str, Any] = {"role": _ROLES[speaker], "content": _content(content)}
    calls = None
    if speaker == "function_call":
        calls, message["content"] = _decoded(content, "function_call"), ""
    if len(turn) > 2:
        message |= {key: as_text(turn[key]) for key in _PASSED_ON if turn.get(key) is not None}
        calls = calls or _decoded(turn.get("tool_calls") or turn.get("function_call"), "tool_calls")
        if turn.get("weight") == 0:
            message["weight"] = 0
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _turns(value: Any, role: str, name: str) -> Messages:
    if isinstance(value, list):
        return [_message(turn, name) for turn in value]
    return [{"role": role, "content": as_text(value)}]


def _instruction(fields: Fields) -> Messages:
    messages = []
    for pair in _list(fields.get("history"), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("has an entry of 'history' that is not a [prompt, reply] pair.")
        messages += _turns(as_text(pair[0]), "user", "") + _turns(as_text(pair[1]), "assistant", "")
    parts = [as_text(fields.get(name)) for name in ("instruction", "input", "context")]
    return messages + _turns("\n\n".join(part for part in parts if part.strip()), "user", "")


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

    def _fill(self, name: str, fields: Fields) -> str:
        return fill(self._templates[name], fields, f"{self._where}.{name}")

    def _recognise(self, fields: Fields, shapes: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        if made := getattr(fields, "shape", None):
            return made
        # In a columnar file that mixes shapes, a record has the other shapes' keys too, as nulls.
        empty = None
        for shape in shapes:
            if shape[0] in fields and shape[-1] in fields:
                if fields[shape[0]] is not None:
                    return shape
                empty = empty or shape
        if empty:
            return empty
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
            messages = _turns(self._fill("prompt", fields), "user", "")
            # Records to score need not hold a reply.
            if "response" in self._templates and shapes is SHAPES:
                messages += _turns(self._fill("response", fields), "assistant", "")
        else:
            first, *reply = self._recognise(fields, shapes)
            if first == "text":
                return as_text(fields["text"])
            if first == "input_ids":
                return _tokens(fields)
            if first == "instruction":
                messages = _instruction(fields)
            elif first == "prompt":
                messages = _turns(fields["prompt"], "user", first)
                messages = [
                    turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages
                ]
            else:
                messages = _turns(_list(fields[first], first), "", first)
            if reply:
                messages += _turns(fields[reply[0]], "assistant", reply[0])
            if (system := as_text(fields.get("system"))) and messages and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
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
        example = self._shape(fields, SHAPES)
        if isinstance(example, str):
            if "system" in self._templates:
                raise BadRecord(f"is plain text, which has no use for {self._where}.system. Remove that key.")
            if not example or example.isspace():
                raise Dropped("empty text")
        elif isinstance(example, list):
            replies = [turn for turn in example if turn["role"] == "assistant" and turn.get("weight") != 0]
            if not any(turn["content"].strip() or "tool_calls" in turn for turn in replies):
                raise Dropped("empty reply" if replies else "no reply")
            asked = [turn["content"].strip() for turn in example if turn["role"] == "user"]
            if asked and not any(asked):
                raise Dropped("empty prompt")
        return example

    def prompt(self, record: Record) -> tuple[Messages | str, str | None]:
        """What a model is given for `record` (text if `raw`), and the reply that was left out of it."""
        try:
            example = self._shape(record.fields, SHAPES[1:-1] + _PROMPT_ONLY + SHAPES[-1:])
            if isinstance(example, Tokens):
                raise BadRecord("is already tokenized, and inference needs text.")
            if isinstance(example, str):
                system = self._fill("system", record.fields) if "system" in self._templates else ""
                example = (_turns(system, "system", "") if system else []) + _turns(example, "user", "")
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
