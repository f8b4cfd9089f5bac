"""How a chat template opens a reply, wraps its reasoning and ends it, as detected with probes."""

import dataclasses
import json
import os
import re

from mixtune.data.chat.dialect import Conversation, Dialect
from mixtune.data.chat.jinja import REFUSED
from mixtune.data.chat.probes import NEXT_USER, REPLY, THOUGHT, USER, F, calling, result, slot
from mixtune.data.examples import reasoning
from mixtune.data.examples.messages import Message, Messages
from mixtune.data.readers.chunks import BadRecord

# What the plan says after "N record(s)".
REASONING_WRITTEN = "have reasoning that the chat template does not render, so it is trained as {}...{}"
THINKING_OFF = (
    "have reasoning, which is trained, but the chat template's prompt turns thinking off. To have the "
    "model reason, set model.chat_template_args, such as enable_thinking=true"
)
_NOT_LETTERS = re.compile(r"[\W_]+")


@dataclasses.dataclass
class Reply:
    """One reply, as the model is to produce it after `context`, through its end token."""

    context: str  # The prompt that inference sends.
    text: str
    after: str  # What the template puts after the conversation's last reply.
    head: str  # The prompt without the cue.
    # Equivalent texts after `head`, for templates that render an earlier reply differently.
    wordings: list[str]


def _between(text: str, start: str, end: str | None = None) -> str | None:
    _, has_start, rest = text.partition(slot(start))
    if end is None:
        return rest if has_start else None
    inside, has_end, _ = rest.partition(slot(end))
    return inside if has_start and has_end else None


def holds(text: str, value: str) -> bool:
    """Whether `value` is in `text`, though the template may trim, quote or respace it."""
    if value.strip() in text:
        return True
    letters = _NOT_LETTERS.sub("", text).casefold()
    spellings = value, json.dumps(value, ensure_ascii=False), json.dumps(value)
    return any(_NOT_LETTERS.sub("", form).casefold() in letters for form in spellings)


def not_found() -> BadRecord:
    message = "has a reply that cannot be found in what the chat template renders. Set model.chat_template."
    return BadRecord(message, REFUSED)


