"""A shard: the tokens of one chunk of records, in the form in which they are stored."""

from dataclasses import dataclass, field

import numpy as np

from mixtune.data.examples.reading import Remarks
from mixtune.data.store.rows import ranges

# `hash` is of the content before tokenizing, `targets` counts supervised tokens, and an example that is
# not `splittable` is truncated instead.
EXAMPLE = np.dtype(
    [("start", "<i8"), ("hash", "<u8"), ("length", "<i4"), ("targets", "<i4"), ("splittable", "?")]
)
# For the objectives that `Form.is_tagged` names.
TAGGED = np.dtype([*EXAMPLE.descr, ("tag", "<i8")])


def example_dtype(is_tagged: bool) -> np.dtype:
    return TAGGED if is_tagged else EXAMPLE


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


@dataclass
class Shard(Remarks):
    """Lists name a record by its position in the chunk, so that a shard can be cut at a source's limit."""

    tokens: np.ndarray
    ignored: np.ndarray
    examples: np.ndarray
    positions: np.ndarray
    spelled: list[int] = field(default_factory=list)  # Records that spell a special token.
    labels: list[tuple[int, str]] = field(default_factory=list)  # Its class, or its kind of preference.
    details: dict[int, bytes] = field(default_factory=dict)  # A prompt's line of `form.DETAILS`.


def count_targets(ignored: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Supervised tokens in each span. A span's first token is never one."""
    following = np.maximum(lengths - 1, 0)
    seen = np.concatenate([[0], np.cumsum(~ignored[ranges(starts + 1, following)])])
    ends = np.cumsum(following)
    return seen[ends] - seen[ends - following]
