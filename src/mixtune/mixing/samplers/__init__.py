"""A sampler says how often each source is drawn. Each is a folder here, with a subclass of `Sampler`."""

import dataclasses
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from mixtune.config.keys import key
from mixtune.mixing import shares

if TYPE_CHECKING:
    from mixtune.data.prepared import PreparedSource


def size_key() -> Any:
    return key(
        "tokens", "What a source's size is.", choices=("tokens", "supervised_tokens", "examples", "rows")
    )


class Shares(NamedTuple):
    """Of one stage of the run."""

    weights: list[float]  # One per source, in the mixture's order.
    until: float = 1.0  # The fraction of the run at which it ends.


@dataclasses.dataclass(frozen=True)
class Size:
    """Of a source's training part."""

    examples: int
    tokens: int
    rows: int
    supervised_tokens: int = 0


Sizes = Mapping[str, "Size | PreparedSource"]


@dataclasses.dataclass(frozen=True)
class Sources:
    """What a sampler knows of the mixture."""

    sizes: Sizes
    stated: Mapping[str, float | None]  # Each source's `weight` key.

    @property
    def weights(self) -> list[float]:
        """The stated weights, with 1 where there is none."""
        return [1.0 if weight is None else weight for weight in self.stated.values()]

    @property
    def trained(self) -> list[str]:
        """All but the sources with weight 0, which are only evaluated."""
        return [name for name, weight in self.stated.items() if weight != 0]

    def measured(self, size_by: str) -> dict[str, int]:
        """The size of each trained source."""
        return {name: getattr(self.sizes[name], size_by) for name in self.trained}

    def times_weights(self, given: Mapping[str, float]) -> list[float]:
        """`given` times the stated weights. A source that `given` omits gets 0."""
        return shares.product([given.get(name, 0.0) for name in self.sizes], self.weights)


def as_typed(number: float) -> Fraction:
    """So that 1.1 epochs of 100 rows are 110 rows, not 110.00000000000001."""
    return Fraction(str(number))


def listed(names: Iterable[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:8]) + (f" and {len(quoted) - 8} more" if len(quoted) > 8 else "")
