"""From a record to a prompt that the model answers itself, with what a reward reads of the record."""

from dataclasses import dataclass
from typing import Any

from mixtune.data.examples.messages import Messages, holds_messages
from mixtune.data.examples.shapes import Shaper, is_empty
from mixtune.data.readers.chunks import Dropped
from mixtune.data.readers.fields import Fields, as_text, lookup


@dataclass
class Asked:
    messages: Messages
    is_text: bool  # Whether the record has its prompt as one text, and not as messages.
    label: Any
    fields: dict[str, Any]


class PromptShaper(Shaper):
    def only_asks(self, fields: Fields) -> bool:
        has_more = any(fields.get(name) for name in ("text", "output", "chosen", "input_ids"))
        return not has_more and not self.asked(fields)[1]

    def example(self, fields: Fields) -> Asked:  # type: ignore[override]
        self.notes.clear()
        messages, reply = self.asked(fields)
        if is_empty(messages):
            raise Dropped("empty prompt")
        label = lookup(fields, self._label, f"{self._where}.label") if self._label else None
        if self._label and not as_text(label).strip():
            raise Dropped("unlabelled")
        if reply and reply != as_text(label):
            self.notes.add("have a reply, which is not trained, as the model writes its own")
        given = [self._given("prompt", fields)] if "prompt" in self._templates else fields.values()
        is_text = not any(isinstance(value, list | dict) and holds_messages(value) for value in given)
        return Asked(messages, is_text, label, {str(name): value for name, value in fields.items()})
