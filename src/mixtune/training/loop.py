"""The training loop: a run, and one step."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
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

    def gather_references(self) -> None:
        """For the whole run, while the weights are still the first ones."""
        if self.references:
            evaluated = held_out(self.sources, self.train, self.world.size)
            self.references.gather_all(self._trained(1), evaluated, self.schedule.steps)

    def _trained(self, first: int) -> Iterator[Batch]:
        return iter_batches(self.schedule, [source.train for source in self.sources], first)

    def run(self, done: int) -> None:
        """Train from the step after `done` to the last."""
        try:
            self._run(done)
        except AllRanksFailed:
            self.checkpoints.wait()
            self.world.gather(None)  # No rank ends the job while rank 0 is still writing.
            raise

    def _run(self, done: int) -> None:
        train, steps, is_main = self.train, self.schedule.steps, self.world.is_main
        if is_main:
            self.space.check(train, done, steps)
        log = MetricsLog(self.folder.metrics_file, done) if is_main else None
        # The last step's evaluation is the run's result, so it is made again if its line was lost.
        if done == 0 or (done == steps and not self.world.from_main(log and log.has_last)):
            evaluation = self.evaluate(done)
            if log:
                log.write({"step": done, **evaluation})
        limit = devices.matmul_rate(self.world.device, train.precision)
        with stop.deferred():
            started = time.perf_counter()
            for step, split in self._batches(done):
                with self._profiled(train.profile and step == min(done + 3, steps)):
                    record, stopping = self.step(step, split)
                record |= self._speed(split, time.perf_counter() - started, limit)
                saving = stopping or _is_due(step, train.checkpoint_every, steps)
                evaluating = _is_due(step, train.eval_every, steps) or (
                    saving and train.keep_best and not stopping
                )
                if evaluating:
                    record |= self.evaluate(step)
                saving = saving or self.checkpoints.is_among_best(record.get("eval/loss"))
                started = time.perf_counter()
                if log:
                    log.write(record, durable=saving)
                if step == steps and not stopping:
                    self._save_last(step, record.get("eval/loss"))
                    break
                self.checkpoints.raise_if_failed()
                if saving:
                    self.checkpoints.save(self.backend, step, record.get("eval/loss"))
                    started = time.perf_counter()
                if stopping:
                    self.checkpoints.wait()
                    self.world.gather(None)  # torchrun ends every rank once one has exited.
                    self.world.notice(f"stopped after step {step}, which is saved.")
                    raise Interrupted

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


def _is_due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)


def _check_finite(value: float, what: str, when: str) -> None:
    if not math.isfinite(value):
        raise AllRanksFailed(
            f"the {what} is not finite at {when}, so the run stops; any checkpoint from before is "
            "kept. Start a new run with a lower train.lr or a wider train.precision."
        )
