"""Shared by the engines that run an unpatched model on right-padded batches."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mixtune.generation.native import core
from mixtune.generation.native.decoding import Decode
from mixtune.generation.native.packed import Finished
from mixtune.generation.native.prompts import Prompt, Settings
from mixtune.models.attention import without_cudnn
from mixtune.models.rope import rope_switch

_TOKENS_ON_CPU, _TOKENS_ON_GPU = 2**12, 2**16
_SMALL = 500_000_000  # Parameters.
_MIN_FILL = 0.75  # Of a batch's width, by each of its prompts.


def load_model(kind: Any, name: str, precision: str, device: str, adapter: str | None, **options: Any) -> Any:
    """`kind` is the model's auto class. T5 overflows in fp16, so `auto` is never that."""
    dtype = core.DTYPES.get(precision) or core.fastest(device)
    dtype = torch.float32 if precision == "auto" and dtype is torch.float16 else dtype
    model = core.from_pretrained(kind, name, dtype, device, adapter, **options)
    # Some small models are useless in bf16, and one that generates nothing has no logits that would show it.
    is_small = not model.can_generate() and model.num_parameters() < _SMALL
    if precision == "auto" and dtype is not torch.float32 and is_small:
        model = core.from_pretrained(kind, name, torch.float32, device, adapter, **options)
    return core.verified(model, name, adapter, options.get("revision"))


class Engine(ABC):
    def __init__(
        self, model: Any, decode: Decode, batch_tokens: int | None, notice: Callable[[str], None]
    ) -> None:
        self.model, self.decode, self._notice = model, decode, notice
        default = _TOKENS_ON_GPU if model.device.type == "cuda" else _TOKENS_ON_CPU
        self.batch_tokens = batch_tokens or default
        self.pad = getattr(model.config.get_text_config(), "pad_token_id", None)
        self._switch = rope_switch(model.config.get_text_config()) or 0

    @abstractmethod
    def answer(self, prompts: Sequence[Prompt], settings: Settings) -> Finished:
        """One batch, of which the first prompt is the longest."""

    def inputs(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        width, lists = len(prompts[0].tokens), [prompt.tokens for prompt in prompts]
        rows = {
            "input_ids": [ids + [self.pad or 0] * (width - len(ids)) for ids in lists],
            "attention_mask": [[1] * len(ids) + [0] * (width - len(ids)) for ids in lists],
        }
        return {name: torch.tensor(values, device=self.model.device) for name, values in rows.items()}

    def run(self, prompts: Sequence[Prompt], settings: Settings) -> Iterator[Finished]:
        vocabulary, left = len(self.model.get_input_embeddings().weight), []
        for prompt in sorted(prompts, key=lambda prompt: len(prompt.tokens)):
            if problem := core.unusable(prompt, vocabulary):
                yield [(prompt, {"error": problem})]
            else:
                left.append(prompt)
        while left:
            width = len(left[-1].tokens)
            # A longer neighbour would change a prompt's rotary frequencies.
            least = max(_MIN_FILL * width, self._switch + 1 if width > self._switch else 0)
            rows = max(1, self.batch_tokens // (width + left[-1].room(settings.max_new_tokens)))
            batch = [prompt for prompt in left[: -rows - 1 : -1] if len(prompt.tokens) >= least]
            if finished := self._attempt(batch, settings):
                del left[-len(batch) :]
                yield finished
                continue
            gc.collect()
            torch.cuda.empty_cache()
            if len(batch) == 1:
                yield [(left.pop(), {"error": f"out of memory on this prompt of {width} tokens."})]
            else:
                self.batch_tokens = max(1, self.batch_tokens * len(batch) // rows // 2)
                self._notice(f"out of memory; going on with inference.batch_tokens={self.batch_tokens}.")

    @torch.inference_mode()
    @without_cudnn()
    def _attempt(self, batch: list[Prompt], settings: Settings) -> Finished:
        try:
            return self.answer(batch, settings)
        except RuntimeError as error:
            if not core.out_of_memory(error):
                raise
        return []
