"""What goes into the engine and what comes out. No heavy imports."""

from dataclasses import dataclass, field
from typing import Any

# Of the requests that the handler reads.
FORMAT_VERSION = 1

# One of {"tokens", "finish"}, {"log_likelihoods"} and {"error"}. If asked, the first has "logprobs" too, as
# its tokens were sampled. If a stop token ended it, that is its "stop_token", and has the last of them.
Reply = dict[str, Any]


@dataclass
class Prompt:
    id: int
    tokens: list[int]
    choices: list[list[int]] = field(default_factory=list)  # Replies to score instead of generating one.
    watch: Any = None  # It is called with the reply's tokens so far, as each is made.

    def room(self, max_new_tokens: int) -> int:
        """The positions that its reply may take."""
        return max(map(len, self.choices), default=max_new_tokens)


@dataclass
class Settings:
    max_new_tokens: int = 64
    stop_ids: list[int] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    logprobs: bool = False  # Whether a reply includes its tokens' log-probs.
    first_token: int | None = None  # An encoder-decoder's forced first token, which sets the language.
    separator: int | None = None  # After which a classifier's tokens are of the second type.
    grammar: Any = None  # It has a JSON `schema`, and `start()` gives an llguidance matcher of it.
