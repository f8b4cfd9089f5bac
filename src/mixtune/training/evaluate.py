"""The loss on the held-out rows, the scores of `train.score_every`, and when each is due."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mixtune.config.training import Train, is_due
from mixtune.data.prepared import PreparedSource
from mixtune.errors import Interrupted
from mixtune.launch.world import AllRanksFailed
from mixtune.mixing.batches import Batch, gather
from mixtune.mixing.noise import standard_error
from mixtune.objectives.transforms import TransformFailed
from mixtune.runs.metrics import MetricsLog
from mixtune.training.best_step import BestStep, Record
from mixtune.training.stepper import Stepper, check_finite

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
    names: Sequence[str], measures: Sequence[str], sources: np.ndarray, terms: np.ndarray, counts: np.ndarray
) -> dict[str, dict[str, float]]:
    """Per-source means of the loss and of each measure. The arrays have one row per piece."""
    sums, counts = np.zeros((len(names), terms.shape[1])), np.bincount(sources, counts, len(names))
    np.add.at(sums, sources, terms)
    return {
        measure: {
            name: total / count
            for name, total, count in zip(names, column, counts.tolist(), strict=True)
            if count and (measure == "loss" or not math.isnan(total))
        }
        for measure, column in zip(["loss", *measures], sums.T.tolist(), strict=True)
    }


def evaluate(
    stepper: Stepper, sources: dict[str, PreparedSource], train: Train, step: int
) -> dict[str, float]:
    """Each source's mean loss, and as `eval/loss` the plain mean of those. The same for each measure.

    `eval/stderr` is the standard error of the loss."""
    objective, measures = stepper.objective, stepper.measures
    by_example: list[np.ndarray] = [np.zeros((0, 3 + len(measures)))]  # Its source, its count and its terms.
    for drawn in held_out(list(sources.values()), train, stepper.world.size):
        batch, sums = stepper.measure(drawn, f"the evaluation of step {step}")
        firsts = np.flatnonzero(np.diff(objective.example_numbers(batch), prepend=-1))
        terms = np.column_stack([objective.count(batch), sums])
        by_example.append(np.column_stack([batch.piece_sources[firsts], np.add.reduceat(terms, firsts)]))
    table = np.concatenate(by_example)
    owner, count, term = table[:, 0].astype(np.int64), table[:, 1], table[:, 2:]
    measured = means(list(sources), measures, owner, term, count)
    record = {}
    for measure, values in measured.items():
        if averaged := [value for name, value in values.items() if name in (train.eval_sources or values)]:
            record[f"eval/{measure}"] = sum(averaged) / len(averaged)
        record |= {f"eval/{measure}/{name}": value for name, value in values.items()}
    errors = {
        name: standard_error(term[owner == at, 0], count[owner == at]) for at, name in enumerate(sources)
    }
    known = {name: error for name, error in errors.items() if error is not None}
    if (targets := set(train.eval_sources or measured["loss"])) and targets <= known.keys():
        record["eval/stderr"] = math.hypot(*(known[name] for name in sorted(targets))) / len(targets)
    return record | {f"eval/stderr/{name}": error for name, error in known.items()}


@dataclass
class Evaluator:
    """Every method is a collective."""

    train: Train
    steps: int
    stepper: Stepper
    sources: dict[str, PreparedSource]
    best_step: BestStep
    # For `train.score_every`. On every rank alike it may raise `Interrupted` or `AllRanksFailed`.
    score: Callable[[int], dict[str, float]] | None = None

    def start(self, done: int, log: MetricsLog | None) -> None:
        """Run any evaluation that the log lacks up to step `done`."""
        train, world = self.train, self.stepper.world
        if pending := self.best_step.pending:
            self.best_step.pending = None
            if failure := self.evaluate_if_due(pending, False, None):
                raise failure
            if log:
                log.complete(pending)
        # The last step's evaluation is the run's result, so it is made again if its line was lost.
        if done == 0 or (self.is_last(done) and not world.from_main(log and log.has_last)):
            record = self.measure(done)
            if log:
                log.write(record)
        if train.tracks_best_step and not (self.is_last(done) or 0 < train.compared_every < self.steps):
            key = "train.eval_every" if train.select_by.startswith("eval/") else "train.score_every"
            world.notice(f"only the last of the {self.steps} steps can be the best one. Lower {key}.")

    def measure(self, step: int) -> Record:
        """The metrics of a step that is not trained here. They must include `train.select_by`."""
        record = {"step": step, **self.losses(step), **(self.score(step) if self.score else {})}
        self.best_step.check(record)
        return record

    def losses(self, step: int) -> dict[str, float]:
        record = evaluate(self.stepper, self.sources, self.train, step)
        check_finite(sum(record.values()), "held-out loss", f"step {step}")
        return record

    def evaluate_if_due(
        self, record: Record, saves: bool, ending: BaseException | None
    ) -> BaseException | None:
        """Add to a step's `record` what is due. Returns what ends the run: `ending`, or a failed scoring."""
        train, step = self.train, record["step"]
        steps = step if self.stepper.why_spent() else self.steps
        score = self.score if is_due(step, train.score_every, steps) else None
        if score and ending:
            self.best_step.pending = record
            return ending
        is_compared = score or is_due(step, train.eval_every, steps)
        try:
            if is_compared or (saves and train.keep_best and not ending):
                record |= self.losses(step)
        except TransformFailed as failure:
            self.best_step.pending = record
            return failure
        try:
            record |= score(step) if score else {}
        except (Interrupted, AllRanksFailed) as failure:
            self.best_step.pending = record
            return failure
        if is_compared:  # How often it is saved, and where it is stopped, must not change the choice.
            self.best_step.compare(record)
        return ending

    def is_last(self, step: int) -> bool:
        return step == self.steps or self.best_step.is_out_of_patience or bool(self.stepper.why_spent())

    def finish(self, last: int) -> None:
        if last < self.steps:
            stale = f"{self.train.select_by} has had no new best in {self.train.patience} evaluation(s)"
            why = self.stepper.why_spent() or stale
            self.stepper.world.notice(f"training ends after step {last} of {self.steps}, as {why}.")
