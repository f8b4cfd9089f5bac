"""One step: annotate the batch that was drawn, and update the weights by its loss."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from mixtune.launch.world import AllRanksFailed
from mixtune.mixing.batches import Batch
from mixtune.objectives.transforms import Transform
from mixtune.training.accumulation import Accumulator, SplitBatch
from mixtune.training.backends.base import WEIGHT, restarting
from mixtune.training.shards import Shard

# Under fp16 an overflow halves the loss scale and the step is run again, so no batch is skipped.
_FP16_ATTEMPTS = 16


class Update(NamedTuple):
    split: SplitBatch  # As it was annotated.
    loss: float
    sums: np.ndarray  # [pieces, 1 + measures]
    grad_norm: float
    stop_requested: bool  # On any rank.


def check_finite(value: float, what: str, when: str) -> None:
    if not math.isfinite(value):
        raise AllRanksFailed(
            f"the {what} is not finite at {when}, so the run stops; any checkpoint from before is "
            "kept. Start a new run with a lower train.lr or a wider train.precision."
        )


@dataclass
class Stepper:
    """All that the loop and a sampler's pilot are given of the model. Every method is a collective."""

    policy: Accumulator
    transforms: list[Transform]
    seed: int
    wait_until_copied: Callable[[], None] = lambda: None  # A checkpoint may still be reading the weights.

    def __post_init__(self) -> None:
        self.backend, self.world = self.policy.backend, self.policy.world
        self.objective = self.backend.objective

    @property
    def measures(self) -> tuple[str, ...]:
        """What is known of each piece beside its loss."""
        added = (name for transform in self.transforms for name in transform.measures)
        return tuple(dict.fromkeys([*self.objective.settings.measures, *added]))

    def _measured(self, batch: Batch, sums: np.ndarray) -> np.ndarray:
        """The objective's `sums`, with the transforms' measures."""
        measures = self.measures
        sums = np.pad(sums, [(0, 0), (0, 1 + len(measures) - sums.shape[1])], constant_values=np.nan)
        for transform in self.transforms:
            for name, values in transform.measured(batch, sums[:, 0]).items():
                np.copyto(sums[:, 1 + measures.index(name)], values, where=~np.isnan(values))
        return sums

    def start(self, batches: Iterable[Batch]) -> list[str]:
        """Show the transforms all batches to come, before the first update. Returns their notices."""
        return list(filter(None, [transform.start(batches, self.policy) for transform in self.transforms]))

    def annotate(self, batch: Batch) -> Batch:
        for transform in self.transforms:
            batch = transform(batch, self.policy)
        return batch

    def prefetch(self, batches: Iterator[Batch]) -> Iterator[SplitBatch]:
        """Load each batch during the step before it. Without transforms, also split it there."""

        def load() -> SplitBatch | None:
            if (batch := next(batches, None)) is None:
                return None
            return SplitBatch(batch) if self.transforms else self.policy.split(batch)

        # A new thread would pin memory through GPU 0.
        select = torch.cuda.set_device if self.world.on_gpu else lambda _: None
        with ThreadPoolExecutor(1, initializer=select, initargs=(self.world.device,)) as loader:
            ahead = loader.submit(load)
            while split := ahead.result():
                ahead = loader.submit(load)
                yield split

    def update(self, split: SplitBatch, lr: float) -> Update:
        """Of several updates on one batch, it returns the means."""
        if self.transforms:
            split = SplitBatch(self.annotate(split.batch))
        updates = [self._update(split, lr, not at) for at in range(self.objective.settings.updates_per_step)]
        loss, norm = np.mean([(update.loss, update.grad_norm) for update in updates], 0).tolist()
        sums = self._measured(split.batch, np.mean([update.sums for update in updates], 0))
        return Update(split, loss, sums, norm, updates[-1].stop_requested)

    def _update(self, split: SplitBatch, lr: float, is_first: bool) -> Update:
        step, weights = split.batch.step, self.objective.weights(split.batch)
        when = f"step {step}" if step > 0 else "a step of the sampler's pilot"
        # From the step, so that a resumed run needs no RNG state. A CPU generator keeps 32 bits.
        seed = (self.seed * 2654435761 + step * self.world.size + self.world.rank) % 2**32
        for _ in range(_FP16_ATTEMPTS if self.objective.compute_dtype is torch.float16 else 1):
            sums, stop_requested = self.policy.train(split, float(weights.max(initial=0)), seed, when)
            check_finite(loss := float(weights @ sums[:, 0]), "loss", when)
            if is_first:
                self.objective.check_first_pass(split.batch, sums)
            self.wait_until_copied()
            if math.isfinite(norm := self.backend.update(lr)):
                break
        check_finite(norm, "gradient", when)
        return Update(split, loss, sums, norm, stop_requested)

    def train_on(self, batch: Batch, lr: float) -> float:
        """Returns the batch's loss before the update."""
        return self.update(SplitBatch(batch), lr).loss

    def measure(self, batch: Batch, what: str) -> tuple[Batch, np.ndarray]:
        """The batch as it was annotated, and each piece's summed loss and measures."""
        batch = self.annotate(batch)
        return batch, self._measured(batch, self.objective.held_out(batch, self.policy.evaluate(batch, what)))

    def plain_losses(self, batch: Batch, what: str) -> np.ndarray:
        """Each piece's summed loss, with no transform, and so whatever its source's teacher says."""
        return self.policy.evaluate(batch, what)[:, 0]

    def why_spent(self) -> str | None:
        return next(filter(None, (transform.why_spent() for transform in self.transforms)), None)

    def count(self, batch: Batch) -> np.ndarray:
        return self.objective.count(batch)

    @contextmanager
    def restoring(self) -> Iterator[Callable[[], None]]:
        """Use before the first step. On exit, and on each call of what it yields, all updates are undone."""
        backend, world, is_sharded = self.backend, self.world, self.backend.settings.is_sharded
        # Each rank keeps its part on its host. If all hold the same, only rank 0 does.
        first = {
            key.partition("/")[2]: shard.values.to("cpu", copy=True)
            for key, shard in backend.shards().items()
            if key.startswith(f"{WEIGHT}/") and (is_sharded or world.is_main)
        }
        passes = self.policy.training_passes

        def put_back(name: str, shard: Shard) -> None:
            if is_sharded:
                shard.values.copy_(first[name])
            else:
                shard.take(world.broadcast(first.get(name, shard.values)))

        def restore() -> None:
            nonlocal passes
            if passes != self.policy.training_passes:
                backend.load(restarting(put_back), 0)
                passes = self.policy.training_passes

        yield restore
        restore()
