"""Choose the precision of the matrix products, for this device and this model."""

from contextlib import ExitStack
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# In nats a token. In bf16, SmolLM2 measures 0.0005, GPT-2 0.009 and pythia-70m 1.9.
_HARMLESS = 0.05


def fastest_first(asked: str, device: torch.device) -> list[str]:
    """The precisions that `train.precision` allows on `device`."""
    if asked != "auto":
        return [asked]
    if device.type == "cuda":
        return ["bf16"] * torch.cuda.is_bf16_supported(including_emulation=False) + ["fp16", "fp32"]
    return ["bf16"] * torch.cpu._is_avx512_bf16_supported() + ["fp32"]


def is_emulated(device: torch.device, precision: str) -> bool:
    """Whether this CPU lacks the instructions for `precision`."""
    native = {
        "bf16": torch.ops.mkldnn._is_mkldnn_bf16_supported,
        "fp16": torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    return device.type == "cpu" and precision in native and not native[precision]()


@torch.no_grad()
def rounding_error(model: Any, ids: torch.Tensor, precision: str) -> float:
    """How far (KL) an fp32 model's predictions move when its products and norms are rounded."""
    if precision == "fp32":
        return 0.0

    def predict() -> torch.Tensor:
        return model.eval()(input_ids=ids[None], use_cache=False).logits[0].log_softmax(-1)

    def rounded(module: Any, inputs: Any, output: Any) -> Any:
        return output.to(DTYPES[precision]).float() if torch.is_tensor(output) else output

    exact = predict()
    with ExitStack() as hooks:
        # Rounding in fp32 is as quick on a host that lacks the precision as on one that has it.
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | Conv1D) or type(module).__name__.endswith("RMSNorm"):
                hooks.enter_context(module.register_forward_hook(rounded))
        error = (exact.exp() * (exact - predict())).sum(-1).mean()
    return error.nan_to_num(torch.inf).item()


def choose(asked: str, device: torch.device, model: Any, ids: torch.Tensor) -> tuple[str, list[str]]:
    """The fastest precision that `model` bears on the tokens `ids`, and what to tell the user of it."""
    notes = []
    for precision in fastest_first(asked, device):
        if (error := rounding_error(model, ids, precision)) <= _HARMLESS:
            break
        outcome = "so it is not used" if asked == "auto" else "so train.precision=auto would not use it"
        harm = f"adds about {error:.2f} to this model's loss" if error < 100 else "overflows in this model"
        notes.append(f"rounding to {precision} {harm}, {outcome}.")
    if is_emulated(device, precision):
        notes.append(f"this CPU emulates {precision}, tens of times slower than train.precision=fp32.")
    return precision, notes
