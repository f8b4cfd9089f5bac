"""The engine for classifiers. A reply has the logits of the classes as its log-likelihoods."""

import functools
from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification

from mixtune.generation import padded
from mixtune.generation.native.decoding import scored
from mixtune.generation.native.packed import Finished
from mixtune.generation.native.prompts import Prompt, Settings
from mixtune.models import classifier


class Engine(padded.Engine):
    def answer(self, prompts: Sequence[Prompt], settings: Settings) -> Finished:
        if len(prompts) > 1 and self.pad is None:  # A decoder then takes no batch.
            return [x for prompt in prompts for x in self.answer([prompt], settings)]
        inputs = self.inputs(prompts)
        if settings.separator is not None:
            inputs |= classifier.token_types(self.model, inputs["input_ids"], settings.separator)
        logits = self.model(**inputs, use_cache=False).logits.float().tolist()
        return [(prompt, scored(x)) for prompt, x in zip(prompts, logits, strict=True)]


load_model = functools.partial(padded.load_model, AutoModelForSequenceClassification)
create = Engine
