"""Give a text one of its task's classes, with an encoder or a decoder."""

from dataclasses import dataclass

from mixtune.config.objective import Format, ModelClass, ObjectiveConfig


@dataclass
class ClassifyConfig(ObjectiveConfig):
    examples = Format.CLASSES
    model = ModelClass.CLASSIFIER
    base_rate = 6e-5
    measures = ("accuracy",)