class ReplyFormat:
    """A reply is: header, opening, the answer or the calls, end token. The generation prompt is the header
    and a cue, which may start the reasoning (`<think>`) or skip it (`<think></think>`)."""

    def __init__(self, dialect: Dialect, markers: re.Pattern[str]) -> None:
        self._dialect, self._markers = dialect, markers
        last, past = dialect.attempt([USER, REPLY]), dialect.attempt([USER, REPLY, NEXT_USER], None, True)
        thinking = dialect.attempt([USER, REPLY | THOUGHT])
        self._shows_replies = slot("a") in last
        prompt = _between(dialect.attempt([USER], None, True), "u") or ""
        before = [_between(last, "u", "a"), _between(past, "u", "a"), _between(thinking, "u", "r")]
        self._header = self._common_prefix([prompt, *(text for text in before if text is not None)])
        self._cue, self._opening, self._past_opening = (
            (text or "")[len(self._header) :] for text in (prompt, *before[:2])
        )
        self._find_reasoning(thinking)
        self._find_endings(_between(last, "a") or "", _between(past, "a", "n") or "")

    def _common_prefix(self, texts: list[str]) -> str:
        """The common prefix of `texts`. It stops before any reasoning tag, and never inside a token."""
        end = len(os.path.commonprefix(texts))  # noqa: RUF071
        for text in texts:
            inside = [match.start() for match in self._markers.finditer(text) if match.end() > end]
            end = min([end, *inside, *(match.start() for match in reasoning.ANY_TAG.finditer(text))])
        return texts[0][:end]

    def _after_header(self, messages: Messages) -> str:
        return (_between(self._dialect.attempt(messages), "u") or "").removeprefix(self._header)

    def _find_reasoning(self, thinking: str) -> None:
        dialect = self._dialect
        call = self._after_header([USER, calling(F, **THOUGHT)]) if dialect.takes_calls else ""
        # Whether the template renders reasoning before an answer, and before a call.
        self._renders = {False: _between(thinking, "r", "a") is not None, True: slot("r") in call}
        if self._renders[False]:
            self._think = self._after_header([USER, REPLY | THOUGHT]).partition(slot("r"))[0]
            self._stop_thinking = _between(thinking, "r", "a") or ""
        elif self._renders[True]:
            self._think, _, rest = call.partition(slot("r"))
            plain_call = self._after_header([USER, calling(F)]).removeprefix(self._opening)
            self._stop_thinking = rest.removesuffix(plain_call)
        else:
            self._think = self._cue if self._cue.strip() in reasoning.TAGS else reasoning.OPEN + "\n"
            closing = reasoning.TAGS[self._think.strip()]
            self._stop_thinking = f"\n{closing}\n\n" if self._think.endswith("\n") else closing
        self.opens_reasoning = bool(self._cue.strip()) and self._cue.strip() == self._think.strip()
        inline = REPLY | {"content": f"{reasoning.OPEN}{slot('r')}{reasoning.CLOSE}{slot('a')}"}
        cuts_inline = slot("r") not in dialect.attempt([USER, inline, NEXT_USER], None, True)
        skips_reasoning = reasoning.ANY_TAG.search(self._opening) is not None
        # If the template has no reasoning field but keeps think tags, reasoning goes in the reply's text.
        self._inline = not (any(self._renders.values()) or cuts_inline or skips_reasoning)
        beside_call = _between(dialect.attempt([USER, calling(F, content=slot("a"))]), "a") or ""
        self._inline_before_call = F in beside_call
        self._lifts = not self._inline or self.opens_reasoning
        self._needs_open_tag = not (cuts_inline or self.opens_reasoning)

    def _find_endings(self, last: str, past: str) -> None:
        markers, dialect = self._markers, self._dialect
        # Some templates start another reply after the last one, whether or not they are asked to.
        restart = markers.split(self._header, maxsplit=1)[-1]
        ended = last.removesuffix(restart) if markers.search(last.removesuffix(restart)) else last
        end = match.end() if (match := markers.search(ended)) else 0
        while end and (match := markers.match(ended, end)) and past.startswith(ended[: match.end()]):
            end = match.end()
        self._after = last[end:] if end else ""
        # Without an end token, the model stops at the token that starts the next message, if there is one.
        self._added = dict.fromkeys((False, True), "")
        call = self._after_header([USER, calling(F)]) if dialect.takes_calls else ""
        if not end:
            answered = self._after_header([USER, calling(F), result(F)]) if call else ""
            after_reply, after_call = past.removeprefix(last), answered.removeprefix(call)
            for is_call, following in ((False, after_reply), (True, after_call)):
                if match := markers.match(following, len(following) - len(following.lstrip())):
                    self._added[is_call] = following[: match.end()]
        self._ending = (last[:end] if end else last) + self._added[False]
        endings = [self._ending, call.removesuffix(self._after) + self._added[True]]
        self.end_tokens = [tokens[-1] for text in endings if (tokens := markers.findall(text))]
        if not markers.search(self._ending):  # A call's closing tag alone is no end token.
            self.end_tokens = []
        self._past_end = None
        # A past reply may end in another token. One that also closes the reasoning cannot stop the model.
        if end and (match := markers.search(past)) and match[0] not in last + self._stop_thinking:
            self._past_end = match[0]
            self.end_tokens.append(match[0])
        self.end_tokens = list(dict.fromkeys(self.end_tokens))

    def lift(self, message: Message, always: bool) -> Message:
        """Move reasoning in think tags from the reply's text to its reasoning field."""
        before, is_closed, answer = message["content"].partition(reasoning.CLOSE)
        is_open = before.lstrip().startswith(reasoning.OPEN)
        if not (is_closed and (self._lifts or always) and (is_open or not self._needs_open_tag)):
            return message
        thoughts = [message.get(reasoning.KEY), before.lstrip().removeprefix(reasoning.OPEN).strip()]
        thought = "\n\n".join(dict.fromkeys(filter(None, thoughts)))
        return message | {"content": answer.lstrip()} | ({reasoning.KEY: thought} if thought else {})

    def write_reasoning(self, conversation: Conversation) -> None:
        """Put reasoning into the replies' text, for a template that takes it there."""
        for at, message in enumerate(conversation.messages if self._inline else ()):
            if reasoning.KEY in message and (self._inline_before_call or "tool_calls" not in message):
                rest = {key: value for key, value in message.items() if key != reasoning.KEY}
                wrapped = self._wrapped(message[reasoning.KEY], conversation)
                conversation.messages[at] = rest | {"content": wrapped + message["content"]}

    def _wrapped(self, thought: str, conversation: Conversation) -> str:
        conversation.notes.add(REASONING_WRITTEN.format(self._think.strip(), self._stop_thinking.strip()))
        return self._think + thought + self._stop_thinking

    def reply(self, conversation: Conversation, at: int) -> Reply:
        """The message at `at`, rendered as if it ended the conversation."""
        if not self._shows_replies:
            raise not_found()
        messages, tools, render = conversation.messages, conversation.tools, self._dialect.render
        message, through = messages[at], render(messages[: at + 1], tools)
        if at:
            prompt = render(messages[:at], tools, True)
        else:  # Few templates render a prompt of no messages.
            prompt = render([REPLY], tools).partition(slot("a"))[0].removesuffix(self._opening) + self._cue
        cue = next(cue for cue in (self._cue, self._think, "") if prompt.endswith(cue))
        head = prompt[: len(prompt) - len(cue)]
        # Some templates change the context once a reply follows. Train on the prompt's version.
        body = through[len(head) :] if through.startswith(head) else self._after_header([USER, message])
        is_call, thought = "tool_calls" in message, message.get(reasoning.KEY)
        after = self._after if body.endswith(self._after) else ""
        body = body.removesuffix(after) + self._added[is_call]
        core = body.removeprefix(self._opening)
        if thought and not (self._renders[is_call] and holds(body, thought)):
            body = self._wrapped(thought, conversation) + core
        wordings = [] if thought else self._wordings(core, message)
        is_open = cue.strip() == self._think.strip()
        if body.startswith(cue):
            return Reply(prompt, body[len(cue) :], after, head, wordings)
        if thought:
            conversation.notes.add(THINKING_OFF)
            return Reply(head, body, after, head, wordings)
        closing = self._stop_thinking.lstrip("\n") if is_open else ""
        return Reply(prompt, closing + core, after, head, wordings)

    def _wordings(self, core: str, message: Message) -> list[str]:
        cores = [core]
        if "tool_calls" not in message:  # Some templates trim a reply in one place and not in the other.
            cores += [content + self._ending for content in (message["content"], message["content"].strip())]
        if self._past_end and core.endswith(end := self.end_tokens[0]):
            cores += [text.removesuffix(end) + self._past_end for text in cores]
        return [opening + text for opening in (self._past_opening, self._opening, "") for text in cores]

    def read(self, text: str, finished: bool) -> tuple[str | None, str]:
        """The reasoning and the answer in what a model wrote after the generation prompt."""
        think, stop = self._think.strip(), self._stop_thinking.strip()
        # Only the first token is sure to be there, as a call may follow instead of an answer.
        first = match[0] if (match := self._markers.match(stop)) else stop
        # A model that ends its reply without closing the prompt's reasoning has just answered.
        continues = self.opens_reasoning and (first in text or not finished)
        if think and stop and (continues or text.lstrip().startswith(think)):
            thought, _, answer = text.lstrip().removeprefix(think).partition(first)
            return thought.strip() or None, answer.removeprefix(stop[len(first) :]).lstrip()
        if (opening := self._opening.strip()) and text.lstrip().startswith(opening):
            return None, text.lstrip().removeprefix(opening).lstrip()
        return reasoning.split(text)
