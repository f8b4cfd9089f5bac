"""Choose the precision of the matrix products, for this device and this model."""

import types
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# In nats a token. In bf16, SmolLM2 measures 0.0005, GPT-2 0.009 and pythia-70m 1.9.
HARMLESS = 0.05
_SPREAD = 3.0


def fastest_first(asked: str, device: torch.device) -> list[str]:
    """The precisions that `train.precision` allows on `device`."""
    if asked != "auto":
        return [asked]
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]
    # No public call tells native bf16 from an emulation.
    return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]


def is_emulated(device: torch.device, precision: str) -> bool:
    """Whether this CPU lacks the instructions for `precision`."""
    native = {
        "bf16": torch.ops.mkldnn._is_mkldnn_bf16_supported,
        "fp16": torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    return device.type == "cpu" and precision in native and not native[precision]()


@torch.no_grad()
def predictions(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Log-probabilities, from a model of any kind."""
    reply = {"decoder_input_ids": ids[None]} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids[None], use_cache=False, **reply).logits[0].log_softmax(-1)


def divergence(exact: torch.Tensor, other: torch.Tensor) -> float:
    """The mean KL of two `predictions`, in nats."""
    return (exact.exp() * (exact - other)).sum(-1).mean().nan_to_num(torch.inf).item()


@torch.no_grad()
def _sensitive_predictions(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """A classifier's new head gives even odds however wrong its input is, so a random one takes its place.

    That reads what tells each token's state from the others, with logits as spread as a trained head's."""
    if (own := predictions(model, ids)).ndim > 1:
        return own
    reply = {"decoder_input_ids": ids[None]} if model.config.is_encoder_decoder else {}
    states = model.base_model(input_ids=ids[None], use_cache=False, **reply)[0][0]
    states = torch.nn.functional.normalize(states - states.mean(0), dim=-1)
    head = torch.randn(states.shape[1], 256, generator=torch.Generator().manual_seed(0))
    return (states @ (_SPREAD * head).to(states)).log_softmax(-1)


def rounding_error(model: Any, ids: torch.Tensor, precision: str, also: Sequence[Any] = ()) -> float:
    """The KL by which an fp32 model moves when the outputs of its matmuls, norms and `also` are rounded."""
    if precision == "fp32":
        return 0.0

    def rounded(module: Any, inputs: Any, output: Any) -> Any:
        return output.to(DTYPES[precision]).float() if torch.is_tensor(output) else output

    exact = _sensitive_predictions(model, ids)
    with ExitStack() as hooks:
        # Rounding in fp32 is as quick on a host that lacks the precision as on one that has it.
        for module in model.modules():
            product = isinstance(module, torch.nn.Linear | Conv1D) or _is_experts(module)
            if product or type(module).__name__.endswith("RMSNorm") or module in also:
                hooks.enter_context(module.register_forward_hook(rounded))
        return divergence(exact, _sensitive_predictions(model, ids))


def choose(asked: str, device: torch.device, model: Any, ids: torch.Tensor) -> tuple[str, list[str]]:
    """The fastest precision that `model` tolerates on the tokens `ids`, and notes for the user."""
    notes = []
    for precision in fastest_first(asked, device):
        if (error := rounding_error(model, ids, precision)) <= HARMLESS:
            break
        outcome = "so it is not used" if asked == "auto" else "so train.precision=auto would not use it"
        harm = f"adds about {error:.2f} to this model's loss" if error < 100 else "overflows in this model"
        notes.append(f"rounding to {precision} {harm}, {outcome}.")
    if is_emulated(device, precision):
        notes.append(f"this CPU emulates {precision}, tens of times slower than train.precision=fp32.")
    return precision, notes


def _is_experts(module: Any) -> bool:
    """Whether this is a stack of experts that transformers runs through its experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


class _CastExperts:
    """A stack of experts as its forward pass sees it: with its matrices cast, each once."""

    def __init__(self, experts: Any, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        if torch.is_tensor(value) and value.ndim == 3 and value.is_floating_point():
            value = vars(self)[name] = value.to(self._dtype)
        return value


def _cast_forward(experts: Any, *arguments: Any, **options: Any) -> Any:
    return type(experts).forward(_CastExperts(experts, experts.compute_dtype), *arguments, **options)


def cast_experts(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Have the experts' products run in `dtype`. `grouped_mm` ignores autocast, and follows their weights."""
    experts: Any
    for experts in filter(_is_experts, model.modules() if dtype is not torch.float32 else ()):
        experts.forward, experts.compute_dtype = types.MethodType(_cast_forward, experts), dtype


def cast_residual(model: Any, dtype: torch.dtype) -> None:
    """Start the residual stream in `dtype`. Under autocast it would stay in the embeddings' fp32."""
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.to(dtype))
