"""The memory estimate against a simulation of one whole step on fake tensors.

The simulation runs the model at full depth with mixtune's objective, backend and optimizer, as rank 0 of a
fake process group, and torch's MemTracker counts the bytes. Of the estimate it takes only the size of the
micro-batch. The models are built from their published sizes, so nothing is downloaded.
"""

import argparse
import dataclasses
import multiprocessing
import os
import sys
import tempfile
import warnings
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune.config import chosen, ranks
from mixtune.config.compose import compose
from mixtune.launch.world import World
from mixtune.models import load, lora, trials
from mixtune.models.precision import DTYPES
from mixtune.objectives import micro_batches
from mixtune.objectives.causal.loss import CausalObjective as Objective
from mixtune.planning import resources
from mixtune.training import optim
from mixtune.training.backends import base as backends
from mixtune.training.sizing.activations import Blueprint
from mixtune.training.sizing.shape import GB


def architecture(kind, layers, hidden, inner, heads, key_heads, vocabulary, tied, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "vocab_size": vocabulary}
    return {
        "model_type": kind,
        **sizes,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        **others,
    }


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = {
    "Gemma-2-2B": architecture("gemma2", 26, 2304, 9216, 8, 4, 256000, True, head_dim=256),
    "Qwen3-0.6B": architecture("qwen3", 28, 1024, 3072, 16, 8, 151936, True, head_dim=128),
    "Qwen3-1.7B": architecture("qwen3", 28, 2048, 6144, 16, 8, 151936, True, head_dim=128),
    "Qwen3-8B": architecture("qwen3", 36, 4096, 12288, 32, 8, 151936, False, head_dim=128),
    "Qwen3-30B-A3B": architecture("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, False, head_dim=128, **EXPERTS),
    "OLMoE-1B-7B": architecture("olmoe", 16, 2048, 1024, 16, 16, 50304, False, num_experts=64),
    "dolly-v2-7b": architecture("gpt_neox", 32, 4096, 16384, 32, 32, 50280, False),
}
TOLERANCE = 0.15
H100 = "backend.device=h100"
CASES = [
    ("Gemma-2-2B", f"{H100} adapter=lora"),
    ("Qwen3-8B", f"{H100} backend=fsdp backend.processes=8 train.seq_len=4096"),
    ("dolly-v2-7b", "backend.device=t4 experiment=dolly_shakespeare"),
    ("Qwen3-0.6B", H100),
    ("Qwen3-1.7B", H100),
    ("Qwen3-8B", f"{H100} adapter=lora"),
    ("Qwen3-30B-A3B", f"{H100} backend=fsdp backend.processes=16 train.activation_checkpointing=true"),
    ("OLMoE-1B-7B", "backend.device=h200"),
    ("Qwen3-1.7B", f"{H100} train.batch_size=4"),
    ("Qwen3-1.7B", "backend.device=l4 backend=fsdp backend.processes=4 train.activation_checkpointing=true"),
    ("Qwen3-8B", f"{H100} backend=fsdp backend.processes=8 train.seq_len=4096 train.micro_batch_size=1"),
]


class NoModules(nullcontext):
    is_bw, parents = False, ()
    register_user_hooks = clear_user_hooks = staticmethod(lambda *_: None)


class Tracker(MemTracker):
    """Only the peak. The hooks that share it out among modules allow one micro-batch and no frozen weight."""

    def __init__(self) -> None:
        super().__init__()
        self._mod_tracker = NoModules()


class Values(TorchDispatchMode):
    """A fake tensor has no value, and the optimizer asks for the gradient's norm."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            return 1.0
        if operation is torch.ops.aten._grouped_mm.default:  # Its fake kernel takes only bf16.
            left, right, *others = args
            return operation(left.bfloat16(), right.bfloat16(), *others, **kwargs or {}).to(left.dtype)
        return operation(*args, **kwargs or {})


@torch.no_grad()
def converted(module: torch.nn.Module, convert, recurse: bool = True) -> torch.nn.Module:
    """In place of `Module._apply`, which is behind `to` and fails on fake parameters."""
    for child in module.children() if recurse else ():
        converted(child, convert)
    for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if (new := convert(old)) is not old:
            is_parameter = isinstance(old, torch.nn.Parameter)
            setattr(module, name, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new)
    return module


def fast_paths(sizes: dict, config, dtype: torch.dtype) -> trials.FastPaths:
    """From the real start-up trials, on a small real model of the same architecture."""
    small = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    small |= {"moe_intermediate_size": 16, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    small |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    paths, _ = trials.probe(AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes | small)))
    flash = paths.packed and ranks.find_gpu(config.backend.device).has_bf16 and dtype is not torch.float32
    return dataclasses.replace(paths, varlen=flash, kernels=config.train.kernels.replace("auto", "compiled"))


def fake_objective(config, paths: trials.FastPaths, dtype: torch.dtype, mode: FakeTensorMode) -> Objective:
    spec = load.Spec.of(config)
    with torch.device("meta"):
        model = load.build(spec, 0, empty_init=True)
        if config.adapter.kind == "lora":
            lora.add(model, spec, empty_init=True)
    if config.train.activation_checkpointing:
        load.enable_activation_checkpointing(model)
    load.cast_frozen(model, dtype, empty_init=True)
    objective = Objective(model, paths, dtype)
    shared = {}
    for module in model.modules():
        for name, value in module.named_parameters(recurse=False):
            shared.setdefault(id(value), []).append((module, name))
    with mode:
        converted(objective, lambda value: torch.empty(value.shape, dtype=value.dtype))
    for holders in shared.values():
        for module, name in holders[1:]:
            setattr(module, name, getattr(*holders[0]))
    return objective


def simulate(sizes: dict, config, tokens: int) -> float:
    """Rank 0's peak bytes in a step. The backend and precision of `config` are not `auto`."""
    dtype, processes, seq_len = (
        DTYPES[config.train.precision],
        config.backend.ranks or 1,
        config.train.seq_len,
    )
    paths, mode = fast_paths(sizes, config, dtype), FakeTensorMode(allow_non_fake_inputs=True)
    objective = fake_objective(config, paths, dtype, mode)
    rows = tokens // seq_len
    ids, starts = (
        np.random.default_rng(0).integers(sizes["vocab_size"], size=tokens),
        np.arange(rows) * seq_len,
    )
    batch = micro_batches.from_pieces(ids, ids >= 0, starts, np.full(rows, seq_len), starts * 0, paths.packed)
    with ExitStack() as stack:
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        if config.backend.kind != "single":
            place = {"RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
            place |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(processes))
            stack.enter_context(mock.patch.dict(os.environ, place))
            dist.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
            stack.callback(dist.destroy_process_group)
            stack.enter_context(mock.patch.object(World, "gather", lambda _, value: [value] * processes))
        stack.enter_context(mock.patch.object(torch.nn.Module, "_apply", converted))
        backend = backends.create(
            objective,
            optim.create(config.optimizer, config.train),
            config.train,
            config.backend,
            World(0, processes),
        )
        stack.enter_context(mode)  # Only now, as a device mesh is made of real tensors.
        stack.enter_context(Values())
        tracker = Tracker()
        tracker.track_external(backend.optimizer, *objective.parameters(), *objective.buffers())
        # mixtune asks these where a GPU gets other chunks or kernels.
        capability = (8, 0) if ranks.find_gpu(config.backend.device).has_bf16 else (7, 5)
        stack.enter_context(mock.patch.object(FakeTensor, "is_cuda", True, create=True))
        stack.enter_context(mock.patch.object(torch.cuda, "get_device_capability", lambda _: capability))
        with tracker:
            if config.train.batch_size > processes * rows:
                # Only the last micro-batch is run. The earlier ones leave nothing but their gradients.
                for value in backends.trainable(objective).values():
                    value.grad = torch.zeros_like(value)
            backend.accumulate(batch._map(mode.from_tensor), 1.0, last=True)
            backend.update(1e-5)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def compare(sizes: dict, overrides: list[str], folder: Path):
    """The plan's choice, and the simulated peak under that choice."""
    AutoConfig.for_model(**sizes).save_pretrained(folder)
    config = chosen.with_fixed_defaults(compose(["mixture=none", *overrides, f"model.name={folder}"]))
    choice = resources.budget_for(
        Blueprint.of(load.Spec.of(config)), config.train, config.backend, 0
    ).choose()
    config.train.precision, config.backend = (
        choice.precision,
        config.backend.with_changes(kind=choice.backend),
    )
    return choice, simulate(sizes, config, choice.micro_batch_tokens)


def show(name: str, overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        choice, peak = compare(MODELS[name], overrides, Path(folder))
    error = choice.memory.total / peak - 1
    sizes = f"{choice.micro_batch_tokens:,} | {choice.memory.total / GB:.1f} | {peak / GB:.1f}"
    print(f"| {name} | `{' '.join(overrides)}` | {sizes} | {error:+.1%} |", flush=True)
    sys.exit(abs(error) > TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="added to each case's")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="rows, from 0")
    arguments = parser.parse_args()
    sys.modules.setdefault("deepspeed", None)  # accelerate would import it, for seconds.
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
    print("| Model | Overrides | Tokens | Estimate, GB | Simulated, GB | Error |")
    print("|---|---|--:|--:|--:|--:|", flush=True)
    failed = False
    for name, overrides in (CASES[case] for case in arguments.cases):
        # A process each, as torch keeps what it knows of a device mesh.
        job = (name, [*overrides.split(), *arguments.overrides])
        child = multiprocessing.get_context("fork").Process(target=show, args=job)
        child.start()
        child.join()
        failed |= bool(child.exitcode)
    sys.exit(failed)


if __name__ == "__main__":
    main()
