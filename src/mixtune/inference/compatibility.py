"""Refuse an inference that the kind of model cannot serve."""

from collections.abc import Sequence
from typing import Any

from mixtune.config.inference import Inference
from mixtune.config.objective import ModelClass, ObjectiveConfig
from mixtune.errors import UserError
from mixtune.models import families
from mixtune.models.locate import ModelInfo
from mixtune.runs.text import as_text
from mixtune.scoring.names import normalise


def check_model(inference: Inference, model: ModelInfo, key: str) -> None:
    is_known = model.classes or model.family != families.OTHER
    _check(inference, model.model_class if is_known else None, f"{key}: {model.name}")
    is_too_short = model.context and model.context < (inference.max_new_tokens or 0)
    if model.family == families.ENCODER_DECODER and is_too_short:
        raise UserError(f"{model.name} has {model.context} positions. Lower inference.max_new_tokens.")


def check_objective(inference: Inference, objective: ObjectiveConfig) -> None:
    """For the model that is yet to be trained."""
    _check(inference, objective.model, f"what objective={objective.kind} trains")


def _check(inference: Inference, kind: ModelClass | None, subject: str) -> None:
    if kind in (ModelClass.ENCODER, None):
        family = families.ENCODER if kind else families.OTHER
        raise UserError(
            f"{subject} is {families.describe(family)}, and gives neither replies nor classes. Inference "
            "needs a causal language model, an encoder-decoder or a classifier. To only train, set "
            "inference=none."
        )
    if kind is not ModelClass.DECODER and not inference.is_local:
        raise UserError(
            f"{subject} is {kind.value}, and "
            f"inference={inference.kind} runs only causal language models. Use inference=local."
        )
    if kind is not ModelClass.DECODER and (inference.json_schema or inference.asks_for_vllm):
        raise UserError(f"{subject} is no causal language model, which vLLM and inference.json_schema need.")
    if kind is ModelClass.CLASSIFIER and inference.samples > 1:
        raise UserError(f"{subject} is a classifier, which samples nothing. Remove inference.samples.")
    if kind is ModelClass.CLASSIFIER and inference.choices:
        raise UserError(f"{subject} is a classifier, which has its own classes. Remove inference.choices.")


def check_labels(labels: Sequence[Any], classes: Sequence[str], several_heads: bool) -> None:
    known = set(map(normalise, classes))
    for label in map(as_text, labels):
        if normalise(label) not in known:
            hint = ", or score another of the heads/ of the model with inference.model"
            other = hint if several_heads else ""
            listed = ", ".join(classes[:20]) + (", ..." if len(classes) > 20 else "")
            raise UserError(
                f"inference.data has the label {label!r}, which is no class of the model ({listed}). Map the "
                f"labels with inference.data.values{other}."
            )
