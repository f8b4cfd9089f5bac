"""What every objective declares. `mixtune/objectives/` has a folder for each."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from mixtune.config.parts import Part
from mixtune.errors import UserError


class Format(enum.Enum):
    """What an example is. `data/form.py` says how each lies in the token cache."""

    CHATS = enum.auto()  # A text or a conversation.
    PAIRS = enum.auto()  # A prompt, with a chosen and a rejected reply.
    VERDICTS = enum.auto()  # A prompt, and a reply that is good or bad.
    TEXTS = enum.auto()  # A text between the tokenizer's start and end tokens.
    EXCHANGES = enum.auto()  # One prompt and one response.
    CLASSES = enum.auto()  # A text and its class.

    @property
    def has_preferences(self) -> bool:
        return self in (Format.PAIRS, Format.VERDICTS)

    @property
    def has_chat_template(self) -> bool:
        return self is Format.CHATS or self.has_preferences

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
    "label": (Format.CLASSES, Format.VERDICTS),
    "head": (Format.CLASSES,),
    "response": (Format.CHATS, Format.PAIRS, Format.VERDICTS, Format.EXCHANGES),
    "text": (Format.CHATS, Format.PAIRS, Format.VERDICTS, Format.TEXTS, Format.CLASSES),
}


@dataclass
class ObjectiveConfig(Part):
    package = "mixtune.objectives"

    examples: ClassVar[Format] = Format.CHATS
    model: ClassVar[ModelClass] = ModelClass.DECODER
    base_rate: ClassVar[float] = 1e-4  # `planning/settings.py` scales it to the model and the batch.
    measures: ClassVar[tuple[str, ...]] = ()  # What is logged for each source beside its loss.
    needs_reference: ClassVar[bool] = False  # Whether its loss needs the initial model's log-probs.

    @classmethod
    def names(cls, suits: Callable[[type["ObjectiveConfig"]], bool]) -> str:
        return " or ".join(f"objective={kind}" for kind, option in cls.options().items() if suits(option))

    @classmethod
    def for_model(cls, model: ModelClass) -> "ObjectiveConfig":
        return next(option() for option in cls.options().values() if option.model is model)

    def check_config(self, config: Any) -> None:
        for name, source in config.mixture.sources.items():
            for field, formats in _READERS.items():
                if getattr(source, field) is not None and self.examples not in formats:
                    raise UserError(
                        f"mixture.sources.{name}.{field} does not suit objective={self.kind}. Remove it, or "
                        f"set {' or '.join(format.objectives for format in formats)}."
                    )
