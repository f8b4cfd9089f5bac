"""From a record to an example for a model that has no chat template: BERT, T5, or a classifier."""

from dataclasses import dataclass

from mixtune.config.objective import Format
from mixtune.data.examples.messages import Messages
from mixtune.data.examples.shapes import Shaper
from mixtune.data.readers.chunks import BadRecord, Dropped
from mixtune.data.readers.fields import Fields, as_text, listing, lookup

_LONGEST_CLASS = 200  # Characters.


@dataclass
class Exchange:
    prompt: str
    reply: str


@dataclass
class Labelled:
    text: str
    label: str


def prompt_text(messages: Messages) -> str:
    """One message of the user, after any system message."""
    if [turn["role"] for turn in messages] not in (["user"], ["system", "user"]) or "tools" in messages[0]:
        suits = f"suits {Format.CHATS.objectives}"
        raise BadRecord(f"is a conversation, and this model takes one prompt. It {suits}.", suits)
    return "\n\n".join(turn["content"] for turn in messages)


def _unsuited(fault: str, needed: Format, other: Format, remedy: str) -> BadRecord:
    suits = f"It suits {Format.CHATS.objectives} or {other.objectives}."
    return BadRecord(f"{fault}, which {needed.objectives} needs. {suits} {remedy}", "suits another objective")


class TextShaper(Shaper):
    def example(self, fields: Fields) -> str:
        if not isinstance(example := super().example(fields), str):
            remedy = f"To train on one field, set {self._where}.text."
            raise _unsuited("is not plain text", Format.TEXTS, Format.EXCHANGES, remedy)
        return example


class ExchangeShaper(Shaper):
    def example(self, fields: Fields) -> Exchange:  # type: ignore[override]
        if not isinstance(example := super().example(fields), list):
            remedy = f"To train on two fields, set {self._where}.prompt and .response."
            raise _unsuited("has no prompt and response", Format.EXCHANGES, Format.TEXTS, remedy)
        prompt = prompt_text(example[:-1])
        if example[-1].keys() - {"role", "content"}:
            suits = f"suits {Format.CHATS.objectives}"
            raise BadRecord(f"has reasoning or a tool call. It {suits}.", suits)
        return Exchange(prompt, example[-1]["content"])


class LabelShaper(Shaper):
    def example(self, fields: Fields) -> Labelled:  # type: ignore[override]
        if "text" not in self._templates and "text" not in fields:
            raise BadRecord(
                f"has no 'text' {listing(fields)}, which {Format.CLASSES.objectives} needs. Set "
                f"{self._where}.text to "
                f"a template such as '{{field}}'. Prompts and replies suit {Format.CHATS.objectives}.",
                "missing field",
            )
        text = self._fill("text", fields) if "text" in self._templates else as_text(fields["text"])
        hint = f"text without labels suits {Format.CHATS.objectives} or {Format.TEXTS.objectives}"
        field = self._label or "label"
        label = lookup(fields, field, f"{self._where}.label; {hint}")
        if isinstance(label, list | dict):
            raise BadRecord(f"has several values in '{field}', and a text can have only one class.")
        is_whole = isinstance(label, float) and label.is_integer()
        if not (name := as_text(int(label) if is_whole else label).strip()):
            raise Dropped("unlabelled")
        if len(name) > _LONGEST_CLASS:
            raise BadRecord(f"has over {_LONGEST_CLASS} characters in '{field}', which is no class.")
        if not text.strip():
            raise Dropped("empty text")
        return Labelled(text, name)
