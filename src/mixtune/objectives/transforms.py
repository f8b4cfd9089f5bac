"""A step is draw, annotate, update. A transform annotates: it adds columns to the batch that was drawn.

It may also put the model's own replies in the place of a batch's prompts."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from mixtune.data.prepared import PreparedSource
from mixtune.launch.world import AllRanksFailed, World
from mixtune.mixing.batches import Batch
from mixtune.objectives.micro_batches import Splitter
from mixtune.scoring.groups import Rewarder


class TransformFailed(AllRanksFailed):
    """The weights are sound, so they are saved before the run stops."""


class Reply(NamedTuple):
    tokens: list[int]  # As they were sampled, with the one that ended it.
    logprobs: list[float]  # The sampler's, at its temperature.
    cut_off: bool


# From this rank's prompts to their replies. Each key seeds its reply.
Generate = Callable[[dict[int, list[int]]], dict[int, Reply]]


class Policy(Protocol):
    """The model that is being trained. Each call is a collective, on the batch of all ranks."""

    world: World
    splitter: Splitter

    def logprobs(self, batch: Batch, what: str) -> np.ndarray:
        """[pieces], the summed log-probability of each one's supervised tokens. `what` names it in errors."""

    def evaluate(self, batch: Batch, what: str) -> np.ndarray:
        """[pieces, 1 + measures], each one's summed loss and measures."""


class Origin(NamedTuple):
    """What a transform may need of the run."""

    cache_dir: str
    fingerprint: Any  # Of the initial weights, the precision and the device. Only rank 0's is read.
    sources: Mapping[str, PreparedSource] = {}
    trained: Collection[str] = ()  # Those that are not only evaluated.
    rewarded: Collection[str] = ()
    steps: int = 0
    # If a source has prompts. Entering it is a collective, and calling what it yields is not.
    generating: Callable[[], AbstractContextManager[Generate]] | None = None
    rewarder: Rewarder | None = None
    # A collective: [tokens], the log-probabilities under the model that the run began with.
    initial_logprobs: Callable[[Batch], np.ndarray] | None = None


class Transform:
    state_name: str | None = None  # Its name in a checkpoint, if it has state.
    measures: tuple[str, ...] = ()  # What `measured` gives.

    def start(self, batches: Iterable[Batch], policy: Policy) -> str | None:
        """Called with the batches to come, before the first update. May return a notice."""
        return None

    def __call__(self, batch: Batch, policy: Policy) -> Batch:
        """`batch.step` is 0 in an evaluation."""
        raise NotImplementedError

    def measured(self, batch: Batch, losses: np.ndarray) -> dict[str, np.ndarray]:
        """Further measures beside the pieces' summed `losses`, with NaN where a piece has none."""
        return {}

    def metrics(self) -> dict[str, float]:
        """Of the last step."""
        return {}

    def replies(self) -> list[dict[str, Any]]:
        """Some that the last step sampled, for the run folder."""
        return []

    def why_spent(self) -> str | None:
        """Why further steps would teach nothing."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def steps_needed(self, state: dict[str, Any]) -> list[int]:
        return []
