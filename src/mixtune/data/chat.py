"""Render a conversation with the model's chat template, and find the replies in the result."""

import json
import re
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mixtune.data.chunks import BadRecord
from mixtune.data.engines import any_of
from mixtune.errors import UserError

Messages = list[dict[str, Any]]

# For models that have no template. `bos_token` is put in front where the tokenizer starts texts with it.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_SLOT = "\ufdd2{}\ufdd3"  # Noncharacters, which stand for a message's content.
_SLOTS = re.compile("\ufdd2(\\d+)\ufdd3")
_MOST_LAYOUTS = 512


class _Generation(Extension):
    """Accepts transformers' `{% generation %}` blocks; replies are found without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=str, **options)


def _compile(source: str) -> jinja2.Template:
    """The sandbox that transformers renders in, which workers would take seconds to import from there."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"the chat template is not valid Jinja: line {error.lineno}: {error.message}. "
            "Fix model.chat_template."
        ) from None
    template.globals = dict(template.globals)  # Copying the ChainMap would be a third of every rendering.
    return template


def _turn(role: str, number: int) -> dict[str, Any]:
    return {"role": role, "content": _SLOT.format(number)}


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, str], specials: re.Pattern[str]) -> None:
        self._template = _compile(source)
        self._variables = variables
        self._specials = specials
        self._layouts: dict[Any, list[list[str]] | None] = {}

    def render(self, messages: Messages, tools: Any = None, generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                self._variables,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=generation_prompt,
            )
        except Exception as error:
            raise BadRecord(
                f"is refused by the chat template: {error}. Fix the record or set model.chat_template.",
                "refused by the chat template",
            ) from None

    def _shows(self, messages: Messages, tools: Any = None) -> bool:
        try:
            return "mixtune_probe" in self.render(messages, tools)
        except BadRecord:
            return False

    @cached_property
    def _supports(self) -> dict[str, bool]:
        """What the template renders. Many leave out, or refuse, what they were not written for."""
        user, reply = _turn("user", 0), _turn("assistant", 1)
        function = {
            "name": "mixtune_probe",
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }

        def call(name: str) -> dict[str, Any]:
            made = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {"a": 1}}}
            return {"role": "assistant", "content": "", "tool_calls": [made]}

        result = {"role": "tool", "content": "mixtune_probe", "tool_call_id": "123456789", "name": "f"}
        return {
            "system": self._shows([{"role": "system", "content": "mixtune_probe"}, user]),
            "tools": self._shows([user], [{"type": "function", "function": function}]),
            "tool_calls": self._shows([user, call("mixtune_probe")]),
            "tool": self._shows([user, call("f"), result, reply]),
        }

    @cached_property
    def end_tokens(self) -> list[str]:
        """The special token that ends the last reply and, if it is another, that of earlier replies."""
        turns = [_turn(role, number) for number, role in enumerate(["user", "assistant"] * 2)]
        found = []
        for count in (2, 4):
            try:
                _, shown, after = self.render(turns[:count]).partition(_SLOT.format(1))
            except BadRecord:
                break  # Said with the record's place when a conversation meets the same refusal.
            if not shown or not (match := self._specials.search(after.partition(_SLOT.format(2))[0])):
                break
            found.append(match[0])
        return list(dict.fromkeys(found))

    @cached_property
    def _shows_replies(self) -> bool:
        return self._shows([_turn("user", 0), {"role": "assistant", "content": "mixtune_probe"}])

    def adapt(self, messages: Messages) -> tuple[Messages, Any]:
        """The messages and tool schemas to render, with what the template lacks written out as text."""
        supports, tools = self._supports, messages[0].get("tools")
        if tools or not (supports["system"] and supports["tool"]) or max(map(len, messages)) > 2:
            messages = [{key: value for key, value in turn.items() if key != "tools"} for turn in messages]
        else:
            return messages, None
        if tools and not supports["tools"]:
            listed = "Tools:\n" + "\n".join(_to_json(tool["function"]) for tool in tools)
            system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            messages, tools = [{"role": "system", "content": system + listed}, *messages], None
        for turn in messages:
            if "tool_calls" in turn and not supports["tool_calls"]:
                calls = [_to_json(call["function"]) for call in turn.pop("tool_calls")]
                turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
            if turn["role"] == "tool" and not supports["tool"]:
                turn["role"] = "user"
        if messages[0]["role"] == "system" and not supports["system"]:
            system = messages.pop(0)["content"]
            if messages and messages[0]["role"] == "user":
                messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
            else:
                messages.insert(0, {"role": "user", "content": system})
        return messages, tools

    def split(self, messages: Messages, tools: Any = None, generation_prompt: bool = False) -> list[str]:
        """The rendered conversation as context and reply in turn, starting and ending with context."""
        text = self.render(messages, tools, generation_prompt)
        # Finding a reply takes two more renderings. The layout of an earlier conversation with the same
        # roles saves them, and is used only if it gives the very text that the template just did.
        if not tools and (layout := self._layout(messages, generation_prompt)):
            contents = [turn["content"] for turn in messages]
            for values in (contents, map(str.strip, contents)):
                slots = list(values)
                parts = [part.format(*slots) for part in layout]
                if "".join(parts) == text:
                    return parts
        return self.search(text, messages, tools)

    def _layout(self, messages: Messages, generation_prompt: bool) -> Any:
        roles = (generation_prompt, *[turn["role"] for turn in messages])
        if roles not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                return None
            slots = [_turn(turn["role"], number) for number, turn in enumerate(messages)]
            try:
                parts = self.search(self.render(slots, None, generation_prompt), slots, None)
                escaped = [part.replace("{", "{{").replace("}", "}}") for part in parts]
                layout: Any = [_SLOTS.sub(r"{\1}", part) for part in escaped]
            except BadRecord:
                layout = None
            self._layouts[roles] = layout
        return self._layouts[roles]

    def search(self, text: str, messages: Messages, tools: Any) -> list[str]:
        """`split` without shortcuts: a reply starts where the prompt for it ends."""
        parts, position = [], 0
        for number, turn in enumerate(messages):
            if turn["role"] != "assistant":
                continue
            before = self.render(messages[:number], tools, True) if number else None
            if before is None or len(before) < position or not text.startswith(before):
                # The template words a turn differently once others follow it, so mark the reply itself.
                marked = [*messages[:number], turn | {"content": _SLOT.format("")}, *messages[number + 1 :]]
                before, found, _ = self.render(marked, tools).partition(_SLOT.format(""))
                if not found or len(before) < position or not text.startswith(before):
                    raise _not_found(number)
            end = self._reply_end(text, len(before), messages, number, tools)
            parts += [text[position : len(before)], text[len(before) : end]]
            called = [call["function"]["name"] for call in turn.get("tool_calls", ())]
            if not self._shows_replies or not all(name in parts[-1] for name in called):
                raise _not_found(number)
            position = end
        return [*parts, text[position:]]

    def _reply_end(self, text: str, start: int, messages: Messages, number: int, tools: Any) -> int:
        content = messages[number]["content"].strip()
        through = self.render(messages[: number + 1], tools)
        shared = len(through) if text.startswith(through) else _shared_length(text, through)
        # The content may hold an end token itself, under `special_tokens=control`.
        ending = any_of(self.end_tokens)
        found = next(islice(ending.finditer(text, start), len(ending.findall(content)), None), None)
        if found and (found.start() < shared or shared < len(through)):
            return found.end()
        if shared <= start:
            raise _not_found(number)
        return shared


def _shared_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def _not_found(number: int) -> BadRecord:
    return BadRecord(
        f"has a reply (message {number + 1}) that cannot be found in what the chat template renders. "
        "Set model.chat_template.",
        "refused by the chat template",
    )
