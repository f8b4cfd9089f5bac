"""The log-probabilities of the model that a run began with. They are cached, so no second model is kept."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mixtune.data import form as forms
from mixtune.data import notes
from mixtune.data.store import cache
from mixtune.launch.world import AllRanksFailed
from mixtune.mixing.batches import Batch, join
from mixtune.models import tensor_files
from mixtune.objectives.preference import examples_of, first_pieces
from mixtune.objectives.transforms import Origin, Policy, Transform

_EXAMPLES_PER_RANK = 128  # That are scored and stored at a time.


def fingerprint(model: Any) -> str:
    """A hash of the weights and the architecture, wherever they were read from."""
    digest = xxhash.xxh3_128(model.config.to_json_string().encode())
    for value in model.parameters():
        digest.update(tensor_files.raw(value))
    return digest.hexdigest()


def _keys(batch: Batch) -> list[int]:
    """For each example with a preference, a hash of all that decides its score."""
    firsts, starts = first_pieces(batch), batch.starts
    tags = batch.per_piece["tag"][firsts]
    lasts = firsts + (tags == forms.CHOSEN)
    spans = np.stack([starts[firsts], starts[lasts] + batch.lengths[lasts], batch.lengths[firsts] * 8 + tags])
    return [
        xxhash.xxh3_64_intdigest(
            batch.ids[start:end].astype("<u4").tobytes() + batch.supervised[start:end].tobytes(), seed
        )
        for start, end, seed in spans.T.tolist()
    ]


class Reference(Transform):
    """Adds "reference" at each example's first piece: the log-probability of what is preferred in it, less
    that of what is not. `also` gives further examples that a batch will need scores for."""

    def __init__(self, origin: Origin, also: Callable[[Batch], Batch] | None = None) -> None:
        self._cache_dir, self._also = origin.cache_dir, also
        self._folder = Path(origin.cache_dir, "references", notes.key_of(origin.fingerprint))
        self._scores: dict[int, float] = {}

    def __call__(self, batch: Batch, policy: Policy) -> Batch:
        column = np.zeros(len(batch.lengths))
        column[first_pieces(batch)] = [self._scores[key] for key in _keys(batch)]
        return batch.with_columns(reference=column)

    def start(self, batches: Iterable[Batch], policy: Policy) -> str:
        started, world = time.perf_counter(), policy.world
        if not self._scores:
            self._scores = world.from_main(self._read() if world.is_main else {})
        cached, waiting, keys = len(self._scores), [], dict[int, None]()
        for batch in batches:
            for examples in [examples_of(batch), *([self._also(batch)] if self._also else [])]:
                rows = {key: row for row, key in enumerate(_keys(examples))}
                rows = {key: row for key, row in rows.items() if key not in self._scores and key not in keys}
                if rows:
                    waiting.append(examples.select(list(rows.values())))
                    keys |= dict.fromkeys(rows)
                if len(keys) >= _EXAMPLES_PER_RANK * world.size:
                    self._score(join(waiting), list(keys), policy)
                    waiting, keys = [], {}
        if keys:
            self._score(join(waiting), list(keys), policy)
        how = "all were in the cache"
        if count := len(self._scores) - cached:
            how = f"{count:,} new example(s) were scored in {time.perf_counter() - started:.1f} s"
        return f"the first model's log-probabilities are the reference: {how}."

    def _read(self) -> dict[int, float]:
        stored = filter(None, map(notes.recall, sorted(self._folder.glob("*.json"))))
        return {
            key: score for note in stored for key, score in zip(note["keys"], note["scores"], strict=True)
        }

    def _score(self, examples: Batch, keys: list[int], policy: Policy) -> None:
        logprobs = policy.logprobs(examples, "the scoring of the references")
        if not np.isfinite(logprobs).all():
            raise AllRanksFailed("the model's log-probabilities are not finite. Try a wider train.precision.")
        signs = np.where(np.isin(examples.per_piece["tag"], (forms.REJECTED, forms.UNDESIRABLE)), -1, 1)
        scores = np.bincount(examples.piece_rows, signs * logprobs).tolist()
        self._scores.update(zip(keys, scores, strict=True))
        if policy.world.is_main:
            with cache.writable(self._cache_dir):
                notes.remember(self._folder / f"{notes.key_of(keys)}.json", keys=keys, scores=scores)
