"""What the job hands to a target: the ledger of what is pending, and the means to answer it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mixtune import console
from mixtune.config import keys
from mixtune.config.inference import Inference
from mixtune.config.objective import Format
from mixtune.config.training import Model
from mixtune.generation.native.prompts import Reply, Settings
from mixtune.inference.inputs import PlainEncoder, PromptEncoder
from mixtune.inference.json_schema import Grammar
from mixtune.inference.ledger import Ledger, Result
from mixtune.inference.outputs import OutputReader
from mixtune.models import families
from mixtune.models.locate import ModelInfo

if TYPE_CHECKING:
    from mixtune.data.tokenizer import Tokenizer

Target = TypeVar("Target", bound=Inference)
_FORMATS = {"classifier": Format.CLASSES, "encoder_decoder": Format.EXCHANGES}  # By engine.


@dataclasses.dataclass
class Work(Generic[Target]):
    inference: Target
    model: Model
    seed: int
    local_model: ModelInfo | None  # None for a server that takes messages.
    ledger: Ledger
    # The variable with a server's key. Not OPENAI_API_KEY, which would then go to whatever URL is given.
    api_key: str = "MIXTUNE_API_KEY"
    chosen_engine: str | None = None  # In the place of `engine`.
    is_quiet: bool = False

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Work":
        """In a worker process."""
        inference, model = keys.build(Inference, values["inference"]), keys.build(Model, values["model"])
        info, ledger = ModelInfo(**values["local_model"]), Ledger(**values["ledger"])
        return Work(inference, model, values["seed"], info, ledger, chosen_engine=values["chosen_engine"])

    @property
    def info(self) -> ModelInfo:
        assert self.local_model
        return self.local_model

    @property
    def engine(self) -> str:
        model = self.local_model
        if model and model.classes:
            return "classifier"
        return "encoder_decoder" if model and model.family == families.ENCODER_DECODER else "native"

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        from mixtune.data.tokenizer import load_tokenizer

        folder = self.info.name if self.info.has_tokenizer else self.info.weights
        return load_tokenizer(self.model, folder)

    @property
    def max_length(self) -> int | None:
        """Tokens of prompt and output together."""
        # A server has a limit of its own, which the model on this machine does not tell.
        context = self.local_model.context if self.local_model and not self.inference.server_url else None
        return self.inference.max_length or context

    @functools.cached_property
    def inputs(self) -> PromptEncoder:
        arguments = (self.inference, self.tokenizer, self.max_length, self.ledger)
        if self.engine in _FORMATS:
            return PlainEncoder(self.tokenizer.form(_FORMATS[self.engine]).frame, *arguments)
        return PromptEncoder(*arguments)

    @functools.cached_property
    def outputs(self) -> OutputReader:
        tokenizer = self.tokenizer if self.local_model else None
        return OutputReader(self.inference, tokenizer, self.engine == "native")

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        specials = self.tokenizer.description.specials
        ends = self.tokenizer.stop_ids if self.engine == "native" else [self.tokenizer.eos_id]
        stops = [specials[stop] for stop in self.inference.stop if stop in specials]
        return self.info.stop_ids(self.model, ends + stops)

    def settings(self, remote: bool = False) -> Settings:
        """A `remote` engine cannot tell reasoning from an answer."""
        inference, schema = self.inference, self.outputs.schema
        frame = self.tokenizer.form(Format.CLASSES).frame if self.engine == "classifier" else None
        return Settings(
            max_new_tokens=inference.max_new_tokens,
            stop_ids=self.stop_ids,
            stop=self.outputs.early_stops if remote else inference.stop,
            temperature=inference.temperature,
            top_p=inference.top_p,
            seed=self.seed,
            first_token=self.tokenizer.language_id,
            separator=frame.end[0] if frame and frame.has_types else None,
            grammar=None if remote or schema is None else Grammar(schema, self.tokenizer.hf, self.stop_ids),
        )

    @contextlib.contextmanager
    def progress(self, shown: bool = True) -> Iterator[Callable[..., None]]:
        """A bar over all records. Call what it yields, with any status to show, after saving results."""
        counts, before = self.ledger.counts(), self.ledger.saved()
        name, done = self.inference.name, counts.records - counts.pending
        unit = "record" if self.inference.samples == 1 else "sample"
        with console.progress(
            name, counts.records, unit, initial=done, disable=self.is_quiet or not shown
        ) as bar:

            def refresh(status: str = "") -> None:
                bar.set_postfix_str(status, refresh=False)
                bar.update(done + self.ledger.saved() - before - bar.n)

            yield refresh

    def seed_for(self, position: int) -> int:
        """For a server. Each record has its own, or equal prompts would get equal samples."""
        return (self.seed * 1_000_003 + position) % 2**31

    def result(self, reply: Reply) -> Result:
        """From the engine's reply."""
        if "error" in reply:
            return {"error": str(reply["error"])}
        if choices := self.inference.choices or (self.local_model and self.local_model.classes):
            best = max(reply["log_likelihoods"])
            odds = [math.exp(value - best) for value in reply["log_likelihoods"]]
            probabilities = {choice: odd / sum(odds) for choice, odd in zip(choices, odds, strict=True)}
            return {"output": choices[odds.index(1.0)], "probabilities": probabilities}
        return self.outputs.from_ids(reply["tokens"], reply["finish"])
