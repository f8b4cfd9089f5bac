"""The path for any architecture: the model's own `generate` and `forward`, on batches of similar length."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from mixtune.generation.native.decoding import Decode, Draft, advance, log_likelihoods, scored
from mixtune.generation.native.packed import Finished
from mixtune.generation.native.prompts import Prompt, Settings
from mixtune.models.attention import without_cudnn

_MAX_ROWS = 64


class Plain:
    def __init__(self, model: Any, can_pad: bool, rope_switch: int | None = None) -> None:
        self.model = model
        self.can_pad = can_pad
        self.rope_switch = rope_switch

    def _reset_rope(self) -> None:
        """Dynamic RoPE keeps the frequencies of the longest input so far, until it sees a short one."""
        if self.rope_switch:
            self.model(input_ids=torch.tensor([[0]], device=self.model.device), use_cache=False)

    def generate(
        self, prompts: Sequence[Prompt], settings: Settings, decode: Decode | None, budget: int
    ) -> Iterator[Finished]:
        batch: list[Draft] = []
        for prompt in sorted(prompts, key=lambda prompt: -len(prompt.tokens)):
            if batch:
                width = len(batch[0].prompt.tokens)
                full = len(batch) >= min(_MAX_ROWS, budget // (width + settings.max_new_tokens))
                if full or len(prompt.tokens) < (width / 2 if self.can_pad else width):
                    yield self._generate(batch, settings)
                    batch = []
            batch.append(Draft(prompt, settings, decode))
        yield self._generate(batch, settings)

    @without_cudnn()
    def _generate(self, drafts: list[Draft], settings: Settings) -> Finished:
        device = self.model.device
        rows = [draft.prompt.tokens for draft in drafts]
        gaps = [len(rows[0]) - len(row) for row in rows]
        padded = [[0] * gap + row for gap, row in zip(gaps, rows, strict=True)]
        mask = torch.arange(len(rows[0])) >= torch.tensor(gaps)[:, None]
        inputs = {"input_ids": torch.tensor(padded, device=device), "attention_mask": mask.long().to(device)}
        self._reset_rope()
        return generate(self.model, inputs, drafts, settings, GenerationConfig())

    def score(self, prompts: Sequence[Prompt], budget: int) -> Iterator[Finished]:
        for prompt in prompts:
            totals = []
            for choice in prompt.choices:
                self._reset_rope()
                tokens = torch.tensor([prompt.tokens + choice[:-1]], device=self.model.device)
                with without_cudnn():
                    logits = self.model(input_ids=tokens, use_cache=False).logits[0, -len(choice) :]
                totals.append(sum(log_likelihoods(logits, choice)))
            yield [(prompt, scored(totals))]


def generate(
    model: Any, inputs: dict[str, Any], drafts: list[Draft], settings: Settings, defaults: Any
) -> Finished:
    """With `defaults` in place of the model's own, whose repetition penalty would make two paths differ."""

    def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        # Leaves `generate` one token to pick, so that all paths sample and stop alike.
        tokens = torch.tensor(advance(drafts, logits, settings), device=logits.device).clamp(min=0)
        return torch.full_like(logits, -torch.inf).scatter_(-1, tokens[:, None], 0.0)

    def finished(*_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([draft.reply is not None for draft in drafts], device=model.device)

    previous, model.generation_config = model.generation_config, defaults
    try:
        model.generate(
            **inputs,
            max_new_tokens=settings.max_new_tokens,
            do_sample=False,
            logits_processor=[choose],
            stopping_criteria=[finished],
        )
    finally:
        model.generation_config = previous
    return [(draft.prompt, draft.reply) for draft in drafts if draft.reply]
