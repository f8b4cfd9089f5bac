"""Tell a model's reasoning from its answer in plain text, by the tags that model families use."""

import re

KEY = "reasoning_content"  # Where a message holds its reasoning.
SPELLINGS = (KEY, "thinking", "reasoning")
OPEN, CLOSE = "<think>", "</think>"
TAGS = {
    OPEN: CLOSE,
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
ANY_TAG = re.compile("|".join(re.escape(tag) for pair in TAGS.items() for tag in pair if tag != "<|end|>"))
# What follows Harmony's analysis, up to the answer.
_FINAL = re.compile(r"\A\s*(<\|start\|>assistant)?(<\|channel\|>final<\|message\|>)?")


def split(text: str, opened: bool = False) -> tuple[str | None, str]:
    """The reasoning and the answer. `opened` says that the prompt ended with the opening tag.

    Reasoning that is never closed leaves an empty answer."""
    start = text.lstrip()
    for opening, closing in TAGS.items():
        if start.startswith(opening) or (opened and opening == OPEN and not start.startswith(tuple(TAGS))):
            reasoning, _, answer = start.removeprefix(opening).partition(closing)
            return reasoning.strip() or None, _FINAL.sub("", answer).lstrip()
    return None, _FINAL.sub("", text) if start.startswith("<|channel|>final") else text


def is_in(template: str) -> bool:
    """Whether a chat template has a place for reasoning."""
    return bool(ANY_TAG.search(template)) or KEY in template
