"""Run a batch as micro-batches, and again as smaller ones if any rank runs out of memory.

A rank that runs out cannot just stop, as the others would wait for it in their next collective. It catches
up with them on idle micro-batches, and tells them in the all-reduce of the losses. All ranks then drop
their gradients. No weight has changed by then, so the batch can start over.
"""

import gc
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from mixtune.errors import JobFailed
from mixtune.launch import stop
from mixtune.launch.world import AllRanksFailed
from mixtune.mixing.batches import Batch
from mixtune.objectives.micro_batches import MicroBatch, Splitter
from mixtune.training.backends.base import Backend


@dataclass
class SplitBatch:
    batch: Batch  # Of all ranks.
    micro_batches: list[MicroBatch] = field(default_factory=list)  # Of this rank,
    splitter: Splitter | None = None  # as this cut them.
    wants_logprobs: bool = False


class Accumulator:
    """Gradient accumulation over micro-batches. Transforms get it as their `Policy`."""

    def __init__(self, backend: Backend, splitter: Splitter) -> None:
        self.backend, self.splitter, self.world = backend, splitter, backend.world
        self.training_passes = 0

    @property
    def splitter_apart(self) -> Splitter:
        """Gives each rank rows of its own."""
        return replace(self.splitter, world=self.world)

    def split(self, batch: Batch) -> SplitBatch:
        splitter = self.splitter  # Read once, as the loader's thread calls this.
        return SplitBatch(batch, splitter.split(batch), splitter)

    def train(self, split: SplitBatch, weight: float, seed: int, what: str) -> tuple[np.ndarray, bool]:
        """Accumulate the gradient of `weight` times the batch's summed loss, with dropout from `seed`.

        Returns what `evaluate` does, and whether any rank was asked to stop.
        """
        self.training_passes += 1
        self.backend.module.train()
        while True:
            (torch.cuda if self.world.on_gpu else torch.default_generator).manual_seed(seed)
            if result := self._attempt(split, weight, what):
                return result

    def evaluate(self, batch: Batch, what: str) -> np.ndarray:
        """The summed loss and measures of each piece, as [pieces, 1 + measures]."""
        return self._without_gradient(SplitBatch(batch), what)

    def logprobs(self, batch: Batch, what: str) -> np.ndarray:
        return self._without_gradient(SplitBatch(batch, wants_logprobs=True), what)[:, 0]

    def _without_gradient(self, split: SplitBatch, what: str) -> np.ndarray:
        self.backend.module.eval()
        while True:
            if result := self._attempt(split, None, what):
                return result[0]

    def _attempt(self, split: SplitBatch, weight: float | None, what: str) -> tuple[np.ndarray, bool] | None:
        if split.splitter is not self.splitter:
            split.micro_batches, split.splitter = self.splitter.split(split.batch), self.splitter
        if split.wants_logprobs:
            split.micro_batches = [micro.for_logprobs() for micro in split.micro_batches]
        objective = self.backend.objective
        objective.begin_pass()
        losses = self._run(split.micro_batches, weight, what)
        failed = split.micro_batches[len(losses)] if len(losses) < len(split.micro_batches) else None
        if failed:
            gc.collect()  # Activations may be kept alive by reference cycles.
            torch.cuda.empty_cache()  # NCCL cannot use what torch has cached.
            self.backend.catch_up(len(losses), len(split.micro_batches), training=weight is not None)
        # Two more rows, so that the flags need no collective of their own.
        columns = 1 if split.wants_logprobs else 1 + len(objective.settings.measures)
        rows = len(split.batch.lengths) + 2
        sums = torch.zeros(rows, columns, dtype=torch.float64, device=self.world.device)
        is_counted = not (objective.sharers and objective.sharers.rank())  # They all have the same terms.
        for micro, terms in zip(split.micro_batches, losses, strict=False):
            if not micro.idle and is_counted:
                owners = micro.owners.to(sums.device, non_blocking=True)
                sums.index_add_(0, owners, terms.double().view(-1, columns))
        sums[-2], sums[-1] = float(stop.requested.is_set()), float(failed is not None)
        totals = self.world.sum(sums).cpu().numpy()
        if totals[-1, 0]:
            self._shrink(failed, weight is not None, what)
            return None
        objective.end_pass(self.world)
        return totals[:-2], bool(totals[-2, 0])

    def _run(self, micro_batches: list[MicroBatch], weight: float | None, what: str) -> list[torch.Tensor]:
        """The terms of each micro-batch's loss, up to the one that ran out of memory."""
        losses = []
        try:
            for index, micro in enumerate(micro_batches, 1):
                last = index == len(micro_batches)
                if weight is None:
                    losses.append(self.backend.evaluate(micro, last))
                else:
                    losses.append(self.backend.accumulate(micro, weight, last))
        except torch.OutOfMemoryError as error:
            if reason := self.backend.why_no_retry(error):
                raise JobFailed(
                    f"rank {self.world.rank} ran out of device memory in {what}, which cannot be retried: "
                    f"{reason}. {self._remedies(smaller=micro.examples > 1)}"
                ) from None
        return losses

    def _shrink(self, failed: MicroBatch | None, training: bool, what: str) -> None:
        failure = failed and (self.splitter.size(failed), failed.examples)
        reports = {rank: report for rank, report in enumerate(self.world.gather(failure)) if report}
        if training:
            self.backend.zero_grad()
        gave_up_memory = self.backend.save_memory()
        for rank, (tokens, examples) in reports.items():
            if examples == 1 and not gave_up_memory:
                raise AllRanksFailed(
                    f"rank {rank} ran out of device memory in {what}, on a single example of {tokens:,} "
                    f"tokens. {self._remedies(smaller=False)}"
                )
        if sizes := [tokens for tokens, examples in reports.values() if examples > 1]:
            self.splitter = self.splitter.limited_to(min(sizes) // 2)
        self.world.notice(
            f"rank {', '.join(map(str, reports))} ran out of device memory in {what}, which is run again. "
            f"From here on a micro-batch has up to {self.splitter.tokens:,} tokens, or one longer example"
            f"{', and whole weights are no longer kept' if gave_up_memory else ''}."
        )

    def _remedies(self, smaller: bool) -> str:
        train = self.backend.train
        remedies = ["a lower train.micro_batch_size"] if smaller and train.micro_batch_size != 1 else []
        if not train.activation_checkpointing:
            remedies.append("train.activation_checkpointing=true")
        remedies += ["a shorter train.seq_len", "more devices"]
        return f"Try {' or '.join(remedies)}; task=plan gives an estimate and further advice."
