"""How each `Format`'s examples are stored in the token cache. Ranks import this: it needs no tokenizer.

CHATS      the tokens, of which the targets are not `ignored`
EXCHANGES  the prompt, all ignored, and then the reply; as the tokenizer frames a text and a target
TEXTS      a framed text. Each part of a long one has a spare token at both ends, for a frame of its own
CLASSES    a framed text, whose tag stands for its class
VERDICTS   as CHATS, with a tag for the verdict
PAIRS      the chosen conversation and then the rejected one. They become two pieces of one row
PROMPTS    a prompt, all ignored. Its tag is where its line starts in `DETAILS`, with what a reward reads
"""

from dataclasses import dataclass
from typing import Any

import xxhash

from mixtune.config.migrations import FORMAT_KEYS
from mixtune.config.objective import Format

# The tags of a preference run's pieces.
SUPERVISED, CHOSEN, REJECTED, DESIRABLE, UNDESIRABLE = range(5)
# The kinds by which its sources count their examples.
PAIR, GOOD, BAD, PLAIN = "pair", "desirable", "undesirable", "supervised"
MOST_CLASSES = 10_000
DETAILS = "details.jsonl"


@dataclass(frozen=True)
class Frame:
    """The tokens that a tokenizer adds to a text, and others that a model without a template needs."""

    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    mask: int | None = None
    specials: tuple[int, ...] = ()
    pad: int = 0  # The end token, if the tokenizer has no padding token.
    reply: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # Its start and end, where they differ.
    has_types: bool = False  # Whether the model takes `token_type_ids`.


@dataclass(frozen=True)
class Form:
    format: Format = Format.CHATS
    frame: Frame = Frame()  # Only where there is no chat template.

    @property
    def is_tagged(self) -> bool:
        return self.format.has_preferences or self.format in (Format.CLASSES, Format.PROMPTS)

    def as_key(self) -> dict[str, Any]:
        """This form's part of the cache key. A newer field counts only when set, so old entries still hit."""
        frame = {key: value for key, value in vars(self.frame).items() if key not in ("reply", "has_types")}
        kind = FORMAT_KEYS.get(self.format.name, self.format.name)
        return {"kind": kind, "frame": frame | ({"reply": self.frame.reply} if self.frame.reply else {})}


def class_tag(name: str) -> int:
    """A hash of the name, so that workers and evaluation files need not agree on a numbering."""
    return xxhash.xxh3_64_intdigest(name.encode()) >> 1
