"""From a conversation to the examples that train it, under one rule:

Each reply is trained once, in full, after the prompt that inference would send for it. Replies share an
example as long as the template does not rewrite the earlier ones. Whatever the template leaves out is
noted, for the plan."""

import dataclasses
import re
from contextlib import suppress
from typing import Any

from mixtune.data.chat.dialect import Conversation, Dialect
from mixtune.data.chat.jinja import Template
from mixtune.data.chat.probes import slot
from mixtune.data.chat.replies import Reply, ReplyFormat, holds, not_found
from mixtune.data.examples import reasoning
from mixtune.data.examples.messages import Messages
from mixtune.data.readers.chunks import BadRecord

# What the plan says after "N record(s)".
SEVERAL = (
    "give several examples each, as the chat template rewrites earlier turns, such as by removing their "
    "reasoning. Every reply is trained once, after the prompt that inference would send"
)
LEFT_OUT = "have {} that the chat template leaves out or cuts, which the model therefore never sees"
_NAMES = {"system": "system text", "user": "a user's message", "tool": "a tool's result"}
_SLOTS = re.compile(slot(r"(\d+)"))
_SIMPLE = {"role", "content", "weight", reasoning.KEY}
_MAX_LAYOUTS = 512
# Each reply's prompt is rendered, so the work grows with the messages times their length.
_MAX_WORK = 2**30
_STRETCH = 16  # A long conversation is split this many exchanges at a time.


@dataclasses.dataclass
class Rendered:
    # An example alternates context and reply, and starts and ends with context.
    examples: list[list[str]]
    trained: list[list[bool]]  # For each of those parts.
    notes: set[str]


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, str], markers: re.Pattern[str]) -> None:
        """`markers` matches the tokens that could end a reply."""
        self._dialect = Dialect(Template(source, variables))
        self.format = ReplyFormat(self._dialect, markers)
        self._eos = variables.get("eos_token", "")
        self._layouts: dict[Any, tuple[str, Rendered] | None] = {}

    def _adapt(self, messages: Messages) -> Conversation:
        conversation = self._dialect.adapt(messages)
        self.format.write_reasoning(conversation)
        return conversation

    def split(self, messages: Messages, generation_prompt: bool = False) -> Rendered:
        """The examples that train `messages` or, with `generation_prompt`, the one that asks for a reply."""
        conversation = self._adapt(messages)
        text = self._dialect.render(conversation.messages, conversation.tools, generation_prompt)
        if len(messages) > 4 * _STRETCH and (joined := self._in_stretches(messages, text, generation_prompt)):
            return joined
        if len(messages) * len(text) > _MAX_WORK:
            raise BadRecord(
                f"has {len(messages):,} messages and {len(text):,} characters, whose product is over the "
                f"limit of {_MAX_WORK:,}. Cut it into shorter conversations.",
                "over the size limit",
            )
        # Finding a reply takes two more renderings. The cached layout of a conversation with the same roles
        # avoids them, and is used only if it reproduces `text` exactly.
        if layout := self._layout(messages, generation_prompt):
            whole, rendered = layout
            values = [message["content"] for message in messages]
            values += [message.get(reasoning.KEY) for message in messages if len(message) > 2]
            stripped = [value and value.strip() for value in values]
            for slots in (values, stripped) if len(rendered.examples) == 1 or values == stripped else ():
                if whole.format(*slots) == text:
                    examples = [[part.format(*slots) for part in parts] for parts in rendered.examples]
                    return Rendered(examples, rendered.trained, rendered.notes)
        return self._search(conversation, text, generation_prompt)

    def _in_stretches(self, messages: Messages, whole: str, generation_prompt: bool) -> Rendered | None:
        """Split a long conversation a few exchanges at a time. None if the parts do not add up to `whole`.

        Each stretch is rendered between the first exchange and the next, as templates treat both ends of a
        conversation specially."""
        roles = [message["role"] for message in messages]
        starts = [at for at in range(1, len(roles)) if (roles[at - 1], roles[at]) == ("assistant", "user")]
        if len(starts) <= _STRETCH + 2:
            return None
        lead, joined, skipped = messages[: starts[0]], Rendered([[]], [[]], set()), 0
        for index in range(0, len(starts) - 2, _STRETCH):
            is_last = index + _STRETCH >= len(starts) - 2
            stretch = lead + messages[starts[index] : None if is_last else starts[index + _STRETCH]]
            following = [] if is_last else messages[starts[index + _STRETCH] : starts[index + _STRETCH + 1]]
            # Drop the weights: the last reply must be trained, so that all parts before it are returned.
            following = [{key: value for key, value in turn.items() if key != "weight"} for turn in following]
            try:
                rendered = self.split(stretch + following, generation_prompt and is_last)
            except BadRecord:
                return None
            n_parts = 2 * _count_replies(stretch + following) + 1
            if len(rendered.examples) != 1 or len(rendered.examples[0]) != n_parts:
                return None
            kept = slice(skipped, None if is_last else 2 * _count_replies(stretch))
            joined.examples[0] += rendered.examples[0][kept]
            joined.trained[0] += [flag and not generation_prompt for flag in rendered.trained[0][kept]]
            joined.notes |= rendered.notes
            skipped = 2 * _count_replies(lead)
        return joined if "".join(joined.examples[0]) == whole else None

    def _layout(self, messages: Messages, generation_prompt: bool) -> tuple[str, Rendered] | None:
        """The cached split of a conversation with the same roles, with a format field for each text."""
        form: list[Any] = [generation_prompt]
        for message in messages:
            if not message["content"] or (len(message) > 2 and not message.keys() <= _SIMPLE):
                return None
            form.append(message["role"] if len(message) == 2 else (message["role"], *message))
        key = tuple(form)
        if key not in self._layouts and len(self._layouts) < _MAX_LAYOUTS:
            slots = [message | {"content": slot(at)} for at, message in enumerate(messages)]
            for at, message in enumerate([turn for turn in slots if len(turn) > 2], len(slots)):
                if reasoning.KEY in message:
                    message[reasoning.KEY] = slot(at)
            self._layouts[key] = None
            with suppress(BadRecord):
                conversation = self._adapt(slots)
                text = self._dialect.render(conversation.messages, None, generation_prompt)
                rendered = self._search(conversation, text, generation_prompt)
                rendered.examples = [list(map(_as_format, parts)) for parts in rendered.examples]
                self._layouts[key] = _as_format(text), rendered
        return self._layouts.get(key)

    def _search(self, conversation: Conversation, whole: str, generation_prompt: bool) -> Rendered:
        """`split` without shortcuts."""
        messages, replies = conversation.messages, {}
        pending: list[int] = []  # The replies to train.
        for at, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if generation_prompt or message.get("weight") == 0:
                with suppress(BadRecord):  # It is only context, so it need not be found.
                    replies[at] = self.format.reply(dataclasses.replace(conversation, notes=set()), at)
            else:
                replies[at] = self.format.reply(conversation, at)
                _note_omissions(conversation, replies[at], pending[-1] + 1 if pending else 0, at)
                pending.append(at)
        if generation_prompt:
            parts, _ = _cut(whole, replies)
            return Rendered([parts], [[False] * len(parts)], conversation.notes)
        rendered = Rendered([], [], conversation.notes)
        while pending:
            last = replies[pending[-1]]
            earlier = {at: reply for at, reply in replies.items() if at < pending[-1]}
            parts, included = _cut(last.context, earlier)
            parts += [last.text + ("" if self.format.end_tokens else self._eos), last.after]
            if not rendered.examples and pending[-1] < len(messages) - 1:
                self._add_rest(parts, last, whole, conversation)
            trained = [False] * len(parts)
            trained[1::2] = [*(at in pending for at in included), True]
            rendered.examples.insert(0, parts)
            rendered.trained.insert(0, trained)
            pending = [at for at in pending[:-1] if at not in included]
        if len(rendered.examples) > 1:
            rendered.notes.add(SEVERAL)
        return rendered

    @staticmethod
    def _add_rest(parts: list[str], last: Reply, whole: str, conversation: Conversation) -> None:
        """Messages after the last trained reply have no loss. They stay only if earlier text is the same."""
        if whole.startswith(last.context + last.text):
            parts[-2:] = [last.text, whole[len(last.context + last.text) :]]
        else:
            conversation.notes.add("end in messages with no reply to train, which are left out")


