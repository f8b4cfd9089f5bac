"""The model that a run began with, for a loss that needs it on text that is not known at the start."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mixtune.mixing.batches import Batch
from mixtune.training.accumulation import Accumulator
from mixtune.training.live import LiveModel


class InitialModel:
    """Keeps only the trained tensors' first values, on the host. The frozen ones are the training's own.

    So under LoRA it is the adapter that the run began with, and no second model. Make it before step 1."""

    def __init__(self, live: LiveModel, policy: Accumulator, lasts: bool) -> None:
        """Unless it `lasts`, it keeps nothing, and is right only while no weight has changed."""
        self._live, self._policy, self._backend = live, policy, policy.backend
        self._dtype = self._backend.objective.compute_dtype
        everything = self._backend.whole_weights() if lasts else ()
        weights = (pair for pair in everything if pair[0] in self._backend.shapes)
        self._weights = {name: value.to("cpu", self._dtype, copy=True) for name, value in weights}

    @functools.cached_property
    def _objective(self) -> Any:
        trained = self._backend.objective
        return type(trained)(self._live.model, trained.paths, self._dtype, setup=trained.setup).eval()

    @contextmanager
    def lent(self) -> Iterator[Any]:
        """Entering is a collective. What it yields runs on this rank alone."""
        with self._live.whole(self._backend, self._dtype, instead=self._weights), torch.no_grad():
            yield self._objective

    def logprobs(self, batch: Batch) -> np.ndarray:
        """A collective. [tokens], with 0 where a token is not supervised."""
        world, places = self._policy.world, {"place": np.arange(len(batch.ids))}
        logprobs = torch.zeros(len(batch.ids), device=world.device)
        # Ranks that share rows do not here, where no activation is kept.
        micro_batches = self._policy.splitter_apart.split(
            dataclasses.replace(batch, per_token=batch.per_token | places)
        )
        with self.lent() as model:
            for micro in (micro.to(world.device) for micro in micro_batches if not micro.idle):
                logprobs[micro.per_target["place"]] = model(micro.for_logprobs())[1]
        return world.sum(logprobs).cpu().numpy()
