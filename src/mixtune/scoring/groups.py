"""What a training asks of its rewards, and what it gets back. `inference/rewards/` computes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class Group(NamedTuple):
    """The replies to one prompt."""

    source: str
    details: bytes  # The prompt's line of JSON in the token cache.
    replies: list[list[int]]  # Each ends in the token that stopped it,
    cut_off: list[bool]  # unless it was cut off.


class Graded(NamedTuple):
    rewards: list[float | None]  # None for a reply that no reward applies to.
    parts: dict[str, list[float]]  # By name, the terms of a weighted reward, and what its functions logged.
    lines: list[dict[str, Any]]  # Each reply as text, with its prompt and record.


class Rewarder(Protocol):
    def __call__(self, groups: Sequence[Group], done: int) -> list[Graded]:
        """`done` steps are trained. Raises UserError or JobFailed, which names the record."""
