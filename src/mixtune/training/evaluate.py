"""The loss on the held-out rows."""

import numpy as np

from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.batches import gather
from mixtune.training.accumulation import Accumulator

_PARTS = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
_ROWS_PER_RANK = 64  # Loaded at a time.


def evaluate(
    accumulator: Accumulator, sources_by_name: dict[str, PreparedSource], train: Train, step: int
) -> dict[str, float]:
    """Each source's mean loss in nats, and as `eval/loss` the plain mean of those."""
    rows = [source.holdout for source in sources_by_name.values()]
    chosen = [np.arange(len(held))[_PARTS[train.eval_part]] for held in rows]
    sources = np.repeat(np.arange(len(rows)), [len(indices) for indices in chosen])
    indices = np.concatenate(chosen)
    sums, counts = np.zeros(len(rows)), np.zeros(len(rows), np.int64)
    size = max(train.batch_size, _ROWS_PER_RANK * accumulator.world.size)
    for start in range(0, len(indices), size):
        batch = gather(rows, sources[start : start + size], indices[start : start + size])
        counts += accumulator.backend.objective.count(batch, len(rows))
        sums += accumulator.evaluate(batch, f"the evaluation of step {step}")
    totals = zip(sources_by_name, sums.tolist(), counts.tolist(), strict=True)
    losses = {name: total / count for name, total, count in totals if count}
    record = {f"eval/loss/{name}": loss for name, loss in losses.items()}
    averaged = [loss for name, loss in losses.items() if name in (train.eval_sources or losses)]
    return {"eval/loss": sum(averaged) / len(averaged), **record} if averaged else record
