"""The loss on the held-out rows."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mixtune.config.training import Train
from mixtune.data import form as forms
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.batches import Batch, gather
from mixtune.training.accumulation import Accumulator

_PARTS = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
_ROWS_PER_RANK = 64  # Loaded at a time.


def held_out(sources: Sequence[PreparedSource], train: Train, ranks: int) -> Iterator[Batch]:
    rows = [source.holdout for source in sources]
    chosen = [np.arange(len(held))[_PARTS[train.eval_part]] for held in rows]
    places = np.repeat(np.arange(len(rows)), [len(indices) for indices in chosen])
    indices, size = np.concatenate(chosen), max(train.batch_size, _ROWS_PER_RANK * ranks)
    for start in range(0, len(indices), size):
        yield gather(rows, places[start : start + size], indices[start : start + size])


def means(
    names: Sequence[str], measures: Sequence[str], sums: np.ndarray, counts: np.ndarray
) -> dict[str, dict[str, float]]:
    """For the loss and each measure, the mean of each source that has it."""
    return {
        measure: {
            name: total / count
            for name, total, count in zip(names, column, counts.tolist(), strict=True)
            if count and (measure == "loss" or not math.isnan(total))
        }
        for measure, column in zip(["loss", *measures], sums.T.tolist(), strict=True)
    }


@dataclasses.dataclass
class _ByExample(Batch):
    """Its terms are summed for each example, instead of for each source."""

    @functools.cached_property
    def piece_sources(self) -> np.ndarray:
        tags = np.zeros_like(self.lengths) if self.tags is None else self.tags
        return np.cumsum(tags != forms.REJECTED) - 1  # A pair is one example.


def standard_error(losses: np.ndarray, counts: np.ndarray) -> float | None:
    """Of `losses.sum() / counts.sum()`, were other examples drawn. The tokens of one are not independent."""
    losses, counts = losses[counts > 0], counts[counts > 0]
    if (examples := len(counts)) < 2:
        return None
    gaps = losses - counts * losses.sum() / counts.sum()
    return math.sqrt(examples / (examples - 1) * float(gaps @ gaps)) / float(counts.sum())


def evaluate(
    accumulator: Accumulator, sources: dict[str, PreparedSource], train: Train, step: int
) -> dict[str, float]:
    """Each source's mean loss, and as `eval/loss` the plain mean of those. The same for each measure.

    `eval/stderr` is the standard error of the loss."""
    objective = accumulator.backend.objective
    terms: list[np.ndarray] = [np.zeros((0, 1 + len(objective.measures)))]
    counts: list[np.ndarray] = [np.zeros(0)]
    owners: list[np.ndarray] = [np.zeros(0, int)]
    for batch in held_out(list(sources.values()), train, accumulator.world.size):
        apart = _ByExample(**vars(batch))
        firsts = np.unique(apart.piece_sources, return_index=True)[1]
        terms.append(accumulator.evaluate(apart, f"the evaluation of step {step}")[: len(firsts)])
        counts.append(objective.count(apart, len(firsts)))
        owners.append(batch.piece_sources[firsts])
    term, count, owner = np.concatenate(terms), np.concatenate(counts), np.concatenate(owners)
    sums = np.zeros((len(sources), term.shape[1]))
    np.add.at(sums, owner, term)
    measured = means(list(sources), objective.measures, sums, np.bincount(owner, count, len(sources)))
    record = {}
    for measure, values in measured.items():
        if averaged := [value for name, value in values.items() if name in (train.eval_sources or values)]:
            record[f"eval/{measure}"] = sum(averaged) / len(averaged)
        record |= {f"eval/{measure}/{name}": value for name, value in values.items()}
    errors = {
        name: standard_error(term[owner == at, 0], count[owner == at]) for at, name in enumerate(sources)
    }
    known = {name: error for name, error in errors.items() if error is not None}
    if (aimed := set(train.eval_sources or measured["loss"])) and aimed <= known.keys():
        record["eval/stderr"] = math.hypot(*(known[name] for name in sorted(aimed))) / len(aimed)
    return record | {f"eval/stderr/{name}": error for name, error in known.items()}
