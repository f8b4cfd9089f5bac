"""Choose `inference.max_new_tokens`: room for whole answers, within what the model takes."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING

from mixtune.config.chosen import Choice
from mixtune.config.training import Model
from mixtune.data.examples import reasoning
from mixtune.inference.ledger import Chat
from mixtune.inference.work import Work
from mixtune.models import families
from mixtune.scoring.labels import as_text

if TYPE_CHECKING:
    from mixtune.data.tokenizer import Tokenizer

# A model that has learned to stop does not use its allowance, so these are generous.
_FOR_A_CLASS, _FOR_AN_ANSWER, _FOR_REASONING = 128, 512, 4096
_MIN_TOKENS = 64  # A prompt that leaves less is too long.
_TEMPLATE_TOKENS = 512  # More than a template adds to a prompt.
LABELS_MEASURED = 32


def may_reason(model: Model, tokenizer: "Tokenizer") -> bool:
    is_allowed = model.chat_template_args.get("enable_thinking", True)
    return bool(is_allowed) and reasoning.is_in(tokenizer.description.chat_template)


def generous(are_classes: bool, longest_label: int, longest_reply: int, reasons: bool) -> Choice:
    """The tokens for an output, whatever the model takes."""
    wanted = _FOR_A_CLASS if are_classes else _FOR_AN_ANSWER
    reason = f"room for {'a class, in a sentence' if are_classes else 'an answer'}"
    if 2 * (longest := max(longest_label, longest_reply)) > wanted:
        what = "label" if longest == longest_label else "trained reply"
        wanted, reason = -(-2 * longest // _MIN_TOKENS) * _MIN_TOKENS, f"twice the longest {what}"
    if reasons:
        return Choice(wanted + _FOR_REASONING, f"{reason}, and for the model's reasoning")
    return Choice(wanted, reason)


def choose(work: Work, are_classes: bool = False, longest_reply: int = 0) -> Choice:
    info, context = work.local_model, work.max_length
    labels = [as_text(label) for label in work.ledger.longest_labels(LABELS_MEASURED)]
    longest_label = max((_tokens(work, label) for label in labels), default=0)
    longest = max(longest_label, longest_reply)
    reasons = bool(info and not work.inference.json_schema and may_reason(work.model, work.tokenizer))
    wanted, reason = generous(are_classes, longest_label, longest_reply, reasons)
    if info and info.family == families.ENCODER_DECODER:  # Its output takes none of its prompt's positions.
        room = info.context or wanted
    elif context and info:
        least = min(wanted, max(_MIN_TOKENS, longest + 1), context // 2)
        room = context - _longest_prompt(work, context - wanted, context - least)
    else:
        room = wanted
    if room < wanted:
        return Choice(room, f"what the prompts leave of the {context:,} tokens that the model takes")
    return Choice(wanted, reason)


def _tokens(work: Work, text: str) -> int:
    text = text[:1_000_000].encode(errors="replace").decode()
    if work.local_model:
        return len(work.tokenizer.engine.encode([text], False)[0])
    return len(text.encode()) // 3


def _longest_prompt(work: Work, harmless: int, most: int) -> int:
    """In tokens, if it is above `harmless`. One above `most` is refused or truncated, and so is ignored."""
    inference, tokenizer, longest = work.inference, work.tokenizer, 0
    for chat in work.ledger.prompts():
        if chat is not None and _size(chat) + _TEMPLATE_TOKENS > max(harmless, longest):
            tokens = most + 1
            with suppress(Exception):  # It fails again when it is run, and gets its error then.
                if _size(chat) < 100 * most:
                    control = inference.data.special_tokens == "control"
                    tokens = len(tokenizer.encode_prompts([chat], control)[0])
            if tokens <= most or inference.on_too_long == "truncate":
                longest = max(longest, min(tokens, most))
    return longest or (most if harmless < 1 else 0)


def _size(chat: Chat) -> int:
    """No text has more tokens than bytes."""
    return len(json.dumps(chat, ensure_ascii=False).encode(errors="replace"))
