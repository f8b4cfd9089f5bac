"""One rank's peak memory, by part: what each backend keeps, and what a micro-batch adds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mixtune.models import quantize
from mixtune.training.sizing.activations import Usage
from mixtune.training.sizing.beside import Beside
from mixtune.training.sizing.shape import GB, Count, Shape
from mixtune.training.sizing.tracing import Peaks

LIBRARIES = 0.55 * GB  # Of the host, for a process that has imported torch and transformers.


class Memory(NamedTuple):
    """Bytes. On a GPU the total is torch's peak of allocated memory, and on a CPU the resident peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float  # All that grows with the micro-batch.
    buffers: float  # Low-precision copies of weights, gathered layers, and gradients being reduced.
    process: float  # When the device is the CPU: the libraries, and what rank 0 reads the weights with.
    total: float  # Less than the parts if a step has one micro-batch: gradients then replace activations.
    sampling: float = 0  # Whole weights in the compute precision, and the cache. Gone before the update.
    teachers: float = 0  # With the model that the run began with. Only those that grade replies stay.


class State(NamedTuple):
    """What a backend keeps on the device."""

    weights: float
    gradients: float
    optimizer: float
    buffers: Peaks
    frees_gradients: bool = True  # Between steps.
    offloaded: float = 0  # What it keeps in host memory instead.
    lent: float = 0  # The copies that whole weights in the compute precision take.


@dataclass(frozen=True)
class Layout:
    """How a model is spread over the ranks. The kind of `backend` is not `auto`."""

    shape: Shape
    backend: Any  # A `BackendConfig`, of the subclass that the formula's folder declares.
    processes: int
    width: int  # Bytes of a number in the compute precision.
    on_gpu: bool
    moments: int  # Bytes, of all ranks.
    loading: int
    quantize: str | None

    def memory(self, usage: Usage, rows: int, seq_len: int, accumulates: bool, recomputes: bool) -> Memory:
        """At the peak of a step. It `accumulates` if it has more than one micro-batch of `rows`."""
        state, traced = self._state(accumulates), usage.at(rows)
        loss = self._chunked_loss(rows * seq_len) if usage.paths.chunked_head else 0
        traced = traced._replace(forward=traced.forward + loss)
        if self.backend.ranks_per_row > 1:
            shape = self.shape
            # Each layer keeps attention's output once more, and one has its exchange under way.
            exchanged = rows * seq_len * shape.heads * shape.head_size * self.width
            exchanged *= 3 + (1 if recomputes else shape.layers)
            traced = Peaks(*(peak + exchanged for peak in traced))
        working = Peaks(*(used + added for used, added in zip(traced, state.buffers, strict=True)))
        gradients = Peaks(*[state.gradients] * 4)
        if state.frees_gradients and not accumulates:
            share = state.gradients / max(1, self.shape.trainable)
            head = 0 if self.shape.tied else self.shape.head.trainable * share
            # The embedding's gradient is the last, and was traced as it is made.
            gradients = Peaks(0, 0, head, state.gradients - self.shape.embedding.trainable * share)
        peak = max(state.gradients, *(a + b for a, b in zip(working, gradients, strict=True)))
        activations = min(max(working), max(0, max(traced) - usage.at(0)[traced.index(max(traced))]))
        total = state.weights + state.optimizer + peak
        process = 0.0 if self.on_gpu else LIBRARIES + max(0, self.loading - max(working) - state.gradients)
        return Memory(*state[:3], activations, max(working) - activations, process, total + process)

    def with_others(self, memory: Memory, cache: float | None, beside: Beside) -> Memory:
        """With what runs between the updates. `cache` is an engine's, if replies are sampled."""
        state, initial = self._state(False), self.width * self.shape.trainable * beside.keeps_initial
        # On a GPU, the initial weights wait on the host.
        staying = self.width * beside.live + initial * (not self.on_gpu)
        passing = [self.width * beside.cached, (state.lent + initial * self.on_gpu) * beside.lends_initial]
        teacher = max(passing) + memory.activations / 2 if beside.cached or beside.lends_initial else 0
        sampling = 0 if cache is None else state.lent + cache
        held = (
            memory.weights
            + memory.optimizer
            + memory.process
            + memory.gradients * (not state.frees_gradients)
        )
        total = staying + max(memory.total, held + max(sampling, teacher) if sampling or teacher else 0)
        return memory._replace(sampling=sampling, teachers=staying + teacher, total=total)

    def kept(self) -> float:
        """The weights, gradients and optimizer state alone."""
        return sum(self._state(False)[:3])

    def offloaded(self) -> float:
        """Bytes that each rank keeps in host memory in place of its GPU's."""
        return self._state(False).offloaded

    @property
    def frozen(self) -> float:
        return self.gathered(Count(self.shape.parameters - self.shape.trainable, 0, self.shape.linear))

    def _chunked_loss(self, tokens: int) -> float:
        """One chunk of logits with its fp32 copies, and the hidden states with their gradient."""
        logits = min(tokens * self.shape.vocabulary, 2**27 if self.on_gpu else 2**24)
        per_logit = 3 * self.width + 8 if self.on_gpu else self.width
        return logits * per_logit + tokens * self.shape.hidden * (4 + self.width)

    def _state(self, accumulates: bool) -> State:
        return self.backend.implementation("memory").state(self, accumulates)

    def gathered(self, count: Count) -> float:
        saved = self.width - quantize.BYTES[self.quantize] if self.quantize else 0
        return self.width * count.total - saved * count.linear

    @property
    def widened(self) -> float:
        """One quantised matrix in the compute precision. A layer's largest is about a third of it."""
        return self.width * self.shape.layer.linear / 3 if self.quantize else 0
