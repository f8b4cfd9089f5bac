"""Multimodal models, which wrap a language model and have towers for images or sound beside it.

They are trained on text as the class that they were published in, so that every name stays. This file is
shipped to SageMaker.
"""

from typing import Any

import transformers

_INNER = "language_model."


def is_wrapper(config: Any) -> bool:
    return not config.is_encoder_decoder and config.get_text_config() is not config


def generating_class(config: Any) -> Any:
    """The auto class that loads all of the checkpoint. That for causal LMs would leave out some towers."""
    has_text_only = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    has_text_only &= type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_multimodal = is_wrapper(config) and not has_text_only
    if is_multimodal and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def towers(model: Any) -> dict[str, Any]:
    """By name, the modules that text does not reach: the towers and their projectors."""
    if not is_wrapper(model.config):
        return {}
    for_text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}
    others = [child for child in model.base_model.children() if for_text.isdisjoint(child.modules())]
    return {name: module for name, module in model.named_modules() if module in others}


def freeze_towers(model: Any) -> None:
    for tower in towers(model).values():
        tower.requires_grad_(False)
    if is_wrapper(model.config):  # Such as the embedding that ends a row of an image.
        for value in model.base_model.parameters(recurse=False):
            value.requires_grad_(False)


def drop_towers(model: Any) -> Any:
    """So that they take no memory. The small projectors stay, since some models call them on text too."""
    for name, tower in towers(model).items():
        if isinstance(tower, transformers.PreTrainedModel):
            setattr(model.base_model, name.rpartition(".")[2], None)
    return model


def set_attention(model: Any, name: str) -> None:
    """Set it for the language model only. transformers would warn about each dropped tower."""
    config = model.config
    text = [key for key in config.sub_configs if getattr(config, key) is config.get_text_config()]
    model.set_attn_implementation(dict.fromkeys(["", *text], name) if is_wrapper(config) else name)


def text_only_name(name: str) -> str:
    """What a wrapper's tensor or module is called in the class that has the language model alone."""
    return name.replace(_INNER, "", 1)
