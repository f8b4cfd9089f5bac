"""Overrides that make a training fit. None is given unless the estimate, with it, fits."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mixtune.config import ranks
from mixtune.config.objective import ModelClass
from mixtune.config.training import Adapter
from mixtune.errors import UserError
from mixtune.training.sizing.budget import Budget, Device
from mixtune.training.sizing.shape import GB

_MIN_SEQ_LEN = 128
_MAX_PROCESSES = 512

Overrides = dict[str, Any]  # By key, as they are typed.


@dataclass(frozen=True)
class Advice:
    overrides: list[str]
    memory: float  # Bytes per device, with them.
    cost: str

    def __str__(self) -> str:
        return f"{' '.join(self.overrides)} ({self.memory / GB:.1f} GB; {self.cost})"


def advise(budget: Budget, other_devices: bool = False) -> list[Advice]:
    """For a `budget` that does not fit. If no setting alone does it, each way that changes more is given."""
    search = _Search(budget)
    if advice := search.first([{}], "the same result"):
        return [advice]
    more = search.first(_more_processes(budget), "the same result, on more devices")
    ways = [
        search.first(_offloading(budget), "the same result, but slower"),
        search.first(
            _shared_rows(budget, may_add=not more), "the same result, with ranks that share each row"
        ),
        more,
        search.first(_larger_gpus(budget) if other_devices else [], "the same result, on larger GPUs"),
        search.first(_fewer_processes(budget), "the same result, with fewer ranks to share the memory"),
        search.first(_lower_precision(budget), "rounds the matrix products"),
        search.first(_lora(budget), "trains only an adapter"),
        search.first(_shorter(budget), "cuts longer examples"),
    ]
    if not ways[-2]:
        ways.insert(-1, search.first(_quantized(budget), "trains only an adapter, on weights in 4 bits"))
    if not any(ways[-2:]):
        both = ({**lora, **shorter} for lora in _lora(budget) for shorter in _shorter(budget))
        ways.append(search.first(both, "trains only an adapter, and cuts longer examples"))
    return [way for way in ways if way]


def describe(advice: list[Advice]) -> str:
    if not advice:
        return "No setting was found that fits. Use a smaller model, or devices with more memory."
    which = " any of these" if len(advice) > 1 else ""
    return "\n  ".join([f"It should fit with{which}:", *map(str, advice)])


class _Search:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._models = {(budget.model.spec.adapter.kind, budget.train.seq_len): budget.model}

    def first(self, changes: Iterable[Overrides], cost: str) -> Advice | None:
        """The first of `changes` that can be made to fit, with as few further settings as that takes."""
        for change in changes:
            try:
                settings = self._lossless_settings(self._apply(change))
                for count in range(len(settings) + 1):
                    for chosen in itertools.combinations(settings, count):
                        overrides = {**change, **dict(chosen)}
                        tried = self._apply(overrides)
                        if tried.has_room_for_state() and (choice := tried.choose()).fits:
                            typed = [f"{key}={_typed(value)}" for key, value in overrides.items()]
                            host = tried.layout(choice.backend).offloaded()
                            more = f", with {host / GB:.1f} GB of host memory for each rank" if host else ""
                            return Advice(typed, choice.memory.total, cost + more)
            except UserError:  # A run with this change would be refused, as LoRA is by some models.
                continue
        return None

    @staticmethod
    def _lossless_settings(budget: Budget) -> list[tuple[str, Any]]:
        """Settings that save memory and leave the result alone, the cheapest first."""
        train, settings = budget.train, dict[str, Any]()
        if (train.micro_batch_size or 1) > 1:
            settings["train.micro_batch_size"] = 1
        if train.kernels == "stock":
            settings["train.kernels"] = "auto"
        settings |= budget.backend.memory_savings(budget.processes)
        if budget.model.shape.can_checkpoint and not train.activation_checkpointing:
            settings["train.activation_checkpointing"] = True
        return list(settings.items())

    def _apply(self, overrides: Overrides) -> Budget:
        def section(name: str) -> Overrides:
            pairs = ((key.partition("."), value) for key, value in overrides.items())
            return {key or "kind": value for (group, _, key), value in pairs if group == name}

        budget = self.budget
        train = dataclasses.replace(budget.train, **section("train"))
        backend = budget.backend.with_changes(**section("backend"))
        adapter = Adapter(**section("adapter")) if "adapter" in overrides else budget.model.spec.adapter
        if (adapter.kind, train.seq_len) not in self._models:
            changed = budget.model.having(adapter=adapter, seq_len=train.seq_len)
            self._models[adapter.kind, train.seq_len] = changed
        device, processes = budget.device, overrides.get("backend.processes", budget.processes)
        if "backend.device" in overrides:
            device = Device.named(ranks.find_gpu(overrides["backend.device"]))
        elif not device.is_gpu:  # Its ranks share the host's memory.
            device = dataclasses.replace(device, memory=device.memory * budget.processes // processes)
        model = self._models[adapter.kind, train.seq_len]
        if changes := section("model"):  # No change of these needs a new trace.
            spec = dataclasses.replace(model.spec, model=dataclasses.replace(model.spec.model, **changes))
            model = dataclasses.replace(model, spec=spec)
        return Budget(model, train, backend, processes, device)


def _typed(value: Any) -> str:
    return "null" if value is None else str(value).lower()


def _offloading(budget: Budget) -> Iterator[Overrides]:
    if budget.device.is_gpu and (overrides := budget.backend.offloading()):
        yield overrides


def _more_processes(budget: Budget) -> Iterator[Overrides]:
    backend = {"backend": "auto"} if budget.backend.ranks != budget.backend.processes else {}
    most = min(_MAX_PROCESSES, budget.train.batch_size * budget.backend.ranks_per_row) * budget.device.is_gpu
    count = budget.processes  # Each needs a row, or a part of one.
    while (count := 2 * count) <= most:
        yield {**backend, "backend.processes": count}


def _shared_rows(budget: Budget, may_add: bool) -> Iterator[Overrides]:
    """On the same devices, unless it `may_add` some."""
    if budget.model.unshareable or budget.model.spec.objective.model is not ModelClass.DECODER:
        return
    backend = {} if isinstance(budget.backend, ranks.SharesRows) else {"backend": "fsdp"}
    count = budget.backend.ranks_per_row
    while (count := 2 * count) <= budget.model.shape.heads:
        if not budget.processes % count:
            yield {**backend, "backend.context_parallel": count}
        elif may_add and budget.device.is_gpu and count > budget.processes:
            yield {**backend, "backend.context_parallel": count, "backend.processes": count}


def _fewer_processes(budget: Budget) -> Iterator[Overrides]:
    if not budget.device.is_gpu and budget.processes > 1 and not getattr(budget.backend, "shard_size", None):
        yield {"backend.processes": 1}


def _larger_gpus(budget: Budget) -> Iterator[Overrides]:
    for gpu in ranks.GPUS.values():
        if gpu.has_bf16 and gpu.gigabytes * GB > budget.device.memory + 1:
            yield {"backend.device": gpu.name}


def _lower_precision(budget: Budget) -> Iterator[Overrides]:
    if budget.precision == "fp32" != budget.device.fastest:
        yield {"train.precision": budget.device.fastest}


def _lora(budget: Budget) -> Iterator[Overrides]:
    if budget.model.spec.adapter.kind != "lora":
        yield {"adapter": "lora"}


def _quantized(budget: Budget) -> Iterator[Overrides]:
    if budget.model.spec.model.quantize != "nf4" and budget.backend.takes_quantized:
        yield {**next(_lora(budget), {}), "model.quantize": "nf4"}


def _shorter(budget: Budget) -> Iterator[Overrides]:
    length = budget.train.seq_len
    while (length := length // 2) >= _MIN_SEQ_LEN:
        yield {"train.seq_len": length}
