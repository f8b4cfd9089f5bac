"""Normalise a message, as datasets and APIs write it, to the form that the rest of mixtune reads."""

import json
from typing import Any

from mixtune.data.examples import reasoning
from mixtune.data.readers.chunks import BadRecord
from mixtune.data.readers.fields import as_text, listing

Message = dict[str, Any]
Messages = list[Message]

_ROLES = {name: name for name in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "developer": "system", "function_call": "assistant", "tool_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython", "tool_response"), "tool")
_PASSED_ON = ("name", "tool_call_id")
_CALLS = ("tool_calls", "function_call")
_WEIGHT_KEYS = ("weight", "train", "loss")  # 0 or false makes a reply context only.
_CONTENT_KEYS = ("content", "value", *_CALLS, *reasoning.SPELLINGS)
_KNOWN = frozenset(("role", "from", *_CONTENT_KEYS, *_PASSED_ON, *_WEIGHT_KEYS))


def decoded(value: Any, name: str) -> Any:
    """Tables, and some JSON sets, hold nested values as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadRecord(f"has text in '{name}' that is not valid JSON.") from None


def read_content(value: Any) -> tuple[str, list[str]]:
    """The text, and the reasoning among its parts."""
    if isinstance(value, dict) and value.get("type") == "text":
        value = [value]
    if not isinstance(value, list):
        return as_text(value), []
    texts: list[str] = []
    thoughts: list[str] = []
    for part in value:
        part = part if isinstance(part, dict) else {}
        is_thought = part.get("type") in ("thinking", "reasoning")
        text = (part.get(part["type"]) or part.get("text")) if is_thought else part.get("text")
        if not isinstance(text, str):
            raise BadRecord("has a message part that is not text. Only text can be trained on.")
        (thoughts if is_thought else texts).append(text)
    return "".join(texts), thoughts


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("has a tool call without a name.")
    keys = ("arguments", "parameters", "args", "input")
    given = next((function[key] for key in keys if function.get(key)), None)
    identity = {"id": as_text(call["id"])} if call.get("id") else {}
    arguments = decoded(given, "arguments") or {}
    while isinstance(arguments, str) and arguments.lstrip().startswith(("{", '"')):  # Encoded more than once.
        arguments = decoded(arguments, "arguments") or {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tool(tool: Any) -> dict[str, Any]:
    """Normalise an entry of OpenAI's `tools`, or of its older `functions`, to the `tools` form."""
    tool = decoded(tool, "tools")
    if not isinstance(tool, dict):
        raise BadRecord("has an entry of 'tools' that does not describe a function.")
    tool = tool if "function" in tool else {"type": "function", "function": tool}
    function = decoded(tool["function"], "tools")
    if isinstance(function, dict) and isinstance(function.get("parameters"), str):
        function = function | {"parameters": decoded(function["parameters"], "parameters") or {}}
    return tool | {"function": function}


def holds_messages(value: Any) -> bool:
    """Whether a field is a message, a list of them, or a request that has them under `messages`."""
    value = value.get("messages", value) if isinstance(value, dict) else value
    first = value[0] if isinstance(value, list) and value else value
    role = isinstance(first, dict) and (first.get("role") or first.get("from"))
    is_known = isinstance(role, str) and role.strip().lower() in _ROLES
    return is_known and any(key in first for key in _CONTENT_KEYS)


def read_message(turn: Any, field: str, notes: set[str]) -> Message:
    """`turn` is an entry of the record's `field`. Anything that is ignored is reported in `notes`."""
    if not isinstance(turn, dict):
        raise BadRecord(f"has an entry of '{field}' that is not a message with a role and content.")
    speaker = as_text(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(f"has a message with the role '{speaker[:40]}'. Use system, user, assistant or tool.")
    role, content = _ROLES[speaker], turn.get("content") or turn.get("value", turn.get("content"))
    is_call = speaker in ("function_call", "tool_call")
    if type(content) is str and len(turn) == 2 and not is_call:
        return {"role": role, "content": content}
    if not any(key in turn for key in _CONTENT_KEYS):
        raise BadRecord(f"has a message without content {listing(turn)}.", "missing field")
    calls = decoded(content, speaker) if is_call else None
    if role == "tool" and isinstance(content, list) and not all(_is_part(part) for part in content):
        content = as_text(content)  # A result that is a list, and not a list of parts.
    text, thoughts = ("", []) if is_call else read_content(content)
    message: Message = {"role": role, "content": text}
    message |= {key: as_text(turn[key]) for key in _PASSED_ON if turn.get(key) is not None}
    thoughts += [turn[key] for key in reasoning.SPELLINGS if isinstance(turn.get(key), str)]
    thought = "\n\n".join(dict.fromkeys(filter(None, map(str.strip, thoughts))))
    calls = calls or decoded(turn.get("tool_calls") or turn.get("function_call"), "tool_calls")
    if role != "assistant" and (thought or calls):
        notes.add("have reasoning or a tool call in a message that is not a reply, which is left out")
        thought, calls = "", None
    if thought:
        message[reasoning.KEY] = thought
    weights = [turn[key] for key in _WEIGHT_KEYS if turn.get(key) is not None]
    if 0 in weights:
        message["weight"] = 0
    elif role == "assistant" and any(value != 1 for value in weights):
        notes.add("give a reply a weight other than 0 or 1, which counts as 1")
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    not_text = {key for key in reasoning.SPELLINGS if type(turn.get(key)) is not str}
    unread = [key for key in turn if key not in _KNOWN or key in not_text]
    if names := ", ".join(sorted(str(key)[:40] for key in unread if turn[key] not in (None, "", [], {}))[:8]):
        notes.add(f"have keys in a message that are not read: {names}")
    return message


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image", "image_url", "audio")
