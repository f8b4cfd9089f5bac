"""What every objective declares. `mixtune/objectives/` has a folder for each."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from mixtune.config.keys import Affects, chosen_key, key
from mixtune.config.parts import Part
from mixtune.config.sources import Source
from mixtune.errors import UserError
from mixtune.imports import require_extra


class Format(enum.Enum):
    """What an example is. `data/form.py` says how each lies in the token cache."""

    CHATS = enum.auto()  # A text or a conversation.
    PAIRS = enum.auto()  # A prompt, with a chosen and a rejected reply.
    VERDICTS = enum.auto()  # A prompt, and a reply that is good or bad.
    TEXTS = enum.auto()  # A text between the tokenizer's start and end tokens.
    EXCHANGES = enum.auto()  # One prompt and one response.
    CLASSES = enum.auto()  # A text and its class.
    PROMPTS = enum.auto()  # A prompt, to which the model samples its own replies.

    @property
    def has_preferences(self) -> bool:
        return self in (Format.PAIRS, Format.VERDICTS)

    @property
    def has_chat_template(self) -> bool:
        return self in (Format.CHATS, Format.PROMPTS) or self.has_preferences

    @property
    def objectives(self) -> str:
        """For a message: those that train on it."""
        return ObjectiveConfig.names(lambda option: option.examples is self)


class ModelClass(enum.Enum):
    """Which of transformers' auto classes loads the model. The values are for messages."""

    DECODER = "a causal LM"
    ENCODER = "a masked LM"
    ENCODER_DECODER = "an encoder-decoder"
    CLASSIFIER = "a classifier"

    @property
    def generates(self) -> bool:
        return self in (ModelClass.DECODER, ModelClass.ENCODER_DECODER)


# For a key of a source, the formats that read it.
_READERS = {
    "chosen": (Format.PAIRS, Format.VERDICTS),
    "label": (Format.CLASSES, Format.VERDICTS, Format.PROMPTS),
    "reward": (Format.PROMPTS,),
    "teacher": (Format.CHATS, Format.PAIRS, Format.VERDICTS, Format.PROMPTS),
    "head": (Format.CLASSES,),
    "response": (Format.CHATS, Format.PAIRS, Format.VERDICTS, Format.EXCHANGES, Format.PROMPTS),
    "text": (Format.CHATS, Format.PAIRS, Format.VERDICTS, Format.TEXTS, Format.CLASSES, Format.PROMPTS),
}


@dataclass
class ObjectiveConfig(Part):
    package = "mixtune.objectives"

    examples: ClassVar[Format] = Format.CHATS
    model: ClassVar[ModelClass] = ModelClass.DECODER
    base_rate: ClassVar[float] = 1e-4  # `planning/settings.py` scales it to the model and the batch.
    measures: ClassVar[tuple[str, ...]] = ()  # What is logged for each source beside its loss.
    needs_reference: ClassVar[bool] = False  # Whether its loss needs the initial model's log-probs.
    compares_neighbours: ClassVar[bool] = False  # Whether those depend on which examples share a batch.
    most_epochs: ClassVar[int | None] = None  # That are chosen, unless they would make too few steps.

    @classmethod
    def names(cls, suits: Callable[[type["ObjectiveConfig"]], bool]) -> str:
        return " or ".join(f"objective={kind}" for kind, option in cls.options().items() if suits(option))

    @classmethod
    def for_model(cls, model: ModelClass) -> "ObjectiveConfig":
        return next(option() for option in cls.options().values() if option.model is model)

    def format_of(self, source: Source) -> Format:
        """A taught source without templates may also turn out to have only prompts."""
        return Format.PROMPTS if source.has_taught_prompts else self.examples

    @property
    def updates_per_step(self) -> int:
        return 1

    @property
    def reply_tokens(self) -> int:
        """The room for a sampled reply; 0 if there is none."""
        return 0

    @property
    def replies_per_row(self) -> int:
        return 1

    @property
    def keeps_initial_model(self) -> bool:
        """Whether the weights that the run began with are needed in each step."""
        return False

    def check_config(self, config: Any) -> None:
        for name, source in config.mixture.sources.items():
            where, has_reply = f"mixture.sources.{name}", (source.response, source.chosen) != (None, None)
            if has_reply and self.format_of(source) is Format.PROMPTS:
                raise UserError(
                    f"{where}: the model writes the replies to a source with a label or a reward. Remove "
                    f"{where}.response or .chosen; to train on those too, give them a source of their own."
                )
            if source.prompt is not None and not has_reply and self.format_of(source) is not Format.PROMPTS:
                samples = self.examples is Format.PROMPTS
                other = "To reward its replies, set .label or .reward" if samples else ""
                raise UserError(
                    f"{where}.prompt needs {where}.response. {other or f'For plain text, use {where}.text'}."
                )
            for field, formats in _READERS.items():
                if getattr(source, field) is not None and self.examples not in formats:
                    raise UserError(
                        f"mixture.sources.{name}.{field} does not suit objective={self.kind}. Remove it, or "
                        f"set {' or '.join(format.objectives for format in formats)}."
                    )


@dataclass
class SamplingConfig(ObjectiveConfig):
    """An objective of a causal model, which can write the replies to a source of prompts."""

    max_new_tokens: int = chosen_key("The longest reply that is sampled.", None, minimum=1)
    temperature: float = key(1.0, "Of the sampled replies.", above=0)
    engine: str = key("native", "What samples them.", choices=("native", "vllm"), affects=Affects.SETUP)
    vllm: dict[str, Any] = key({}, "Further arguments of `vllm.LLM`.", affects=Affects.SETUP)

    @property
    def reply_tokens(self) -> int:
        return self.max_new_tokens or 0

    def check_config(self, config: Any) -> None:
        super().check_config(config)
        if self.engine == "vllm" and self.temperature > 2:
            raise UserError("vLLM takes no objective.temperature above 2. Set objective.engine=native.")
        if (
            self.engine == "vllm"
            and config.adapter.kind == "lora"
            and (config.adapter.dora or config.model.add_tokens)
        ):
            raise UserError(
                "objective.engine=vllm takes plain LoRA, without adapter.dora or model.add_tokens. Set "
                "objective.engine=native."
            )

    def check(self, where: str) -> None:
        if self.vllm and self.engine != "vllm":
            raise UserError(f"{where}.vllm has no effect without {where}.engine=vllm.")

    def check_environment(self) -> None:
        if self.engine == "vllm":
            require_extra("vllm", "objective.engine=vllm")
