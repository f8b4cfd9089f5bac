"""Probe messages, which show what a chat template renders and how."""

from typing import Any

from mixtune.data.examples import reasoning
from mixtune.data.examples.messages import Message


def slot(name: object) -> str:
    """A placeholder for a text. Its ends are Unicode noncharacters, which no template treats specially."""
    return f"\ufdd2{name}\ufdd3"


def turn(role: str, name: object, **more: Any) -> Message:
    return {"role": role, "content": slot(name), **more}


def calling(*names: str, **more: Any) -> Message:
    calls = []
    for number, name in enumerate(names):
        function = {"name": name, "arguments": {"a": f"{name}_a"}}
        calls.append({"id": f"{number:09}", "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def result(name: str) -> Message:
    return {"role": "tool", "content": f"{name}_result", "tool_call_id": "000000000", "name": name}


USER, REPLY, SYSTEM = turn("user", "u"), turn("assistant", "a"), turn("system", "s")
NEXT_USER, THOUGHT = turn("user", "n"), {reasoning.KEY: slot("r")}
F, G = "probe_f", "probe_g"
