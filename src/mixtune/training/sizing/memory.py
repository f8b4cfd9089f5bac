"""One rank's peak memory, by part: what each backend keeps, and what a micro-batch adds."""

from dataclasses import dataclass
from typing import NamedTuple

from mixtune.config.training import Backend
from mixtune.models import quantize
from mixtune.training.sizing.activations import Usage
from mixtune.training.sizing.shape import GB, Count, Shape
from mixtune.training.sizing.tracing import Peaks

LIBRARIES = 0.55 * GB  # Of the host, for a process that has imported torch and transformers.


class Memory(NamedTuple):
    """Bytes. On a GPU the total is torch's peak of allocated memory, and on a CPU the resident peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float  # All that grows with the micro-batch.
    buffers: float  # Narrow copies of weights, gathered layers, and gradients on their way.
    process: float  # When the device is the CPU: the libraries, and what rank 0 reads the weights with.
    total: float  # Less than the parts if a step has one micro-batch: gradients then replace activations.


class _State(NamedTuple):
    """What a backend keeps on the device."""

    weights: float
    gradients: float
    optimizer: float
    buffers: Peaks
    frees_gradients: bool = True  # Between steps.


@dataclass(frozen=True)
class Layout:
    """How a model is spread over the ranks. The kind of `backend` is not `auto`."""

    shape: Shape
    backend: Backend
    processes: int
    width: int  # Bytes of a number in the compute precision.
    on_gpu: bool
    moments: int  # Bytes, of all ranks.
    loading: int
    quantize: str | None

    def memory(self, usage: Usage, rows: int, seq_len: int, accumulates: bool) -> Memory:
        """At the peak of a step. It `accumulates` if it has more than one micro-batch of `rows`."""
        state, traced = self._state(accumulates), usage.at(rows)
        loss = self._chunked_loss(rows * seq_len) if usage.paths.chunked_head else 0
        traced = traced._replace(forward=traced.forward + loss)
        working = Peaks(*(own + added for own, added in zip(traced, state.buffers, strict=True)))
        gradients = Peaks(*[state.gradients] * 4)
        if state.frees_gradients and not accumulates:
            share = state.gradients / max(1, self.shape.trainable)
            head = self.shape.head.trainable * share * (not self.shape.tied)
            # The embedding's gradient is the last, and was traced as it is made.
            gradients = Peaks(0, 0, head, state.gradients - self.shape.embedding.trainable * share)
        peak = max(state.gradients, *(a + b for a, b in zip(working, gradients, strict=True)))
        activations = min(max(working), max(0, max(traced) - usage.at(0)[traced.index(max(traced))]))
        total = state.weights + state.optimizer + peak
        process = 0.0 if self.on_gpu else LIBRARIES + max(0, self.loading - max(working) - state.gradients)
        return Memory(*state[:3], activations, max(working) - activations, process, total + process)

    def kept(self) -> float:
        """The weights, gradients and optimizer state alone."""
        return sum(self._state(False)[:3])

    def offloaded(self) -> float:
        """Bytes that each rank keeps in host memory in place of its GPU's."""
        if not (self.backend.offload and self.on_gpu):
            return 0
        if self.backend.kind == "fsdp":
            return (8 * self.shape.trainable + self.moments + self._frozen) / self._shards
        return 16 * self.shape.trainable / self.processes

    @property
    def _frozen(self) -> float:
        return self._gathered(Count(self.shape.parameters - self.shape.trainable, 0, self.shape.linear))

    @property
    def _shards(self) -> int:
        return self.backend.shard_size or self.processes

    def _chunked_loss(self, tokens: int) -> float:
        """One chunk of logits with its fp32 copies, and the hidden states with their gradient."""
        logits = min(tokens * self.shape.vocabulary, 2**27 if self.on_gpu else 2**24)
        return logits * (3 * self.width + 8 if self.on_gpu else self.width) + tokens * self.shape.hidden * (
            4 + self.width
        )

    def _state(self, accumulates: bool) -> _State:
        if self.backend.kind == "fsdp":
            return self._fsdp()
        if self.backend.kind == "deepspeed":
            return self._deepspeed()
        trained, is_ddp = self.shape.trainable, self.backend.kind == "ddp" and self.processes > 1
        # DDP's buckets stay, and gradients move into them only in a step's last micro-batch.
        buckets = 4 * trained * (is_ddp and accumulates) + self._widened
        return _State(
            4 * trained + self._frozen, 4 * trained, self.moments, Peaks(*[buckets] * 4), not is_ddp
        )

    def _gathered(self, count: Count) -> float:
        saved = self.width - quantize.BYTES[self.quantize] if self.quantize else 0
        return self.width * count.total - saved * count.linear

    @property
    def _widened(self) -> float:
        """One quantised matrix in the compute precision. A layer's largest is about a third of it."""
        return self.width * self.shape.layer.linear / 3 if self.quantize else 0

    def _fsdp(self) -> _State:
        shape, trained = self.shape, self.shape.trainable
        share = (not (self.backend.offload and self.on_gpu)) / self._shards
        layer, head = self._gathered(shape.layer), self._gathered(shape.head) * (not shape.tied)
        # An untied embedding and head are gathered only for their turn. The rest stays whole throughout.
        root = self._gathered(shape.outside_layers) - (head + self._gathered(shape.embedding)) * (
            not shape.tied
        )
        # A layer runs while the next is gathered, and while the gradients before its own are reduced in fp32.
        running = root + 2 * layer + self._widened + self.width * shape.layer.trainable
        reducing = 4 * max(shape.layer.trainable, shape.head.trainable * (not shape.tied))
        buffers = Peaks(
            forward=root + max(2 * head, layer),  # The last all-gather's output is still held.
            head=root + head + layer,
            layers=running + reducing,
            end=max(running + 4 * shape.layer.trainable, 4 * shape.embedding.trainable * (1 + share)),
        )
        return _State(
            (4 * trained + self._frozen) * share, 4 * trained * share, self.moments * share, buffers
        )

    def _deepspeed(self) -> _State:
        shape, stage, trained = self.shape, self.backend.stage, self.shape.trainable
        weights = (self.width * trained + self._frozen) / (self.processes if stage == 3 else 1)
        gradients = self.width * trained / (self.processes if stage > 1 else 1)
        # Its shard of the fp32 weights, their gradients and the two moments.
        optimizer = 16 * trained / self.processes - self.offloaded()
        gathered = (self._gathered(shape.outside_layers) + 3 * self._gathered(shape.layer)) * (stage == 3)
        buckets = 2 * self.width * shape.layer.total + self.width * shape.head.trainable
        return _State(weights, gradients, optimizer, Peaks(*[gathered + buckets] * 4), frees_gradients=False)