def _count_replies(messages: Messages) -> int:
    return sum(message["role"] == "assistant" for message in messages)


def _as_format(text: str) -> str:
    return _SLOTS.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))


def _cut(text: str, replies: dict[int, Reply]) -> tuple[list[str], list[int]]:
    """Cut `text` into alternating context and reply. Also returns the replies that appear unchanged."""
    parts, included, position = [], [], 0
    for at, reply in replies.items():
        for context, said in [(reply.context, reply.text), *((reply.head, form) for form in reply.wordings)]:
            if len(context) >= position and text.startswith(said, len(context)) and text.startswith(context):
                parts += [text[position : len(context)], said]
                included.append(at)
                position = len(context) + len(said)
                break
    return [*parts, text[position:]], included


def _note_omissions(conversation: Conversation, reply: Reply, first: int, at: int) -> None:
    """Note what the template dropped from the reply at `at`, and from the messages since `first`."""
    message = conversation.messages[at]
    if not all(call["function"]["name"] in reply.text for call in message.get("tool_calls", ())):
        raise not_found()
    said = "text beside a tool call" if "tool_calls" in message else "text in a reply"
    whole = reply.context[len(reply.head) :] + reply.text
    expected = [(whole, message["content"], said), (whole, message.get(reasoning.KEY, ""), "reasoning")]
    expected += [
        (reply.context, turn["content"], _NAMES[turn["role"]])
        for turn in conversation.messages[first:at]
        if turn["role"] in _NAMES
    ]
    conversation.notes |= {LEFT_OUT.format(name) for text, value, name in expected if not holds(text, value)}
