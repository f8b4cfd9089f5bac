"""The training loop. `setup.py` builds its parts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from mixtune import files
from mixtune.config.training import Train
from mixtune.errors import Interrupted
from mixtune.launch import stop
from mixtune.mixing.rates import learning_rate
from mixtune.objectives.transforms import TransformFailed
from mixtune.runs.folder import RunFolder
from mixtune.runs.metrics import MetricsLog
from mixtune.runs.replies import RepliesLog
from mixtune.training import device as devices
from mixtune.training.best_step import Record
from mixtune.training.course import Course
from mixtune.training.evaluate import Evaluator, means
from mixtune.training.saving import Saver
from mixtune.training.sizing.shape import GB, Shape
from mixtune.training.stepper import Stepper, Update


@dataclass
class Loop:
    train: Train  # With its precision resolved.
    folder: RunFolder
    source_names: list[str]
    course: Course
    stepper: Stepper
    evaluator: Evaluator
    saver: Saver
    shape: Shape

    def run(self, done: int) -> int:
        """Train on the steps after `done`. Returns the last step."""
        evaluator, saver, world = self.evaluator, self.saver, self.stepper.world
        steps = self.course.schedule.steps
        log = MetricsLog(self.folder.metrics_file, done) if world.is_main else None
        replies = RepliesLog(self.folder.replies_file, done) if world.is_main else None
        evaluator.start(done, log)
        if evaluator.is_last(done):
            evaluator.finish(done)
            return done
        peak_flops = devices.matmul_rate(world.device, self.train.precision)
        with stop.deferred(), saver.saving():
            started, unsaved = time.perf_counter(), None
            for split in chain.from_iterable(map(self.stepper.prefetch, self.course.stretches(done))):
                step, lr = split.batch.step, learning_rate(self.train, split.batch.step, steps)
                try:
                    with self._profiled(step == min(done + 3, steps)):
                        update = self.stepper.update(split, lr)
                except TransformFailed as failure:
                    if unsaved:
                        saver.save_if(True, unsaved)
                        saver.stop(step - 1, failure)
                    raise
                record = self._record(update, lr, time.perf_counter() - started, peak_flops)
                self.course.observe(record)
                ending: BaseException | None = Interrupted() if update.stop_requested else None
                ending = evaluator.evaluate_if_due(record, saver.is_due(step), ending)
                is_last = evaluator.is_last(step) and not ending
                saves = is_last or bool(ending) or saver.wants(record)
                if log and replies:
                    replies.write(step, [line for each in self.stepper.transforms for line in each.replies()])
                    log.write(record, durable=saves)
                if is_last:
                    saver.save_last(record)
                    break
                saver.save_if(saves, record)
                if ending:
                    saver.stop(step, ending)
                started, unsaved = time.perf_counter(), None if saves else record
        evaluator.finish(step)
        return step

    def _record(self, update: Update, lr: float, seconds: float, peak_flops: float) -> Record:
        """Tokens are the whole batch's; utilisation and memory are this rank's."""
        batch, objective, names = update.split.batch, self.stepper.objective, self.source_names
        record = {"step": batch.step, "loss": update.loss, "lr": lr, "grad_norm": update.grad_norm}
        record |= objective.metrics()
        for transform in self.stepper.transforms:
            added = transform.metrics()  # Two of them may sample.
            record |= {name: record.get(name, 0) + value for name, value in added.items()}
        counts, measures = objective.count(batch), self.stepper.measures
        for measure, values in means(names, measures, batch.piece_sources, update.sums, counts).items():
            record |= {f"{measure}/{name}": value for name, value in values.items()}
        rows = np.bincount(batch.sources, minlength=len(names)).tolist()
        flops = sum(self.shape.flops(micro) for micro in update.split.micro_batches if not micro.idle)
        if "sampling_seconds" in record:  # `tokens` then counts only what was trained on.
            record["step_seconds"] = seconds
        return record | {
            "rows": {name: count for name, count in zip(names, rows, strict=True) if count},
            "tokens": len(batch.ids),
            "tokens_per_second": len(batch.ids) / seconds,
            "mfu": flops / seconds / peak_flops,
            "peak_memory_gb": devices.peak_memory(self.stepper.world.device) / GB,
        }

    @contextmanager
    def _profiled(self, is_the_step: bool) -> Iterator[None]:
        if not (self.train.profile and is_the_step):
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        with files.atomic(self.folder.path / "profile" / f"rank-{self.stepper.world.rank}.json") as scratch:
            profile.export_chrome_trace(str(scratch))
