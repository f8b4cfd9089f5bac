"""The device memory, host memory and disk that a training would need. No weights are loaded or fetched."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from mixtune.config import ranks
from mixtune.config.ranks import BackendConfig
from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.objectives.teacher_cache import ENTRY
from mixtune.training.sizing import advice
from mixtune.training.sizing.activations import Blueprint
from mixtune.training.sizing.budget import Budget, Choice, Device
from mixtune.training.sizing.memory import LIBRARIES
from mixtune.training.sizing.shape import GB


def budget_for(
    model: Blueprint, train: Train, backend: BackendConfig, local_gpus: int, launched: int | None = None
) -> Budget:
    """On the GPU that `backend.device` names, or else on this machine's kind of device."""
    # This machine's GPUs say nothing of how many the named one comes with.
    processes = backend.ranks or launched or max(backend.ranks_per_row, 0 if backend.device else local_gpus)
    if backend.device:
        device = Device.named(ranks.find_gpu(backend.device))
    else:
        device = Device.of(torch.device("cuda" if local_gpus else "cpu"), processes)
    return Budget(model, train, backend, processes, device)


def estimate(
    budget: Budget, sources: dict[str, PreparedSource], steps: int, taught: Collection[str] = ()
) -> dict[str, Any]:
    """The sections of plan.json that only `task=plan` writes. The `taught` sources have a cached teacher."""
    choice, shape, device = budget.choose(), budget.model.shape, budget.device
    ways = [] if choice.fits else advice.advise(budget, other_devices=bool(budget.backend.device))
    return {
        "setup": {
            "device": device.name,
            "world_size": budget.processes,
            "backend": choice.backend,
            "backend_reason": choice.reason or None,
            "precision": choice.precision,
            "micro_batch_tokens": choice.micro_batch_tokens,
            "parameters": shape.parameters,
            "trainable_parameters": shape.trainable,
        },
        "memory": {
            **_gigabytes(**choice.memory._asdict(), usable=device.usable, device=device.memory),
            "fits": choice.fits,
            "remedy": None if choice.fits else advice.describe(ways),
            "notes": _notes(budget, choice),
        },
        "host_memory": _host(budget, choice),
        "disk": _disk(budget, sources, steps, taught),
        "advice": [
            {"overrides": way.overrides, **_gigabytes(total=way.memory), "cost": way.cost} for way in ways
        ],
    }


def _gigabytes(**sizes: float) -> dict[str, Any]:
    return {f"{name}_gb": size / GB for name, size in sizes.items()}


def _notes(budget: Budget, choice: Choice) -> list[str]:
    usage, device = budget.usage(choice.backend), budget.device
    notes = [usage.caveat] if usage.caveat else []
    if not usage.paths.packed:
        notes.append("this model is trained unpacked, where attention may keep a score per pair of tokens.")
    if not (usage.paths.chunked_head or budget.model.spec.heads):
        notes.append("this model's loss is taken from full logits.")
    if device.is_gpu and choice.precision == "bf16" != device.fastest:
        notes.append(f"warning: {device.name} has no bf16 arithmetic. Use train.precision=auto or fp16.")
    if budget.train.batch_size * budget.backend.ranks_per_row < budget.processes:
        notes.append(f"warning: train.batch_size={budget.train.batch_size} leaves some ranks without a row.")
    return notes


def _host(budget: Budget, choice: Choice) -> dict[str, Any]:
    if not budget.device.is_gpu:
        return _gigabytes(rank_0=choice.memory.total, other_rank=choice.memory.total)
    per_rank = LIBRARIES + budget.layout(choice.backend).offloaded()
    return _gigabytes(rank_0=per_rank + budget.model.loading, other_rank=per_rank)


def _disk(
    budget: Budget, sources: dict[str, PreparedSource], steps: int, taught: Collection[str]
) -> dict[str, Any]:
    train, shape, is_lora = budget.train, budget.model.shape, budget.model.spec.adapter.kind == "lora"
    rows = [part.to_dict() for source in sources.values() for part in (source.train, source.holdout)]
    paths = {path for part in rows for name in ("shards", "index") for path in Path(part[name]).iterdir()}
    cache = sum(path.stat().st_size for path in paths if path.is_file())
    cache += ENTRY.itemsize * sum(sources[name].supervised_tokens for name in taught)
    saves = 1 + train.sure_checkpoints(0, steps)
    if train.keep_best and train.eval_every:  # A best evaluation is saved too.
        saves += (steps - 1) // train.eval_every
    one, limit = 4 * shape.trainable + budget.model.moments, train.most_checkpoints
    export = 4 * shape.parameters + (4 * shape.trainable if is_lora else 0)
    kept = min(saves, limit)
    # The oldest checkpoint is removed only once a new one is whole.
    total = cache + max(kept * one + export, min(saves, limit + 1) * one)
    sizes = _gigabytes(token_cache=cache, checkpoints=kept * one, export=export, total=total)
    return {**sizes, "checkpoints_kept": kept}
