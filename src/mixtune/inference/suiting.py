"""Refuse an inference that the kind of model cannot serve."""

from collections.abc import Sequence
from typing import Any

from mixtune.config.inference import Inference
from mixtune.errors import UserError
from mixtune.models import families
from mixtune.models.locate import ModelInfo
from mixtune.runs.text import as_text
from mixtune.scoring.names import normalise

_CLASSIFIER = "a classifier"
_TRAINED = {"masked": families.ENCODER, "seq2seq": families.SEQ2SEQ, "classify": _CLASSIFIER}


def check_model(inference: Inference, model: ModelInfo, key: str) -> None:
    _check(inference, _CLASSIFIER if model.classes else model.family, f"{key}: {model.name}")
    if model.family == families.SEQ2SEQ and model.context and model.context < (inference.max_new_tokens or 0):
        raise UserError(f"{model.name} has {model.context} positions. Lower inference.max_new_tokens.")


def check_objective(inference: Inference, objective: str) -> None:
    """For the model that is yet to be trained."""
    _check(inference, _TRAINED.get(objective, families.CAUSAL), f"what objective={objective} trains")


def _check(inference: Inference, kind: str, subject: str) -> None:
    if kind in (families.ENCODER, families.OTHER):
        raise UserError(
            f"{subject} is {families.describe(kind)}, and gives neither replies nor classes. Inference "
            "needs a causal language model, an encoder-decoder or a classifier. To only train, set "
            "inference=none."
        )
    if kind in (families.SEQ2SEQ, _CLASSIFIER) and inference.kind != "local":
        raise UserError(
            f"{subject} is {kind if kind == _CLASSIFIER else families.describe(kind)}, and "
            f"inference={inference.kind} runs only causal language models. Use inference=local."
        )
    if kind in (families.SEQ2SEQ, _CLASSIFIER) and (inference.json_schema or inference.asks_for_vllm):
        raise UserError(f"{subject} is no causal language model, which vLLM and inference.json_schema need.")
    if kind == _CLASSIFIER and inference.samples > 1:
        raise UserError(f"{subject} is a classifier, which samples nothing. Remove inference.samples.")
    if kind == _CLASSIFIER and inference.choices:
        raise UserError(f"{subject} is a classifier, which has its own classes. Remove inference.choices.")


def check_labels(labels: Sequence[Any], classes: Sequence[str], several_heads: bool) -> None:
    known = set(map(normalise, classes))
    for label in map(as_text, labels):
        if normalise(label) not in known:
            other = ", or score another of the heads/ of the model with inference.model" * several_heads
            listed = ", ".join(classes[:20]) + ", ..." * (len(classes) > 20)
            raise UserError(
                f"inference.data has the label {label!r}, which is no class of the model ({listed}). Map the "
                f"labels with inference.data.values{other}."
            )
