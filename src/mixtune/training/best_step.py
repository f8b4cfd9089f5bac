"""Which step is the best so far, for `train.select` and `train.patience`."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.training import UNSEEN, Train
from mixtune.errors import UserError, suggest

Record = dict[str, Any]  # A step's line of metrics.jsonl.


@dataclass
class BestStep:
    """Its state is in every checkpoint, so a resumed run selects the same step as an uninterrupted one."""

    train: Train
    best: Record | None = None
    stale: int = 0  # Evaluations since the best one.
    pending: Record | None = None  # The checkpoint's own step, if it was saved before it could be scored.

    def compare(self, record: Record) -> None:
        if self.train.tracks_best_step and self.train.select_by in record:
            is_best = self.best is None or self.is_better(record, self.best)
            self.best, self.stale = (record, 0) if is_best else (self.best, self.stale + 1)

    def metric(self, *records: Record) -> str:
        """Records that training has would reward the step that has memorised most."""
        name = self.train.select_by
        has_seen = records[0].get(f"{name.rpartition('/')[0]}/seen")
        return name + UNSEEN if has_seen and all(name + UNSEEN in record for record in records) else name

    def is_better(self, record: Record, other: Record) -> bool:
        """In a tie the earlier step stays."""
        gain = record[metric := self.metric(record, other)] - other[metric]
        return gain < 0 if self.train.minimises else gain > 0

    @property
    def selected(self) -> int | None:
        """The step that `train.select=best` would export."""
        return self.best["step"] if self.best and self.train.select == "best" else None

    @property
    def is_out_of_patience(self) -> bool:
        return self.train.patience is not None and self.stale >= self.train.patience

    def check(self, first: Record) -> None:
        """`first` is the evaluation before training, which has every metric that a later one will."""
        if self.train.tracks_best_step and (metric := self.train.select_by) not in first:
            advice = suggest(metric, first.keys() - {"step"}) or "Give a source a holdout."
            raise UserError(f"train.select_by: this run does not measure '{metric}'. {advice}")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "stale": self.stale, "owed": self.pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.stale, self.pending = state.get("best"), state.get("stale", 0), state.get("owed")

    def steps_needed(self, state: dict[str, Any]) -> list[int]:
        return [state["best"]["step"]] if state.get("best") and self.train.select == "best" else []
