"""A few log-probabilities saved with an export, with which a loader checks that it has the same model.

This file is shipped to SageMaker.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

FILE = "mixtune_selftest.json"
FORMAT_VERSION = 1
_TOP = 5
# The median error that is allowed, as a share of the logits' spread. A few tokens may take other experts.
_IN_FP32, _IN_HALF, _QUANTISED = 2e-3, 0.1, 0.4


class Mismatch(ValueError):
    """What was loaded is not the model that was saved."""


@torch.no_grad()
def logits_of(model: Any, input_ids: list[int]) -> torch.Tensor:
    """[positions, tokens or classes], from a model of any kind."""
    ids = torch.tensor([input_ids], device=model.device)
    reply = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, use_cache=False, **reply).logits.flatten(0, -2).float().cpu()


@dataclasses.dataclass
class SelfTest:
    input_ids: list[int]
    tokens: list[list[int]]  # The top tokens at each position.
    logprobs: list[list[float]]  # Their log-probabilities.
    spread: float  # The logits' standard deviation at a position.
    largest: float  # The magnitude of the top logit, which sets the rounding error.

    @staticmethod
    def of(input_ids: list[int], logits: torch.Tensor) -> "SelfTest":
        top = logits.log_softmax(-1).topk(min(_TOP, logits.shape[-1]))
        spread = logits.nan_to_num(neginf=0).std(-1).median().item()
        largest = logits.amax(-1).abs().max().item()
        return SelfTest(input_ids, top.indices.tolist(), top.values.tolist(), spread, largest)

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, **vars(self)}) + "\n")

    @staticmethod
    def read(name: str, revision: str | None = None) -> "SelfTest | None":
        """That of a folder or a hub id, if it has one."""
        lenient = {f"_raise_exceptions_for_{why}": False for why in ("missing_entries", "connection_errors")}
        if not (file := cached_file(name, FILE, revision=revision, **lenient)):
            return None
        try:
            stored = json.loads(Path(file).read_bytes())
            if stored.pop("format_version") <= FORMAT_VERSION:
                return SelfTest(**stored)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Mismatch(
                f"{file} is damaged. Restore it, or remove it to load the model unchecked."
            ) from None
        raise Mismatch(f"{file} is of a later release. Upgrade mixtune.")

    def check_model(self, model: Any) -> None:
        logprobs, tokens = logits_of(model, self.input_ids).log_softmax(-1), torch.tensor(self.tokens)
        if len(logprobs) != len(tokens) or tokens.max() >= logprobs.shape[-1]:
            raise Mismatch(f"as a {type(model).__name__}, it has other outputs than {FILE} records.")
        self.check(logprobs.gather(-1, tokens), model.dtype, getattr(model, "is_quantized", False))

    def check(self, logprobs: torch.Tensor, dtype: torch.dtype, is_quantised: bool = False) -> None:
        """`logprobs` are those of `tokens`, from a model that computes in `dtype`."""
        error = (logprobs - torch.tensor(self.logprobs)).abs().nan_to_num(torch.inf).amax(-1).median().item()
        share = _QUANTISED if is_quantised else _IN_FP32 if dtype is torch.float32 else _IN_HALF
        allowed = share * max(self.spread, 0.5) + 2 * torch.finfo(dtype).eps * self.largest
        if error > allowed:
            rounding = "" if dtype is torch.float32 else f", or it cannot bear {dtype} (inference.precision)"
            raise Mismatch(
                f"it is not the model that was exported: its log-probabilities are off by {error:.2g}, where "
                f"rounding explains {allowed:.2g}. Its files or its base model's have changed, or this "
                f"version of the loader reads them otherwise{rounding}. If you changed it on purpose, remove "
                f"its {FILE}."
            )
