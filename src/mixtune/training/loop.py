"""The training loop: a run, and one step."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mixtune import files
from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.errors import Interrupted
from mixtune.launch import stop
from mixtune.mixing.batches import Batch, iter_batches
from mixtune.mixing.schedule import Schedule
from mixtune.runs.folder import RunFolder
from mixtune.runs.metrics import MetricsLog
from mixtune.training import device as devices
from mixtune.training import selection
from mixtune.training.accumulation import Accumulator, AllRanksFailed, SplitBatch
from mixtune.training.backends import Backend
from mixtune.training.checkpoints import Checkpoints
from mixtune.training.checkpoints.space import DiskSpace
from mixtune.training.evaluate import evaluate, held_out, means
from mixtune.training.rates import learning_rate
from mixtune.training.references import References
from mixtune.training.sizing import GB, Shape
from mixtune.training.world import World

# Under fp16 an overflow halves the loss scale and the step is run again, so no batch is skipped.
_FP16_ATTEMPTS = 16


@dataclass
class Loop:
    train: Train  # With its precision resolved.
    seed: int
    world: World
    folder: RunFolder
    sources: list[PreparedSource]
    schedule: Schedule
    backend: Backend
    accumulator: Accumulator
    checkpoints: Checkpoints
    shape: Shape
    space: DiskSpace
    references: References | None = None
    score: Callable[[int], dict[str, float]] | None = None  # A collective, for `train.score_every`.

    def gather_references(self) -> None:
        """For the whole run, while the weights are still the first ones."""
        if self.references:
            evaluated = held_out(self.sources, self.train, self.world.size)
            self.references.gather_all(self._trained(1), evaluated, self.schedule.steps)

    def _trained(self, first: int) -> Iterator[Batch]:
        return iter_batches(self.schedule, [source.train for source in self.sources], first)

    def run(self, done: int) -> int:
        """Train from the step after `done`, and return the last."""
        try:
            return self._run(done)
        except selection.Unscored as error:
            raise _ending(error) from None
        except AllRanksFailed:
            self.checkpoints.wait()
            self.world.gather(None)  # No rank ends the job while rank 0 is still publishing.
            raise

    def _run(self, done: int) -> int:
        train, steps, is_main, checkpoints = (
            self.train,
            self.schedule.steps,
            self.world.is_main,
            self.checkpoints,
        )
        checkpoints.before_decay = train.steady_steps(steps) if train.schedule == "wsd" else None
        if is_main:
            self.space.check(train, done, steps)
        log = MetricsLog(self.folder.metrics_file, done) if is_main else None
        if owed := checkpoints.standing.owed:
            checkpoints.standing = replace(checkpoints.standing, owed=None)
            self._judge(owed, stopping=False)
            if log:
                log.complete(owed)
        # The last step's evaluation is the run's result, so it is made again if its line was lost.
        if done == 0 or (self._is_last(done) and not self.world.from_main(log and log.has_last)):
            record = self.measured(done)
            if log:
                log.write(record)
        if self._is_last(done):
            return done
        if train.judges and not 0 < train.judged_every < steps:
            key = "train.eval_every" if train.select_by.startswith("eval/") else "train.score_every"
            self.world.notice(f"only the last of the {steps} steps can be the best one. Lower {key}.")
        limit = devices.matmul_rate(self.world.device, train.precision)
        with stop.deferred():
            started = saved_at = time.perf_counter()
            for step, split in self._batches(done):
                with self._profiled(train.profile and step == min(done + 3, steps)):
                    record, stopping = self.step(step, split)
                record |= self._speed(split, time.perf_counter() - started, limit)
                ending: BaseException = Interrupted()
                try:
                    saving = self._judge(record, stopping) or stopping or self._is_overdue(saved_at)
                except selection.Unscored as error:
                    checkpoints.standing = replace(checkpoints.standing, owed=record)
                    saving, stopping, ending = True, True, _ending(error)
                started = time.perf_counter()
                if log:
                    log.write(record, durable=saving)
                if self._is_last(step) and not stopping:
                    self._save_last(step, record.get("eval/loss"))
                    break
                self.checkpoints.raise_if_failed()
                if saving:
                    self.checkpoints.save(self.backend, step, record.get("eval/loss"))
                    started = saved_at = time.perf_counter()
                if stopping:
                    self.checkpoints.wait()
                    self.world.gather(None)  # torchrun ends every rank once one has exited.
                    self.world.notice(f"stopped after step {step}, which is saved.")
                    raise ending
        if step < steps:
            self.world.notice(
                f"training ends after step {step} of {steps}, as {train.select_by} has had no new best in "
                f"{train.patience} evaluation(s)."
            )
        return step

    def measured(self, step: int) -> dict[str, Any]:
        """The line of a step that is not trained here. It must have what steps are judged by."""
        try:
            record = {"step": step, **self.evaluate(step), **(self.score(step) if self.score else {})}
        except selection.Unscored as error:
            raise _ending(error) from None
        selection.check(record, self.train)
        return record

    def _is_overdue(self, saved_at: float) -> bool:
        """A collective: whether `train.checkpoint_minutes` have passed, by rank 0's clock."""
        seconds = 60 * self.train.checkpoint_minutes if self.train.checkpoint_every else 0
        return bool(seconds) and self.world.from_main(time.perf_counter() - saved_at > seconds)

    def _is_last(self, step: int) -> bool:
        return step == self.schedule.steps or self.checkpoints.standing.is_out_of_patience(self.train)

    def _judge(self, record: dict[str, Any], stopping: bool) -> bool:
        """Add to a step's `record` what is due to be measured. Returns whether the step is to be saved."""
        train, step, steps, checkpoints = self.train, record["step"], self.schedule.steps, self.checkpoints
        saving = _is_due(step, train.checkpoint_every, steps) or step == checkpoints.before_decay
        scoring = self.score and _is_due(step, train.score_every or 0, steps)
        if scoring and stopping:
            raise selection.Unscored("")
        due = scoring or _is_due(step, train.eval_every, steps)
        if due or (saving and train.keep_best and not stopping):
            record |= self.evaluate(step)
        if self.score and scoring:
            record |= self.score(step)
        if due:  # How often it is saved, and where it is stopped, must not change the choice.
            checkpoints.standing = checkpoints.standing.after(record, train)
        is_best = checkpoints.standing.selected(train) == step or checkpoints.is_among_best(
            record.get("eval/loss")
        )
        return saving or is_best or self._is_last(step)

    def _save_last(self, step: int, eval_loss: float | None) -> None:
        """The model comes before this checkpoint, which is there only in case exporting fails."""
        self.checkpoints.settle()
        if self.world.from_main(self.world.is_main and self.space.crowds_out_the_model()):
            self.world.notice("the last step gets no checkpoint, as it would leave no room for the model.")
        else:
            self.checkpoints.save_last(self.backend, step, eval_loss)

    def _batches(self, done: int) -> Iterator[tuple[int, SplitBatch]]:
        """Each step's data, loaded while the step before it runs."""
        batches = self._trained(done + 1)

        def load(step: int) -> tuple[int, SplitBatch]:
            return step, self.accumulator.split(next(batches))

        # A new thread would pin memory through GPU 0.
        select = torch.cuda.set_device if self.world.on_gpu else None
        with ThreadPoolExecutor(1, initializer=select, initargs=(self.world.device,)) as loader:  # type: ignore[arg-type]
            ahead = None
            for step in range(done + 1, self.schedule.steps + 1):
                loaded = ahead.result() if ahead else load(step)
                ahead = loader.submit(load, step + 1) if step < self.schedule.steps else None
                yield loaded

    def step(self, step: int, split: SplitBatch) -> tuple[dict[str, Any], bool]:
        """One update. Returns its metrics, and whether any rank was asked to stop."""
        lr, names = learning_rate(self.train, step, self.schedule.steps), self.schedule.names
        loss, sums, norm, stopping = self.update(split, lr, step, f"step {step}")
        objective = self.backend.objective
        rows = np.bincount(split.batch.sources, minlength=len(names)).tolist()
        record = {"step": step, "loss": loss, "lr": lr, "grad_norm": norm}
        record |= objective.routing.metrics() if objective.routing else {}
        measured = means(names, objective.measures, sums, objective.count(split.batch, len(names)))
        for measure, values in measured.items():
            record |= {f"{measure}/{name}": value for name, value in values.items()}
        return record | {"rows": {name: n for name, n in zip(names, rows, strict=True) if n}}, stopping

    def update(
        self, split: SplitBatch, lr: float, step: int, what: str
    ) -> tuple[float, np.ndarray, float, bool]:
        """Returns the loss, each source's sums, the gradient's norm, and whether the run is to stop."""
        weights = self.backend.objective.weights(split.batch, len(self.sources))
        # From the step, so that a continued run needs no generator state. A CPU generator keeps 32 bits.
        seed = (self.seed * 2654435761 + step * self.world.size + self.world.rank) % 2**32
        for _ in range(_FP16_ATTEMPTS if self.train.precision == "fp16" else 1):
            sums, stopping = self.accumulator.train(split, float(weights.max()), seed, what)
            _check_finite(loss := float(weights @ sums[:, 0]), "loss", what)
            self.checkpoints.release()
            if math.isfinite(norm := self.backend.update(lr)):
                break
        _check_finite(norm, "gradient", what)
        return loss, sums, norm, stopping

    def evaluate(self, step: int) -> dict[str, float]:
        sources = dict(zip(self.schedule.names, self.sources, strict=True))
        record = evaluate(self.accumulator, sources, self.train, step)
        _check_finite(sum(record.values()), "held-out loss", f"step {step}")
        return record

    def _speed(self, split: SplitBatch, seconds: float, limit: float) -> dict[str, Any]:
        """Tokens are the whole batch's; utilisation and memory are this rank's."""
        flops = sum(self.shape.flops(each) for each in split.micro_batches if not each.idle)
        return {
            "tokens": len(split.batch.ids),
            "tokens_per_second": len(split.batch.ids) / seconds,
            "mfu": flops / seconds / limit,
            "peak_memory_gb": devices.peak_memory(self.world.device) / GB,
        }

    @contextmanager
    def _profiled(self, wanted: bool) -> Iterator[None]:
        if not wanted:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        with files.atomic(self.folder.path / "profile" / f"rank-{self.world.rank}.json") as scratch:
            profile.export_chrome_trace(str(scratch))


def _ending(error: selection.Unscored) -> BaseException:
    return AllRanksFailed(str(error)) if str(error) else Interrupted()


def _is_due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)


def _check_finite(value: float, what: str, when: str) -> None:
    if not math.isfinite(value):
        raise AllRanksFailed(
            f"the {what} is not finite at {when}, so the run stops; any checkpoint from before is "
            "kept. Start a new run with a lower train.lr or a wider train.precision."
        )
