"""Which kind of model a config.json describes, and which objectives suit it."""

from typing import Any

from mixtune.config.objective import ModelClass, ObjectiveConfig

DECODER, ENCODER, ENCODER_DECODER, OTHER = "decoder", "encoder", "encoder-decoder", "other"
CUSTOM = "custom"  # Remote code, whose kind the config does not tell.

_DESCRIPTIONS = {
    DECODER: "a causal language model",
    ENCODER: "an encoder, which sees a whole text at once",
    ENCODER_DECODER: "an encoder-decoder model",
    OTHER: "another kind of model",
}
# The families that each class can load, and their description in messages.
_NEEDS = {
    ModelClass.DECODER: ((DECODER,), "a causal language model, such as Llama, Qwen or GPT-2"),
    ModelClass.ENCODER: ((ENCODER,), "an encoder, such as BERT or XLM-R"),
    ModelClass.ENCODER_DECODER: ((ENCODER_DECODER,), "an encoder-decoder model, such as T5 or BART"),
    ModelClass.CLASSIFIER: (
        (ENCODER, DECODER),
        "an encoder or a causal language model, such as BERT or Llama",
    ),
}
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# These count positions from the one after their padding token's id.
_LIKE_ROBERTA = ("roberta", "camembert", "xmod", "data2vec-text", "longformer", "mpnet")


def family(config: dict[str, Any]) -> str:
    if "model_type" not in config or "auto_map" in config:
        return ENCODER_DECODER if config.get("is_encoder_decoder") else CUSTOM
    names = config.get("architectures") or []
    is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    # BERT's relatives have such classes too. Other models return here, before the slow import.
    is_plain = "type_vocab_size" not in config and not config.get("is_encoder_decoder")
    if config.get("is_decoder") or (is_causal and is_plain):
        return DECODER
    from transformers.models.auto import configuration_auto, modeling_auto

    kind = config["model_type"]
    if config.get("is_encoder_decoder"):
        is_seq2seq = kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        return ENCODER_DECODER if is_seq2seq else OTHER
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return ENCODER
    generating = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,  # A server may run these.
    }
    return OTHER if kind in configuration_auto.CONFIG_MAPPING_NAMES and kind not in generating else DECODER


def classes(config: dict[str, Any]) -> list[str]:
    """The class names of a single-label classifier; else an empty list."""
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or []):
        return []
    named = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}  # transformers does not store these.
    if len(named) < 2 or config.get("problem_type") not in (None, "single_label_classification"):
        return []
    return [str(named[index]) for index in sorted(named, key=int)]


def context(config: dict[str, Any]) -> int | None:
    """The most tokens that the model takes."""
    config = config.get("text_config") or config
    positions = next((config[name] for name in _CONTEXT_KEYS if isinstance(config.get(name), int)), None)
    if positions and any(name in config.get("model_type", "") for name in _LIKE_ROBERTA):
        return positions - (config.get("pad_token_id") or 0) - 1
    return positions


def width(config: dict[str, Any]) -> int | None:
    config = config.get("text_config") or config
    names = ("hidden_size", "d_model", "n_embd", "n_embed", "dim", "emb_dim")
    return next((config[name] for name in names if isinstance(config.get(name), int)), None)


def describe(family: str) -> str:
    return _DESCRIPTIONS[family]


def misfit(family: str, objective: ObjectiveConfig) -> str | None:
    """Why `objective` cannot train such a model, as the end of a sentence about it; None if it can."""
    taken, wanted = _NEEDS[objective.model]
    if family == CUSTOM or family in taken:
        return None
    others = ObjectiveConfig.names(lambda option: family in _NEEDS[option.model][0])
    instead = f" This one suits {others}." if others else ""
    return f"is {_DESCRIPTIONS[family]}, and objective={objective.kind} needs {wanted}.{instead}"
