"""A LoRA layer whose additions happen inside its matrix products.

peft upcasts the input to fp32, autocast downcasts it again, and the update is scaled and added in separate
kernels. Each part is still called as a module, because that is when ZeRO-3 gathers its weight.
"""

import functools
import sys
import types
from typing import Any

import torch
import torch.nn.functional as F

from mixtune.models import quantize
from mixtune.models.fused import trial

Tensor = torch.Tensor


class _Down(torch.autograd.Function):
    """`inputs @ weight.T`, and `inputs` again for the base layer, so that both gradients meet here."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(inputs, weight)
        return inputs @ weight.T, inputs.view_as(inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_base: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        # The base layer has just allocated `grad_base` and nothing else reads it, so update it in place.
        return grad_base.addmm_(grad_output, weight), grad_output.T @ inputs


def _down(layer: Any, inputs: Tensor, shared: bool = False) -> Any:
    weight = layer.weight.to(inputs.dtype)
    return _Down.apply(inputs, weight) if shared else F.linear(inputs, weight)


def _up(layer: Any, low: Tensor, total: Tensor | None = None) -> Tensor:
    if total is None:
        return F.linear(low, layer.weight)
    return total.addmm_(low, layer.weight.to(total.dtype).T)


def _forward(module: Any, inputs: Tensor) -> Tensor:
    if module.disable_adapters or module.merged:
        return type(module).forward(module, inputs)
    (name,) = module.active_adapters
    rows, dropout = inputs.flatten(0, -2).to(module.fused_dtype), module.lora_dropout[name]
    if rows.requires_grad and isinstance(dropout, torch.nn.Identity):
        low, rows = module.lora_A[name](rows, True)
    else:
        low = module.lora_A[name](dropout(rows))
    total = module.lora_B[name](low * module.scaling[name], module.base_layer(rows))
    return total.unflatten(0, inputs.shape[:-1])


def is_candidate(module: Any) -> bool:
    """Plain LoRA, not DoRA, on a linear layer that is plain or that mixtune quantised."""
    # Not imported: that is slow, and a model with LoRA has done it.
    lora = sys.modules.get("peft.tuners.lora")
    if lora is None or type(module) is not lora.Linear:
        return False
    if type(module.base_layer) not in (torch.nn.Linear, quantize.Linear):
        return False
    plain = not module.lora_variant and all(layer.bias is None for layer in module.lora_B.values())
    return plain and len(module.lora_A) == 1 and list(module.lora_A) == module.active_adapters


def _install(module: Any, dtype: torch.dtype) -> None:
    (down,), (up,) = module.lora_A.values(), module.lora_B.values()
    down.forward, up.forward = types.MethodType(_down, down), types.MethodType(_up, up)
    module.forward, module.fused_dtype = types.MethodType(_forward, module), dtype


@functools.cache
def _agrees() -> bool:
    """Whether the installed peft's layer computes what this one does."""
    import peft

    def small(fused: bool) -> Any:
        settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0"])
        with torch.random.fork_rng([]):
            (layer,) = peft.inject_adapter_in_model(settings, torch.nn.Sequential(torch.nn.Linear(8, 4)))
        if fused:
            _install(layer, torch.float32)
        return lambda inputs, *weights: torch.func.functional_call(
            layer, dict(zip(names, weights, strict=True)), inputs
        )

    names = ["base_layer.weight", "base_layer.bias", "lora_A.default.weight", "lora_B.default.weight"]
    return trial.agree(small(True), small(False), trial.random((1, 3, 8), (4, 8), (4,), (2, 8), (4, 2)))


def fuse(module: Any, dtype: torch.dtype) -> bool:
    """Give a candidate the fused forward pass, with products in `dtype`, if that computes the same."""
    if _agrees():
        _install(module, dtype)
    return _agrees()
