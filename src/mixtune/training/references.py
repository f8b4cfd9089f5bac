"""The scores that a preference run's examples had before its first step. They stand in for a second model."""

import dataclasses
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mixtune import console
from mixtune.data import notes
from mixtune.data.store import cache
from mixtune.mixing.batches import Batch, join
from mixtune.models import tensor_files
from mixtune.training.accumulation import Accumulator, AllRanksFailed
from mixtune.training.objectives import preference

_EXAMPLES_PER_RANK = 128  # That are scored and stored at a time.


def fingerprint(model: Any) -> str:
    """Of the weights and the architecture, wherever they were read from."""
    digest = xxhash.xxh3_128(model.config.to_json_string().encode())
    for value in model.parameters():
        digest.update(tensor_files.raw(value))
    return digest.hexdigest()


class References:
    """`about` is all that a score depends on beside its example. Only rank 0's is read."""

    def __init__(self, accumulator: Accumulator, cache_dir: str, about: Any) -> None:
        objective, self._accumulator, self._world = (
            accumulator.backend.objective,
            accumulator,
            accumulator.world,
        )
        assert isinstance(objective, preference.Objective)
        self._objective, self._cache_dir = objective, cache_dir
        self._folder = Path(cache_dir, "references", notes.key_of(about))
        stored: dict[int, float] = {}
        for file in sorted(self._folder.glob("*.json")) if self._world.is_main else ():
            if found := notes.recall(file):
                stored |= dict(zip(found["keys"], found["scores"], strict=True))
        objective.references.update(self._world.from_main(stored))

    def gather(self, trained: Iterable[Batch], evaluated: Iterable[Batch]) -> int:
        """A collective, for when the weights are the first ones. Returns how many examples were new."""
        known, waiting, keys, new = self._objective.references, [], dict[int, None](), 0
        for is_trained, batches in ((False, evaluated), (True, trained)):
            for examples in (
                each for batch in batches for each in self._objective.referenced(batch, is_trained)
            ):
                firsts = np.cumsum(examples.pieces_per_row) - examples.pieces_per_row
                rows = {key: row for row, key in enumerate(preference.keys_of(examples, firsts))}
                if rows := {key: row for key, row in rows.items() if key not in known and key not in keys}:
                    waiting.append(examples.select(list(rows.values())))
                    keys |= dict.fromkeys(rows)
                if len(keys) >= _EXAMPLES_PER_RANK * self._world.size:
                    new, waiting, keys = new + self._score(join(waiting), list(keys)), [], {}
        return new + self._score(join(waiting), list(keys)) if keys else new

    def _score(self, examples: Batch, keys: list[int]) -> int:
        # With each as a source of its own, the sums per source are the examples' margins.
        apart = preference.Unreferenced(**vars(dataclasses.replace(examples, sources=np.arange(len(keys)))))
        margins = self._accumulator.evaluate(apart, "the scoring of the references")[
            : len(keys), preference.MARGIN
        ]
        if not np.isfinite(margins).all():
            raise AllRanksFailed("the model's log-probabilities are not finite. Try a wider train.precision.")
        scores = (margins / self._objective.setup.settings.beta).tolist()
        self._objective.references.update(zip(keys, scores, strict=True))
        if self._world.is_main:
            with cache.writable(self._cache_dir):
                notes.remember(self._folder / f"{notes.key_of(keys)}.json", keys=keys, scores=scores)
        return len(keys)

    def gather_all(self, trained: Iterable[Batch], evaluated: Iterable[Batch], steps: int) -> None:
        start = time.perf_counter()
        with console.progress(
            "references", steps, "step", iterable=trained, disable=not self._world.is_main
        ) as bar:
            new = self.gather(bar, evaluated)
        where = (
            f"{new:,} new example(s) were scored in {time.perf_counter() - start:.1f} s"
            if new
            else "all were in the cache"
        )
        self._world.notice(f"the first model's log-probabilities are the reference: {where}.")
