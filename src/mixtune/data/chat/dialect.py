"""Adapt a conversation to what one chat template supports.

Templates drop or reject what they were not written for. Each feature is detected by rendering a probe."""

import dataclasses
from functools import cached_property
from typing import Any

from mixtune.data.chat.jinja import Template, to_json
from mixtune.data.chat.probes import (
    NEXT_USER,
    REPLY,
    SYSTEM,
    THOUGHT,
    USER,
    F,
    G,
    calling,
    result,
    slot,
    turn,
)
from mixtune.data.examples import reasoning
from mixtune.data.examples.messages import Message, Messages
from mixtune.data.readers.chunks import BadRecord

# What the plan says after "N record(s)".
SYSTEM_MOVED = "have system text where the chat template takes none, so it joins a user's message"
TOOLS_WRITTEN = (
    "have tool schemas, calls or results that the chat template lacks, so they are written as text"
)
CALLS_APART = "have parallel tool calls, which the chat template lacks, so they are made one after another"
TEXT_AS_REASONING = (
    "have text and reasoning beside a tool call; the chat template takes one, so both are reasoning"
)


@dataclasses.dataclass
class Conversation:
    messages: Messages
    tools: Any
    notes: set[str]


class Dialect:
    def __init__(self, template: Template) -> None:
        self._template = template
        # Try each message format, and keep the first that renders everything.
        self._as_parts = self._arguments_as_text = self._system_last = False
        if not self.shows([USER, REPLY], slot("u"), slot("a")):
            self._as_parts = True
            self._as_parts = self.shows([USER, REPLY], slot("u"), slot("a"))
        if not self._shows_call():
            self._arguments_as_text = True
            self._arguments_as_text = self._shows_call()
        self.takes_calls = self._shows_call()
        # Mistral's puts the system text into the last user message, but only if no message follows.
        if self.shows([SYSTEM, USER], slot("s")):
            self._system_last = not self.shows([SYSTEM, USER, REPLY], slot("s"))
        self._takes_system = self.shows([SYSTEM, USER], slot("s"))

    def render(self, messages: Messages, tools: Any = None, generation_prompt: bool = False) -> str:
        if self._as_parts or self._system_last or max(map(len, messages), default=0) > 2:
            messages = [self._format_message(message) for message in self._place_system(messages)]
        return self._template.render(messages, tools, generation_prompt)

    def _place_system(self, messages: Messages) -> Messages:
        users = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if not (self._system_last and users and messages[0]["role"] == "system"):
            return messages
        last = users[-1]
        return [*messages[1:last], _joined(messages[0], messages[last]), *messages[last + 1 :]]

    def _format_message(self, message: Message) -> Message:
        message = dict(message)
        if reasoning.KEY in message:
            message |= dict.fromkeys(reasoning.SPELLINGS, message[reasoning.KEY])
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        if self._as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def attempt(self, messages: Messages, tools: Any = None, generation_prompt: bool = False) -> str:
        """The rendered text, or an empty string if the template raises an error."""
        try:
            return self.render(messages, tools, generation_prompt)
        except BadRecord:
            return ""

    def shows(self, messages: Messages, *texts: str, tools: Any = None) -> bool:
        rendered = self.attempt(messages, tools)
        return all(text in rendered for text in texts)

    def _shows_call(self) -> bool:
        rendered = self.attempt([USER, calling(F)])
        return f"{F}_a" in rendered and "{'a'" not in rendered  # The latter is Python's, not JSON.

    @cached_property
    def _takes_later_system(self) -> bool:
        return self.shows([SYSTEM, USER, REPLY, turn("system", "later"), NEXT_USER], slot("s"), slot("later"))

    @cached_property
    def _takes_tools(self) -> bool:
        schema = {"name": F, "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": schema}]
        return self.shows([USER], F, tools=tools)

    @cached_property
    def _takes_results(self) -> bool:
        return self.shows([USER, calling(F) if self.takes_calls else REPLY, result(F), REPLY], f"{F}_result")

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        return self.shows([USER, calling(F, G)], f"{F}_a", f"{G}_a")

    @cached_property
    def _takes_text_and_reasoning(self) -> bool:
        return bool(self.attempt([USER, calling(F, content="text", **THOUGHT)]))

    @cached_property
    def _needs_alternation(self) -> bool:
        return not self.attempt([USER, NEXT_USER])

    @cached_property
    def _needs_reply_to_result(self) -> bool:
        has_results = self.takes_calls and self._takes_results
        return has_results and not self.attempt([USER, calling(F), result(F), NEXT_USER])

    def _with_ids(self, ids: list[str | None]) -> str:
        asked = calling(F, G) if self._takes_parallel_calls else calling(F)
        results: Messages = []
        for call, id in zip(asked["tool_calls"], ids, strict=False):
            del call["id"]
            results.append({"role": "tool", "content": "1"})
            if id:
                call["id"] = id
                results[-1] |= {"tool_call_id": id, "name": call["function"]["name"]}
        return self.attempt([USER, asked, *results])

    @cached_property
    def _uses_ids(self) -> bool:
        """Whether it matters that calls have ids, and that results say which call they answer."""
        return self._with_ids([None, None]) != self._with_ids(["000000000", "000000001"])

    @cached_property
    def _takes_any_id(self) -> bool:
        return bool(self._with_ids(["call_a", "call_b"]))

    def _accepts_id(self, id: str) -> bool:
        return self._takes_any_id or (len(id) == 9 and id.isalnum())

    def adapt(self, messages: Messages) -> Conversation:
        """The conversation to render. Features that the template lacks are written as text."""
        roles = [message["role"] for message in messages]
        is_plain = max(map(len, messages)) == 2 and "tool" not in roles and "system" not in roles[1:]
        if is_plain and (self._takes_system or roles[0] != "system") and not self._needs_alternation:
            return Conversation(messages, None, set())
        copies = [{key: value for key, value in message.items() if key != "tools"} for message in messages]
        adapted = Conversation(copies, messages[0].get("tools"), set())
        if adapted.tools and not self._takes_tools:
            self._list_tools(adapted)
        if self.takes_calls and any("tool_calls" in message for message in copies):
            self._fit_calls(adapted)
        self._write_calls(adapted)
        self._fit_system(adapted)
        self._alternate(adapted)
        return adapted

    @staticmethod
    def _list_tools(adapted: Conversation) -> None:
        listed = "Tools:\n" + "\n".join(to_json(tool["function"]) for tool in adapted.tools)
        system = {"role": "system", "content": listed}
        if adapted.messages[0]["role"] == "system":
            system = _joined(adapted.messages.pop(0), system)
        adapted.messages.insert(0, system)
        adapted.tools = None
        adapted.notes.add(TOOLS_WRITTEN)

    def _fit_calls(self, adapted: Conversation) -> None:
        fitted: Messages = []
        messages, at = adapted.messages, 0
        while at < len(messages):
            message, end = messages[at], at + 1
            calls = message["tool_calls"] = [dict(call) for call in message.get("tool_calls", ())]
            if not calls:
                del message["tool_calls"]
            while calls and end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            results = messages[at + 1 : end]
            pairs = _pair_results(calls, results)
            for number, (call, answer) in enumerate(pairs if self._uses_ids else ()):
                if "id" not in call or not self._accepts_id(call["id"]):
                    call["id"] = f"{at:05}{number:04}"
                if answer:
                    name = answer.get("name") or call["function"]["name"]
                    answer |= {"tool_call_id": call["id"], "name": name}
            has_both = calls and message["content"] and reasoning.KEY in message
            if has_both and not self._takes_text_and_reasoning:
                message |= {reasoning.KEY: f"{message[reasoning.KEY]}\n\n{message['content']}", "content": ""}
                adapted.notes.add(TEXT_AS_REASONING)
            if len(calls) > 1 and not self._takes_parallel_calls:
                bare = {key: message[key] for key in ("role", "weight") if key in message} | {"content": ""}
                for number, (call, answer) in enumerate(pairs):
                    fitted.append((bare if number else message) | {"tool_calls": [call]})
                    if answer:
                        fitted.append(answer)
                fitted += [tool for tool in results if not any(tool is answer for _, answer in pairs)]
                adapted.notes.add(CALLS_APART)
            else:
                fitted += messages[at:end]
            at = end
        adapted.messages = fitted

    def _write_calls(self, adapted: Conversation) -> None:
        for message in adapted.messages:
            if "tool_calls" in message and not self.takes_calls:
                calls = [to_json(call["function"]) for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
                adapted.notes.add(TOOLS_WRITTEN)
            if message["role"] == "tool" and not self._takes_results:
                message["role"] = "user"
                adapted.notes.add(TOOLS_WRITTEN)

    def _fit_system(self, adapted: Conversation) -> None:
        fitted: Messages = []
        for message in reversed(adapted.messages):
            is_first = message is adapted.messages[0]
            following = fitted[-1]["role"] if fitted else None
            if message["role"] != "system" or (self._takes_system if is_first else self._takes_later_system):
                fitted.append(message)
                continue
            adapted.notes.add(SYSTEM_MOVED)
            moved = _joined(message, fitted.pop()) if following == "user" else message | {"role": "user"}
            fitted.append(moved)
        adapted.messages = fitted[::-1]

    def _alternate(self, adapted: Conversation) -> None:
        fitted: Messages = []
        for message in adapted.messages:
            pair = fitted[-1]["role"] if fitted else None, message["role"]
            if pair == ("user", "user") and self._needs_alternation:
                message = _joined(fitted.pop(), message)
            elif pair == ("tool", "user") and self._needs_reply_to_result:
                fitted.append({"role": "assistant", "content": "", "weight": 0})
            fitted.append(message)
        adapted.messages = fitted


def _joined(first: Message, second: Message) -> Message:
    return second | {"content": f"{first['content']}\n\n{second['content']}"}


def _pair_results(calls: Messages, results: Messages) -> list[tuple[Message, Message | None]]:
    """Each call with its result: by id where both have one, else in order."""
    ids = {call.get("id") for call in calls} - {None}
    by_id = {tool["tool_call_id"]: tool for tool in results if tool.get("tool_call_id") in ids}
    rest = iter([tool for tool in results if tool.get("tool_call_id") not in ids])
    return [(call, by_id.pop(call.get("id"), None) or next(rest, None)) for call in calls]
