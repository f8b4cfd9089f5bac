"""A prepared source, as the stages after preparing see it. Ranks import this, so it needs NumPy only."""

import dataclasses
from typing import Any

from mixtune.data.store.rows import Rows

# Why examples were dropped.
TOO_LONG = "prompt longer than train.seq_len"
NO_ROOM = "prompt and objective.max_new_tokens longer than train.seq_len"


@dataclasses.dataclass
class PreparedSource:
    name: str
    location: str
    fingerprint: str  # Of the tokens and the rows, whichever way they were made.
    cached: bool
    train: Rows
    holdout: Rows
    # These three count the training part.
    examples: int
    tokens: int
    supervised_tokens: int
    holdout_examples: int
    # These count the holdout too.
    dropped: dict[str, int]
    split: int
    truncated: int
    truncated_tokens: int
    first_row: int  # The training row that starts with the first example.
    warnings: list[str]
    evaluates_all: bool = False  # Whether `train` is the holdout too, as with some sources of weight 0.
    # Examples for each class, or for each kind of preference, with the holdout.
    labels: dict[str, int] = dataclasses.field(default_factory=dict)
    is_sample: bool = False  # Whether a limit took a random sample, and not the first examples.
    overflow: int = 0  # The training tokens by which pairs are longer than their rows.
    unknown_tokens: int = 0  # In all that was tokenized of its training data.
    holdout_fingerprint: str = ""  # As `fingerprint`, whatever is dropped from the training part.

    @property
    def rows(self) -> int:
        return len(self.train)

    def subset(self, fraction: float) -> "PreparedSource":
        """With that fraction of the training rows, and at least one. The sizes are scaled, not counted."""
        if (rows := max(1, round(fraction * self.rows))) == self.rows:
            return self
        sizes: dict[str, Any] = {
            name: -(-getattr(self, name) * rows // self.rows)
            for name in ("examples", "tokens", "supervised_tokens", "overflow")
        }
        return dataclasses.replace(self, train=self.train.subset(rows), first_row=0, **sizes)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"train": self.train.to_dict(), "holdout": self.holdout.to_dict()}

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "PreparedSource":
        opened: dict[str, Any] = {part: Rows(**values[part]) for part in ("train", "holdout")}
        return PreparedSource(**values | opened)
