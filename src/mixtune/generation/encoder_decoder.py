"""The engine for encoder-decoders: their own `generate`, on batches of prompts of similar length."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, GenerationConfig

from mixtune.generation import padded
from mixtune.generation.native.decoding import Draft, log_likelihoods, scored
from mixtune.generation.native.packed import Finished
from mixtune.generation.native.plain import generate
from mixtune.generation.native.prompts import Prompt, Settings


class Engine(padded.Engine):
    def answer(self, prompts: Sequence[Prompt], settings: Settings) -> Finished:
        inputs = self.inputs(prompts)
        if prompts[0].choices:
            columns = zip(*self._likelihoods(prompts, inputs), strict=True)
            return [(prompt, scored(list(totals))) for prompt, totals in zip(prompts, columns, strict=True)]
        config, drafts = self.model.generation_config, [Draft(x, settings, self.decode) for x in prompts]
        names = ("decoder_start_token_id", "bos_token_id", "forced_bos_token_id")
        starts = {name: getattr(config, name) for name in names}
        if settings.first_token is not None:
            starts["forced_bos_token_id"] = settings.first_token
        return generate(self.model, inputs, drafts, settings, GenerationConfig(**starts))

    def _likelihoods(self, prompts: Sequence[Prompt], inputs: dict[str, Any]) -> Iterator[list[float]]:
        """For each choice, each prompt's. All prompts have equally many."""
        encoded = self.model.get_encoder()(**inputs)
        read = {"encoder_outputs": encoded, "attention_mask": inputs["attention_mask"]}
        for choices in zip(*(prompt.choices for prompt in prompts), strict=True):
            rows = [torch.tensor(choice, device=self.model.device) for choice in choices]
            labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
            logits = self.model(**read, labels=labels, use_cache=False).logits
            yield [
                sum(log_likelihoods(row[: len(ids)], ids)) for row, ids in zip(logits, choices, strict=True)
            ]


load_model = functools.partial(padded.load_model, AutoModelForSeq2SeqLM)
create = Engine
