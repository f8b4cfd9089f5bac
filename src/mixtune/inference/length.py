"""Choose `inference.max_new_tokens`: room for whole answers, within what the model takes."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING

from mixtune.config.chosen import Choice
from mixtune.config.inference import Inference
from mixtune.data.examples import reasoning
from mixtune.inference.ledger import Chat, Ledger
from mixtune.models import families
from mixtune.models.locate import ModelInfo
from mixtune.scoring.labels import as_text

if TYPE_CHECKING:
    from mixtune.data.tokenizer import Tokenizer

# A model that has learned to stop does not use its allowance, so these are generous.
_FOR_A_CLASS, _FOR_AN_ANSWER, _FOR_REASONING = 128, 512, 4096
_MIN_TOKENS = 64  # A prompt that leaves less is too long.
_TEMPLATE_TOKENS = 512  # More than a template adds to a prompt.
_LABELS_MEASURED = 32


def choose(
    inference: Inference,
    ledger: Ledger,
    info: ModelInfo | None,
    tokenizer: "Tokenizer | None",
    are_classes: bool = False,
    longest_reply: int = 0,
    thinks: bool = True,
) -> Choice:
    """`info` and `tokenizer` are None for a server that takes messages. `thinks` allows for reasoning."""
    labels = [as_text(label) for label in ledger.longest_labels(_LABELS_MEASURED)]
    longest_label = max((_tokens(label, tokenizer) for label in labels), default=0)
    longest = max(longest_label, longest_reply)
    wanted = _FOR_A_CLASS if are_classes else _FOR_AN_ANSWER
    answer = "a class, in a sentence" if are_classes else "an answer"
    reason = f"room for {answer}"
    if 2 * longest > wanted:
        what = "label" if longest == longest_label else "trained reply"
        wanted, reason = -(-2 * longest // _MIN_TOKENS) * _MIN_TOKENS, f"twice the longest {what}"
    may_reason = thinks and not inference.json_schema
    if may_reason and tokenizer and reasoning.is_in(tokenizer.description.chat_template):
        wanted, reason = wanted + _FOR_REASONING, f"{reason}, and for the model's reasoning"
    # A server has a limit of its own, which the model on this machine does not tell.
    context = inference.max_length or (info.context if info and not inference.server_url else None)
    if info and info.family == families.ENCODER_DECODER:  # Its output takes none of its prompt's positions.
        room = info.context or wanted
    elif context and tokenizer:
        least = min(wanted, max(_MIN_TOKENS, longest + 1), context // 2)
        room = context - _longest_prompt(ledger, tokenizer, context - wanted, context - least, inference)
    else:
        room = wanted
    if room < wanted:
        return Choice(room, f"what the prompts leave of the {context:,} tokens that the model takes")
    return Choice(wanted, reason)


def _tokens(text: str, tokenizer: "Tokenizer | None") -> int:
    text = text[:1_000_000].encode(errors="replace").decode()
    return len(tokenizer.engine.encode([text], False)[0]) if tokenizer else len(text.encode()) // 3


def _longest_prompt(
    ledger: Ledger, tokenizer: "Tokenizer", harmless: int, most: int, inference: Inference
) -> int:
    """In tokens, if it is above `harmless`. One above `most` is refused or truncated, and so is ignored."""
    longest = 0
    for chat in ledger.prompts():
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
