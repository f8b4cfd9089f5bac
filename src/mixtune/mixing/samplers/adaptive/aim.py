"""What `train.select_by` asks the shares to serve, and the rows by which they may be judged."""

import dataclasses
from collections.abc import Callable

import numpy as np

from mixtune.data.form import SUPERVISED
from mixtune.errors import UserError
from mixtune.mixing.batches import Batch, gather
from mixtune.mixing.calibration import Brief
from mixtune.mixing.order import Order


@dataclasses.dataclass(frozen=True)
class Pool:
    """Shuffled rows that the run does not report. Those of a trained source are in the run's order."""

    size: int
    read: Callable[[np.ndarray], Batch]

    def rows(self, first: int, count: int) -> Batch:
        return self.read(np.arange(first, min(first + count, self.size)))

    def last(self, count: int) -> Batch:
        return self.rows(max(0, self.size - count), count)


def targets(brief: Brief) -> list[str]:
    """The sources that the metric is of, or the one name of the records that are scored."""
    if brief.scored:
        return [brief.scored.name]
    if (one := brief.train.select_by.removeprefix("eval/").partition("/")[2]) in brief.sources:
        return [one]
    free = [name for name in brief.sources if name not in brief.sampler.keep]
    held_out = [name for name in free if len(brief.sources[name].holdout)]
    return list(dict.fromkeys(brief.train.eval_sources or held_out or free))


def is_by_score(brief: Brief) -> bool:
    """As against a loss."""
    return brief.scored is not None or "accuracy" in brief.train.select_by.removeprefix("eval/").split("/")[0]


def pool(brief: Brief, name: str) -> Pool:
    scored = brief.scored if brief.scored and brief.scored.name == name else None
    source = scored.examples if scored else brief.sources[name]
    place = scored.place if scored else brief.schedule.names.index(name)
    rows, places = source.train, range(source.rows)
    if source.evaluates_all:
        rows, places = source.holdout, range(brief.train.eval_part == "even", len(source.holdout), 2)
        if brief.train.eval_part == "all" or not len(places):
            raise UserError(
                f"sampler=adaptive steers by examples that it does not report, and all of '{name}' is "
                f"evaluated. Set mixture.sources.{name}.holdout=0.5, or leave it out of train.eval_sources."
            )
    order = Order([name], [len(places)], brief.schedule.seed)

    def read(draws: np.ndarray) -> Batch:
        indices = places.start + places.step * order.rows(draws * 0, draws) if len(draws) else draws
        batch = gather([rows], draws * 0, indices)
        if scored and brief.form.has_preferences:
            batch = batch.with_columns(tag=np.full(len(batch.lengths), SUPERVISED))
        return dataclasses.replace(batch, sources=batch.sources + place)

    return Pool(len(places), read)
