"""From a record to two replies of which one is preferred, or to one reply with a verdict."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.objective import Format
from mixtune.config.sources import Source
from mixtune.data.examples.messages import Messages, holds_messages
from mixtune.data.examples.shapes import SIDES, Example, Shaper, as_context, has_reply, with_usual_names
from mixtune.data.examples.unread import VERDICTS, beside_text, remarks
from mixtune.data.readers.chunks import BadRecord, Dropped
from mixtune.data.readers.fields import Fields, as_text, listing, lookup

# Where a pair's prompt may be, in order of precedence.
_PROMPTS = ("prompt", "conversations", "instruction", "question", "query", "input", "messages")
_WORDS = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)


@dataclass
class Pair:
    """Two whole conversations, or two texts that begin alike."""

    chosen: Messages | str
    rejected: Messages | str


@dataclass
class Judged:
    messages: Messages
    is_good: bool


class PreferenceShaper(Shaper):
    """A record with no preference gives an ordinary example."""

    def __init__(self, source: Source, where: str, examples: Format) -> None:
        super().__init__(source, where)
        self._takes_verdicts = examples is Format.VERDICTS
        self._shown = {name for parts in self._templates.values() for name in parts[1::2]}

    def example(self, fields: Fields) -> Example | Pair | Judged:  # type: ignore[override]
        self.notes.clear()
        fields = with_usual_names(fields)
        templated = self._templates.keys() & {"text", "response"}
        if "chosen" in self._templates or (not templated and any(fields.get(side) for side in SIDES)):
            return self._pair(fields)
        if (name := self._verdict_field(fields)) is None:
            return super().example(fields)
        if not self._takes_verdicts:
            raise BadRecord(
                f"has one reply and a verdict in '{name}', and this objective needs pairs. Set "
                f"{Format.VERDICTS.objectives}, or train on the good replies with "
                f"{self._where}.filter.{name}=true.",
                f"suits {Format.VERDICTS.objectives}",
            )
        self._named.add(name)
        label = as_text(lookup(fields, name, f"{self._where}.label")).strip()
        if not label:
            raise Dropped("unlabelled")
        if label.lower() not in _WORDS:
            raise BadRecord(
                f"has {label[:60]!r} in '{name}', where {Format.VERDICTS.objectives} needs true or false. "
                f"Map it with {self._where}.values, or use {Format.CLASSES.objectives}.",
                "not a verdict",
            )
        if not isinstance(messages := super().example(fields), list):
            raise BadRecord(
                f"has a verdict in '{name}' but no prompt and reply. Set {self._where}.prompt and .response, "
                f"or use {Format.CLASSES.objectives}.",
                f"suits {Format.CLASSES.objectives}",
            )
        return Judged(messages, _WORDS[label.lower()])

    def _verdict_field(self, fields: Fields) -> str | None:
        if self._label:
            return self._label
        for name in VERDICTS:
            if name not in fields or name in self._shown:
                continue
            # With pairs, `label` may be an unrelated column of a supervised source, or one used by a filter.
            is_verdict = as_text(fields[name]).lower() in ("true", "false") and name not in self._named
            if self._takes_verdicts or is_verdict:
                return name
        return None

    def _pair(self, fields: Fields) -> Pair:
        chosen, rejected = (
            self._given(side, fields)
            if side in self._templates
            else lookup(fields, side, f"{self._where}.{side}")
            for side in SIDES
        )
        if not all(as_text(reply).strip() and reply != [] for reply in (chosen, rejected)):
            raise Dropped("empty reply")
        prompt = self._prompt(fields)
        if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
            if chosen[0] != rejected[0]:
                raise BadRecord(
                    f"has no prompt {listing(fields)}. Set {self._where}.prompt, .chosen and .rejected to "
                    "templates such as '{field}'.",
                    "missing field",
                )
            pair = Pair(chosen, rejected)
            self.notes.update(beside_text(fields, chosen, self._named | {*SIDES}, self.has_templates))
        else:
            pair = self._conversations(fields, prompt or [], chosen, rejected)
            read, templated = self._named | {*SIDES, *VERDICTS}, "prompt" in self._templates
            self.notes.update(remarks(fields, [*pair.chosen, *pair.rejected], read, templated))
        if pair.chosen == pair.rejected:
            raise Dropped("chosen and rejected are the same")
        return pair

    def _prompt(self, fields: Fields) -> Messages | None:
        if "prompt" in self._templates:
            return self._turns(self._given("prompt", fields), "user", "prompt")
        names = [name for name in _PROMPTS if fields.get(name) is not None]
        prompt = self._opening(fields, names[0]) if names else None
        if prompt and "messages" in names[1:] and holds_messages(fields["messages"]):
            history = self._opening(fields, "messages")  # It may have the turns before the prompt too.
            if [turn["content"] for turn in history[-1:]] == [turn["content"] for turn in prompt]:
                return history
        return prompt

    def _conversations(self, fields: Fields, prompt: Messages, *replies: Any) -> Pair:
        sides = [self._turns(reply, "assistant", side) for side, reply in zip(SIDES, replies, strict=True)]
        if prompt and prompt[-1]["role"] == "assistant" == sides[0][0]["role"]:
            if prompt[-1]["content"] not in (side[-1]["content"] for side in sides):
                raise BadRecord("has a prompt that ends in a third reply, beside 'chosen' and 'rejected'.")
            prompt = prompt[:-1]
        first, second = (self._after(prompt, side, name) for side, name in zip(sides, SIDES, strict=True))
        differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
        shared = next(differences, min(len(first), len(second)) - 1)
        if not any(turn["content"].strip() for turn in first[:shared] if turn["role"] != "system"):
            if first[shared]["role"] == "assistant":
                raise Dropped("empty prompt")
            raise BadRecord("has other prompts in 'chosen' than in 'rejected'.", "prompts differ")
        if not (has_reply(first[shared:]) and has_reply(second[shared:])):
            raise Dropped("empty reply")
        chosen, rejected = (
            self._with_system(as_context(side[:shared]) + side[shared:], fields) for side in (first, second)
        )
        return Pair(chosen, rejected)
