"""Measure what a micro-batch allocates, by running the real objective on fake tensors.

Fake tensors have shapes and no data. Only one layer of each kind is run, so depth costs no time.
"""

import functools
import logging
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from mixtune.models import load
from mixtune.models.attention import repeat_kv
from mixtune.objectives import micro_batches
from mixtune.objectives.base import Objective


class Peaks(NamedTuple):
    """The most bytes alive in each phase of a micro-batch, without parameters and their kept gradients."""

    forward: float  # The loss included.
    head: float  # The backward pass, up to the last layer.
    layers: float  # From there on, while nearly all layers still hold their activations.
    end: float  # In the first layer and the embedding, when the other layers have let go of theirs.


def trace(objective: Objective, seq_len: int, row_counts: Sequence[int], for_gpu: bool) -> list[Peaks]:
    """For each number of full rows. `objective` is on the meta device, and is of no other use afterwards.

    A chunked loss gets one target, as its chunks would take long and their size depends on the device."""
    batches = [objective.heaviest_batch(seq_len, rows) for rows in row_counts]
    if objective.paths.chunked_head:
        batches = [batch.with_one_target() for batch in batches]
    # torch logs a traceback for each operation that fake tensors lack. The caller reports it in a line.
    quiet = mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
    with quiet, FakeTensorMode(allow_non_fake_inputs=True), _attention(for_gpu):
        layers = _Layers(objective.model)
        tensors = _make_fake(objective)
        return [layers.run(objective, batch, _Allocations(tensors)) for batch in batches]


def _make_fake(objective: Objective) -> list[torch.Tensor]:
    """Autocast does not act on the meta device, so the tensors become fake ones of the CPU."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for module in objective.modules():
        for name, value in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if value not in fakes:
                fakes[value] = torch.empty(value.shape, dtype=value.dtype)
                if isinstance(value, torch.nn.Parameter):
                    fakes[value] = torch.nn.Parameter(fakes[value], value.requires_grad)
                if value.requires_grad:
                    fakes[value].register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
            setattr(module, name, fakes[value])
    return list(fakes.values())


class _Allocations(TorchDispatchMode):
    """Counts the bytes of every storage that an operation returns, until it is freed."""

    def __init__(self, ignored: list[torch.Tensor]) -> None:
        super().__init__()
        self.alive = self.peak = 0
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in ignored)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].dtype is torch.bool:
            return False  # A branch on data, such as whether to rescale the rotary frequencies.
        if operation is torch.ops.aten._grouped_mm.default:  # Its fake kernel takes only bf16.
            left, right, *others = args
            result = operation(left.bfloat16(), right.bfloat16(), *others, **kwargs or {}).to(left.dtype)
        else:
            result = operation(*args, **kwargs or {})
        for value in result if isinstance(result, tuple | list) else [result]:
            if isinstance(value, torch.Tensor) and (storage := value.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)

    def end_phase(self) -> int:
        peak, self.peak = self.peak, self.alive
        return peak


def _attention(for_gpu: bool) -> AbstractContextManager[Any]:
    """A GPU's fused attention takes dropout, but no grouped heads beside a mask. A CPU's is the reverse."""
    original = F.scaled_dot_product_attention

    def as_on_a_gpu(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Any:
        args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        if kwargs.get("enable_gqa"):
            args = (args[0], *(repeat_kv(x, args[0].shape[1]) for x in args[1:3]), *args[3:])
        return original(*args, **kwargs)

    # A TorchFunctionMode would miss the pass that activation checkpointing repeats.
    return mock.patch.object(F, "scaled_dot_product_attention", as_on_a_gpu if for_gpu else original)


class _Layers:
    """Runs the first layer of each kind. The others pass on its output and are charged the same memory."""

    def __init__(self, model: Any) -> None:
        layers, types = load.layers(model), getattr(model.config.get_text_config(), "layer_types", None) or ()
        self._stand_for: list[int] = []  # For each layer, the one that is run in its place.
        kinds: dict[Any, int] = {}
        for index, layer in enumerate(layers):
            sizes = tuple((name, p.shape, p.requires_grad) for name, p in layer.named_parameters())
            # The first layer is its own kind: it makes what all share, and its input may need no gradient.
            kind = (index == 0, types[index] if index < len(types) else None, sizes)
            self._stand_for.append(kinds.setdefault(kind, index))
            layer.forward = functools.partial(self._forward, index, layer.forward)

    def run(self, objective: Objective, batch: micro_batches.MicroBatch, counter: _Allocations) -> Peaks:
        self._counter = counter
        self._last: Any = None  # What the last layer that was run returned.
        self._before: list[int] = []  # The bytes alive before each layer.
        self._peaks: list[int] = []
        with counter:
            loss, _ = objective(batch)
            self._last = None
            self._peaks.append(counter.end_phase())
            loss.backward()
        skipped = sum(
            self._before[other + 1] - self._before[other]
            for index, other in enumerate(self._stand_for)
            if other != index
        )
        # A phase is missing if no gradient reaches it.
        forward, head, layers, *_ = *self._peaks, counter.peak, counter.peak
        return Peaks(forward + skipped, head + skipped, layers + skipped, counter.peak)

    def _forward(self, index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if self._peaks:  # Activation checkpointing runs it again.
            return forward(*args, **kwargs)
        self._before.append(self._counter.alive)
        if self._stand_for[index] == index:
            self._last = forward(*args, **kwargs)
        hidden = self._last if isinstance(self._last, torch.Tensor) else self._last[0]
        if index in (0, len(self._stand_for) - 1) and hidden.requires_grad:
            hidden.register_hook(lambda _: self._peaks.append(self._counter.end_phase()))
        return self._last
