"""A conversation on the terminal, or on piped lines. Answers go to stdout, and reasoning to stderr."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mixtune import console
from mixtune.config.sources import parse_template
from mixtune.config.tasks import Chat
from mixtune.data.examples.reasoning import CLOSE, OPEN
from mixtune.errors import JobFailed, UserError
from mixtune.inference.speakers import Speaker

_CLEAR = "/clear"


@dataclasses.dataclass
class _Stream:
    """A text that grows, of which the end may still be revised."""

    is_result: bool
    stops: Sequence[str] = ()
    shown: str = ""

    def grow(self, text: str) -> None:
        # Held back: part of a character, what may become a stop string or a tag, and spaces that may go.
        text = text.rstrip("\ufffd")
        for stop in (*self.stops, OPEN, CLOSE):
            starts = (
                at for at in range(max(0, len(text) - len(stop)), len(text)) if stop.startswith(text[at:])
            )
            text = text[: next(starts, None)].partition(stop)[0]
        if (text := text.rstrip()).startswith(self.shown):
            self.finish(text)

    def finish(self, text: str) -> None:
        same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self.shown, text, strict=False))
        console.stream(text[len(list(same)) :], self.is_result)
        self.shown = text


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
        try:
            yield from (line.removesuffix("\n") for line in sys.stdin)
        except UnicodeDecodeError as error:
            raise UserError(f"the piped lines are not UTF-8 ({error}).") from None
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (It gives `input` editing and a history.)
    console.notice(f"{_CLEAR} starts anew, Ctrl-C stops an answer, and Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            yield input("\n> ")
    console.say()


def hold(speakers: Mapping[str, Speaker], chat: Chat, stops: Sequence[str]) -> None:
    """Each speaker gets every line, and sees only its own answers."""
    system = [{"role": "system", "content": chat.system}] if chat.system else []
    template = parse_template(chat.prompt or "{line}", "chat.prompt")
    pasts: dict[str, list[dict[str, Any]]] = {name: [] for name in speakers}
    is_typed, turns = sys.stdin.isatty(), itertools.count()
    for line in filter(str.strip, _lines()):
        if is_typed and line.strip() == _CLEAR:
            pasts = {name: [] for name in speakers}
            continue
        turn, asked = next(turns), {"role": "user", "content": line.join(template[::2])}
        answers = {}
        try:
            for name, speaker in speakers.items():
                label = f"{name}: " if len(speakers) > 1 else ""
                prompt = asked["content"] if chat.raw else [*system, *pasts[name], asked]
                answers[name] = _answer(speaker, prompt, turn, label, stops)
        except (KeyboardInterrupt, UserError, JobFailed) as error:
            if not is_typed or str(error) == "SIGTERM":
                raise
            why = "stopped." if isinstance(error, KeyboardInterrupt) else f"{error} {_CLEAR} starts anew."
            console.notice(f"{why} That turn is forgotten.")
            continue
        for name, answer in answers.items():
            pasts[name] += [asked, answer] if speakers[name].remembers else []


def _answer(speaker: Speaker, prompt: Any, turn: int, label: str, stops: Sequence[str]) -> dict[str, Any]:
    thought, answer = _Stream(False), _Stream(True, stops)

    def watch(reasoning: str | None, text: str) -> None:
        if not answer.shown:
            thought.grow((reasoning or "").strip())
            if text.strip() and thought.shown and not thought.shown.endswith("\n"):
                thought.finish(f"{(reasoning or '').strip()}\n\n")
        answer.grow(text)

    console.stream(label)
    try:
        result = speaker.reply(prompt, turn, watch)
        if not answer.shown and result.get("reasoning") and not thought.shown.endswith("\n"):
            thought.finish(f"{result['reasoning'].strip()}\n\n")
        answer.finish(result["output"])
    finally:
        console.stream("\n")
    if result.get("unfinished"):
        console.notice("that answer was cut off, by inference.max_new_tokens or the model's context.")
    message = {"role": "assistant", "content": result["output"]}
    return message | ({"reasoning_content": result["reasoning"]} if result.get("reasoning") else {})
