"""Bytes that a micro-batch moves on a GPU, counted on fake tensors: python benchmarks/traffic.py

The real objective runs forward and backward in bf16. An operation reads its inputs and writes its outputs. A
compiled kernel is one operation, which reads twice if it reduces. Attention itself is left out. The times
are a roofline from these counts, not a measurement.
"""

from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import peft
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune import console
from mixtune.models import head
from mixtune.models.compiler import Compiler
from mixtune.models.packing import PackedLayout
from mixtune.models.trials import FastPaths
from mixtune.objectives.causal.loss import CausalObjective as Objective
from mixtune.objectives.micro_batches import from_pieces

FLOP_RATE, BYTE_RATE = 700e12, 2.8e12  # About what an H100 reaches.
# Hidden size, MLP size, layers, heads; then LoRA's rank, and the tokens of a micro-batch.
MODELS = {
    "Qwen3-0.6B": (1024, 3072, 28, 16, None, 16384),
    "Qwen3-1.7B": (2048, 6144, 28, 16, None, 8192),
    "Qwen3-8B, LoRA": (4096, 12288, 36, 32, 16, 4096),
}
SETTINGS = {
    "fused norms only": FastPaths(True, True, narrow_residual=False),
    "eager": FastPaths(True, True, kernels="eager"),
    "compiled": FastPaths(True, True, kernels="compiled"),
}
_FREE = {"_unsafe_view", "empty", "empty_like", "new_empty", "detach", "device", "lift_fresh"}
_PICKS = {"embedding", "index_select", "gather"}  # They read only what they return.


def size(*values: Any) -> int:
    """Bytes, of which a broadcast tensor's count once."""
    tensors = [each for each in tree_leaves(values) if torch.is_tensor(each)]
    return sum(min(each.numel() * each.element_size(), each.untyped_storage().nbytes()) for each in tensors)


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.totals: Counter[str] = Counter()
        self.paused = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        # Products into fp32 have no fake kernel.
        result = kwargs["out"] if operation is torch.ops.aten.addmm.dtype_out else operation(*args, **kwargs)
        if self.paused or operation.is_view or name in _FREE:
            return result
        if name in ("mm", "addmm", "addmm_"):
            left, right = args[:2] if name == "mm" else args[1:3]
            seconds = max(2 * left.numel() * right.shape[1] / FLOP_RATE, size(args, result) / BYTE_RATE)
            self.totals["products"] += seconds
        elif name == "scatter_add_":
            self.totals["bytes"] += 2 * size(args[2:])
        else:
            reads = result if name in _PICKS else args[1:] if name in ("copy_", "zeros_like") else args
            self.totals["bytes"] += size(reads, result)
        return result

    def kernel(self, formula: Any, *arguments: Any) -> Any:
        self.paused = True
        results = formula(*arguments)
        self.paused = False
        reads = 2 if formula.__name__.startswith(("_rms_norm", "_cross_entropy")) else 1
        self.totals["bytes"] += reads * size(arguments) + size(results)
        return results


class NoAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *states: torch.Tensor) -> torch.Tensor:
        ctx.shapes = [each.shape for each in states]
        return states[0].new_empty(states[0].shape)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(upstream.new_empty(shape) for shape in ctx.shapes)


def count(name: str, setting: str) -> Counter[str]:
    hidden, inner, layers, heads, rank, tokens = MODELS[name]
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": 128}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "tie_word_embeddings": not rank}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", vocab_size=151936, **sizes))
        if rank:
            peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    unfused = setting == "fused norms only"
    objective, traffic = (
        Objective(model, SETTINGS[setting], torch.bfloat16, compiled_layers=unfused),
        Traffic(),
    )
    starts = np.arange(0, tokens, 2048)
    batch = from_pieces(np.arange(tokens), np.ones(tokens, bool), starts, starts * 0 + 2048, starts * 0, True)
    with FakeTensorMode(allow_non_fake_inputs=True), ExitStack() as patches:
        for module in model.modules():
            for key, value in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if isinstance(value, torch.nn.Parameter):
                    fake = torch.empty(
                        value.shape, dtype=value.dtype if value.requires_grad else torch.bfloat16
                    )
                    setattr(module, key, torch.nn.Parameter(fake, value.requires_grad))
                else:
                    setattr(module, key, torch.empty(value.shape))
        model.tie_weights()
        for owner, attribute, value in (
            (FakeTensor, "is_cuda", True),
            # Before Ampere, the head's gradient is added up in separate kernels.
            (head, "has_wide_output", lambda *_: not unfused),
            (PackedLayout, "attend", lambda _, *inputs: NoAttention.apply(*inputs[:3])),
            (Compiler, "run", staticmethod(traffic.kernel)),
        ):
            patches.enter_context(mock.patch.object(owner, attribute, value))
        with traffic:
            objective(batch)[0].backward()
    return traffic.totals


def main() -> None:
    console.say("| Model | Kernels | GB outside products | Their ms | Products, ms | Speed-up |")
    console.say("|---|---|--:|--:|--:|--:|")
    for name in MODELS:
        first = None
        for setting in SETTINGS:
            totals = count(name, setting)
            rest, products = 1e3 * totals["bytes"] / BYTE_RATE, 1e3 * totals["products"]
            first = first or rest + products
            gigabytes, gain = totals["bytes"] / 1e9, first / (rest + products)
            console.say(
                f"| {name} | {setting} | {gigabytes:.0f} | {rest:.0f} | {products:.0f} | {gain:.2f}x |"
            )


if __name__ == "__main__":
    main()
