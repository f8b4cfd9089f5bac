"""The training loop: a run, one step, and an evaluation."""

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
from mixtune.config.schema import Config
from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.errors import Interrupted, JobFailed
from mixtune.launch import stop
from mixtune.mixing.batches import Batch, gather, iter_batches
from mixtune.mixing.schedule import Schedule
from mixtune.runs.folder import RunFolder
from mixtune.runs.metrics import MetricsLog
from mixtune.training import device as devices
from mixtune.training.backends import Backend
from mixtune.training.checkpoints import Checkpoints
from mixtune.training.checkpoints.space import DiskSpace
from mixtune.training.micro_batches import MicroBatch, Splitter
from mixtune.training.sizing import GB, Shape
from mixtune.training.world import World

# Under fp16 an overflow halves the loss scale and the step is run again, so no batch is skipped.
_FP16_ATTEMPTS = 16


def learning_rate(train: Train, step: int, steps: int) -> float:
    """A linear warm-up, then a decay that would reach 0 just after the last step."""
    warmup = math.ceil(round(train.warmup * steps, 9) if train.warmup < 1 else train.warmup)
    if step <= warmup:
        return train.lr * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    decay = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}
    return train.lr * decay[train.schedule]


@dataclass
class Loop:
    config: Config  # With its backend and precision resolved.
    world: World
    folder: RunFolder
    sources: list[PreparedSource]
    schedule: Schedule
    backend: Backend
    splitter: Splitter
    checkpoints: Checkpoints
    shape: Shape
    space: DiskSpace

    def run(self, done: int) -> None:
        train, steps, is_main = self.config.train, self.schedule.steps, self.world.is_main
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
            for step, batch, micro_batches in self._batches(done):
                with self._profiled(train.profile and step == min(done + 3, steps)):
                    record, stopping = self.step(step, batch, micro_batches)
                record |= self._speed(batch, micro_batches, time.perf_counter() - started, limit)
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

    def _batches(self, done: int) -> Iterator[tuple[int, Batch, list[MicroBatch]]]:
        """Each step's data, loaded while the step before it runs."""
        batches = iter_batches(self.schedule, [source.train for source in self.sources], done + 1)

        def load(step: int) -> tuple[int, Batch, list[MicroBatch]]:
            batch = next(batches)
            return step, batch, self.splitter.split(batch)

        # A new thread would pin memory through GPU 0.
        select = torch.cuda.set_device if self.world.on_gpu else None
        with ThreadPoolExecutor(1, initializer=select, initargs=(self.world.device,)) as loader:  # type: ignore[arg-type]
            ahead = None
            for step in range(done + 1, self.schedule.steps + 1):
                loaded = ahead.result() if ahead else load(step)
                ahead = loader.submit(load, step + 1) if step < self.schedule.steps else None
                yield loaded

    def step(self, step: int, batch: Batch, micro_batches: list[MicroBatch]) -> tuple[dict[str, Any], bool]:
        """One update. Returns its metrics, and whether any rank was asked to stop."""
        lr = learning_rate(self.config.train, step, self.schedule.steps)
        counts = self._supervised(batch)
        weight = 1 / max(1, int(counts.sum()))
        self.backend.module.train()
        for _ in range(_FP16_ATTEMPTS if self.config.train.precision == "fp16" else 1):
            self._seed_dropout(step)
            sums = self._zeros()
            for index, each in enumerate(micro_batches, 1):
                each = each.to(self.world.device)
                _add(sums, each, self.backend.accumulate(each, weight, last=index == len(micro_batches)))
            norm = self.backend.update(lr)
            sums[-1] = float(stop.requested.is_set())
            *losses, stopping = self.world.sum(sums).tolist()
            if math.isfinite(norm) or not math.isfinite(sum(losses)):
                break
        self._check_finite(sum(losses), "loss", step)
        self._check_finite(norm, "gradient", step)
        names = self.schedule.names
        rows = np.bincount(batch.sources, minlength=len(names)).tolist()
        record = {"step": step, "loss": sum(losses) * weight, "lr": lr, "grad_norm": norm}
        record |= {
            f"loss/{name}": loss / int(n) for name, loss, n in zip(names, losses, counts, strict=True) if n
        }
        return record | {"rows": {name: n for name, n in zip(names, rows, strict=True) if n}}, stopping > 0

    @torch.no_grad()
    def evaluate(self, step: int) -> dict[str, float]:
        """Each source's mean loss over its held-out tokens, and the plain mean of those."""
        train, rows = self.config.train, [source.holdout for source in self.sources]
        part = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}[train.eval_part]
        chosen = [np.arange(len(held))[part] for held in rows]
        sources = np.repeat(np.arange(len(rows)), [len(indices) for indices in chosen])
        indices = np.concatenate(chosen)
        sums, counts = self._zeros(), np.zeros(len(rows), np.int64)
        self.backend.module.eval()
        size = max(train.batch_size, 64 * self.world.size)
        for start in range(0, len(indices), size):
            batch = gather(rows, sources[start : start + size], indices[start : start + size])
            counts += self._supervised(batch)
            for each in self.splitter.split(batch):
                each = each.to(self.world.device)
                _add(sums, each, self.backend.module(each)[1])
        totals = zip(self.schedule.names, self.world.sum(sums).tolist(), counts.tolist(), strict=False)
        losses = {name: total / count for name, total, count in totals if count}
        self._check_finite(sum(losses.values()), "held-out loss", step)
        record = {f"eval/loss/{name}": loss for name, loss in losses.items()}
        averaged = [loss for name, loss in losses.items() if name in (train.eval_sources or losses)]
        return {"eval/loss": sum(averaged) / len(averaged), **record} if averaged else record

    def _zeros(self) -> torch.Tensor:
        """A sum per source, and one more slot, so that the stop flag needs no collective of its own."""
        return torch.zeros(len(self.sources) + 1, dtype=torch.float64, device=self.world.device)

    def _supervised(self, batch: Batch) -> np.ndarray:
        source_of_token = np.repeat(np.repeat(batch.sources, batch.pieces_per_row), batch.lengths)
        return np.bincount(source_of_token[batch.supervised], minlength=len(self.sources))

    def _seed_dropout(self, step: int) -> None:
        # From the step, so that a continued run needs no generator state. A CPU generator keeps 32 bits.
        seed = (self.config.seed * 2654435761 + step * self.world.size + self.world.rank) % 2**32
        (torch.cuda if self.world.on_gpu else torch.default_generator).manual_seed(seed)

    def _check_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            self.checkpoints.wait()
            self.world.gather(None)  # No rank ends the job while rank 0 is still writing.
            raise JobFailed(
                f"the {what} is not finite at step {step}, so the run stops; any checkpoint from before is "
                "kept. Start a new run with a lower train.lr or a wider train.precision."
            )

    def _speed(
        self, batch: Batch, micro_batches: list[MicroBatch], seconds: float, limit: float
    ) -> dict[str, Any]:
        """Tokens are the whole batch's; utilisation and memory are this rank's."""
        flops = sum(self.shape.flops(each) for each in micro_batches if not each.idle)
        return {
            "tokens": len(batch.ids),
            "tokens_per_second": len(batch.ids) / seconds,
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


def _add(sums: torch.Tensor, batch: MicroBatch, losses: torch.Tensor) -> None:
    if not batch.idle:
        sums.index_add_(0, batch.sources, losses.double())
