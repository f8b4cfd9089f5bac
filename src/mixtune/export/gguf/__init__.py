"""Write the commonest families as GGUF, with nothing of llama.cpp installed. `tools` has the others."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune import console
from mixtune.data.tokenizer import Tokenizer
from mixtune.export import place
from mixtune.export.gguf import vocabulary
from mixtune.models import lazy

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def unwritten(architecture: Any, tokenizer: Tokenizer) -> str | None:
    """What `write` does not know of this model, if anything. `architecture` is its transformers config."""
    kind = architecture.model_type
    if kind not in _ARCHITECTURES:
        return f"a {kind}"
    has_bias = any(getattr(architecture, name, False) for name in ("attention_bias", "mlp_bias"))
    if architecture.hidden_act != "silu" or has_bias:
        return f"a {kind} with other biases or activations than the usual ones"
    if not _takes_rope(architecture.rope_parameters, _ARCHITECTURES[kind]):
        return f"this model's RoPE, {architecture.rope_parameters},"
    return None if vocabulary.rules(tokenizer) else "this tokenizer"


def _takes_rope(rope: dict[str, Any], name: str) -> bool:
    usual = ("default", "linear", "llama3") if name == "llama" else ("default", "linear")
    return rope["rope_type"] in usual or (rope["rope_type"] == "yarn" and rope.keys() <= _YARN_KEYS)


def write(model: Any, tokenizer: Tokenizer, stop_ids: list[int], dtype: str, file: Path, name: str) -> None:
    writer = gguf.GGUFWriter(file, _ARCHITECTURES[model.config.model_type])
    try:
        writer.add_uint32(place.VERSION_KEY, place.FORMAT_VERSION)
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if dtype == 'fp32' else 'MOSTLY'}_{_TYPES[dtype]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_sizes(writer, model.config)
        vocabulary.add(writer, tokenizer, len(model.get_input_embeddings().weight), stop_ids)
        tensors = dict(_tensors(model))
        for key, values in tensors.items():
            kind = _type_of(values, dtype)
            size = int(np.prod(gguf.quant_shape_to_byte_shape(values.shape, kind)))
            writer.add_tensor_info(key, values.shape, np.float32, size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in tensors.values():
            writer.write_tensor_data(gguf.quantize(lazy.read(values).numpy(), _type_of(values, dtype)))
    finally:
        writer.close()
    if odd := sum(t.ndim > 1 and _type_of(t, dtype).name != _TYPES[dtype] for t in tensors.values()):
        console.notice(f"{odd} matrices are in fp16, as q8_0 needs a width that is a multiple of 32.")


def read(file: Path, architecture: Any) -> Any:
    """The model in fp32, by transformers' reader, which shares no code with the writer."""
    settings = architecture.to_dict()
    config = AutoConfig.for_model(_ARCHITECTURES[settings.pop("model_type")], **settings)
    return AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=str(file), config=config, dtype=torch.float32
    )


def _type_of(values: torch.Tensor, dtype: str) -> Any:
    wanted = gguf.GGMLQuantizationType[_TYPES[dtype] if values.ndim > 1 else "F32"]
    return gguf.GGMLQuantizationType.F16 if values.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_sizes(writer: Any, config: Any) -> None:
    context, rope = config.max_position_embeddings, config.rope_parameters
    if (window := getattr(config, "sliding_window", None) or context) < context:
        console.notice(f"llama.cpp gives this model no sliding window, so its context is {window:,} tokens.")
    writer.add_context_length(min(context, window))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", context))


def _tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Under llama.cpp's names. A tied head is left out, as it expects."""
    config, name = model.config, _ARCHITECTURES[model.config.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    size, rope = _head_size(config), config.rope_parameters
    if rope["rope_type"] == "llama3":  # Stored as the factor by which each frequency is divided.
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", plain / model.model.rotary_emb.inv_freq
    for key, parameter in model.named_parameters():
        value: torch.Tensor = lazy.defer(parameter)
        if name == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's Llama rotates adjacent pairs in a head, while transformers rotates the two halves.
            value = value.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        yield names.get_name(key, (".weight", ".bias")), value
