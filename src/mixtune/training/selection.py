"""Which step is the best so far, for `train.select` and `train.patience`."""

import dataclasses
from typing import Any

from mixtune.config.training import Train
from mixtune.errors import UserError, suggest

Record = dict[str, Any]  # A step's line of metrics.jsonl.


class Unscored(Exception):
    """Every rank raises this when a scoring fails or, with no message, is interrupted."""


@dataclasses.dataclass(frozen=True)
class Standing:
    """Every checkpoint holds this, so a continued run ends as an unbroken one does."""

    best: Record | None = None
    stale: int = 0  # The steps that were judged after it.
    owed: Record | None = None  # The checkpoint's own step, if it was saved before it could be scored.

    def after(self, record: Record, train: Train) -> "Standing":
        if not train.judges or train.select_by not in record:
            return self
        if self.best is None or is_better(record, self.best, train):
            return Standing(record)
        return Standing(self.best, self.stale + 1)

    def selected(self, train: Train) -> int | None:
        """The step that `train.select=best` would export."""
        return self.best["step"] if self.best and train.select == "best" else None

    def is_out_of_patience(self, train: Train) -> bool:
        return train.patience is not None and self.stale >= train.patience


def is_better(record: Record, other: Record, train: Train) -> bool:
    """In a tie the earlier step stays."""
    gain = record[train.select_by] - other[train.select_by]
    return gain < 0 if train.minimises else gain > 0


def check(first: Record, train: Train) -> None:
    """`first` is the evaluation before training, which has every metric that a later one will."""
    if train.judges and train.select_by not in first:
        advice = suggest(train.select_by, first.keys() - {"step"}) or "Give a source a holdout."
        raise UserError(f"train.select_by: this run does not measure '{train.select_by}'. {advice}")
