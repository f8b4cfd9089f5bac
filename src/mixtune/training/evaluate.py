"""The loss on the held-out rows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mixtune.config.training import Train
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


def evaluate(
    accumulator: Accumulator, sources: dict[str, PreparedSource], train: Train, step: int
) -> dict[str, float]:
    """Each source's mean loss, and as `eval/loss` the plain mean of those. The same for each measure."""
    objective = accumulator.backend.objective
    sums, counts = np.zeros((len(sources), 1 + len(objective.measures))), np.zeros(len(sources), np.int64)
    for batch in held_out(list(sources.values()), train, accumulator.world.size):
        counts += objective.count(batch, len(sources))
        sums += accumulator.evaluate(batch, f"the evaluation of step {step}")
    record = {}
    for measure, values in means(list(sources), objective.measures, sums, counts).items():
        if averaged := [value for name, value in values.items() if name in (train.eval_sources or values)]:
            record[f"eval/{measure}"] = sum(averaged) / len(averaged)
        record |= {f"eval/{measure}/{name}": value for name, value in values.items()}
    return record
