"""Fields that other tools train on, but that a record's example lacks. The plan names them."""

import re

from mixtune.config.objective import Format
from mixtune.data.examples import reasoning
from mixtune.data.examples.messages import Messages
from mixtune.data.readers.fields import Fields, as_text

SOURCE = "<source>"  # A placeholder for the source's key, as sources with other names share the cache entry.
# Each remark follows "N record(s)".
_REMARKS = {
    **dict.fromkeys(
        ("chosen", "rejected"),
        "have 'chosen' or 'rejected', which are not trained; only their other messages are. To train on "
        f"the preference, set {Format.PAIRS.objectives}",
    ),
    **{
        name: f"have '{name}' beside the reply, which is not trained. To train it, put it into the reply's "
        f"message, or use a response template such as '<think>{{{name}}}</think>{{output}}'"
        for name in reasoning.SPELLINGS
    },
    **{
        name: f"have '{name}', which the model is not shown"
        for name in ("image", "images", "audio", "audios", "video", "videos", "documents", "functions")
    },
    **{
        name: f"have '{name}', which their shape does not use. To train it, set a template or a transform"
        for name in (
            *("completion", "response", "output", "answer", "input", "context", "instruction", "question"),
            *("prompt", "history", "system_prompt", "conversation", "conversations", "messages", "dialog"),
            *("system_message", "system_instruction", "developer", "toolConfig", "query"),
        )
    },
    "chat_template_kwargs": "have 'chat_template_kwargs', which is not read. Set model.chat_template_args",
}
_SHORT = 20  # Characters. A shorter text could be part of any word, so it must match whole words.
VERDICTS = ("label", "kto_tag")


def remarks(fields: Fields, messages: Messages, named: set[str], templated: bool) -> list[str]:
    """`named` are the fields that the config refers to. With a template, the user has chosen what counts."""
    notes = [
        f"have {name}: {said}, and their replies are trained like the others. To leave them out, set "
        f"{SOURCE}.filter.{name}={'true' if said == 'false' else 1}. To learn from them, set "
        f"{Format.VERDICTS.objectives}"
        for name in VERDICTS
        if name in fields and name not in named
        if (said := as_text(fields[name]).lower()) == "false" or (said == "0" and not templated)
    ]
    # The first of these is a shape by itself, so it was read.
    read = {next((name for name in ("messages", "conversations") if fields.get(name) is not None), "")}
    for name in () if templated else (_REMARKS.keys() & fields.keys()) - named - read:
        is_read = name == "functions" and fields[name] is fields.get("tools")
        if fields[name] not in (None, "", [], {}) and not is_read and not _is_in(fields[name], messages):
            notes.append(_REMARKS[name])
    return notes


def beside_text(fields: Fields, text: str, named: set[str], templated: bool) -> list[str]:
    unread = remarks(fields, [{"content": text}], named | {*VERDICTS}, templated)
    if not templated and fields.get("system") and not _is_in(fields["system"], [{"content": text}]):
        unread.append("have 'system', for which plain text has no place")
    return unread


def _is_in(value: object, messages: Messages) -> bool:
    """Whether `value` appears in `messages`. For a conversation, only its last part is checked."""
    if isinstance(value, dict) and "messages" in value:
        return _is_in(value["messages"], messages)
    if isinstance(value, list) and value and isinstance(value[-1], dict | list | str):
        return _is_in(value[-1], messages)
    if isinstance(value, dict) and ("role" in value or "from" in value):
        value = value.get("content", value.get("value"))
        if not isinstance(value, str) or any("tool_calls" in turn for turn in messages):
            return True  # Calls or parts, which were read as messages.
    text = as_text(value).strip()
    parts = [turn.get(key, "") for turn in messages for key in ("content", reasoning.KEY)]
    if text in parts or len(text) > _SHORT:
        return any(text in part for part in parts)
    return any(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", part) for part in parts if text in part)
