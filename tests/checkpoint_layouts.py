"""Tiny random checkpoints laid out as the published ones: class, towers, names and number formats.

Each is the architecture's default config, with every size that `_SMALL` knows made small.
"""

import json
import re

from support import make_tiny_tokenizer

_SMALL = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "intermediate_size_mlp"), 64),
    **dict.fromkeys(
        ("moe_intermediate_size", "shared_intermediate_size", "shared_expert_intermediate_size"), 32
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "num_key_value_heads", "linear_num_key_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "n_groups"), 1),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim", "mamba_chunk_size"), 16),
    **dict.fromkeys(("num_attention_heads", "linear_num_value_heads"), 4),
    **{"num_hidden_layers": 2, "max_position_embeddings": 512, "initializer_range": 0.1, "vocab_size": 400},
    **{"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "mamba_d_state": 8},
}
_SMALL_TOWER = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "output_proj_dims"), 32),
    **dict.fromkeys(("num_attention_heads", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("head_dim", "num_position_embeddings", "position_embedding_size"), 16),
    **{"num_hidden_layers": 1, "depth": 1, "out_hidden_size": 64, "image_size": 32, "patch_size": 16},
}


def _alternating(first, second="full_attention"):
    return {"layer_types": [first, second]}


def _rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0} | more}


_SLIDING = _alternating("sliding_attention") | {"sliding_window": 12}
_LINEAR = _alternating("linear_attention")
_QWEN3_5 = _LINEAR | {"head_dim": 32} | _rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1])
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "head_dim": 8}
_LATENT |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_GEMMA4 = _SLIDING | {
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 400,
    "hidden_size_per_layer_input": 8,
}
_SHARING = {"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA4_MOE = {"enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True}
_GEMMA4_MOE |= {"num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_LLAMA4_TOWER = {"intermediate_size": 128} | dict.fromkeys(
    ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32
)

# By model type: what else it needs.
PLAIN = {
    **{kind: {} for kind in ("llama", "qwen3", "qwen3_moe", "smollm3", "olmoe", "phimoe", "glm4_moe")},
    **dict.fromkeys(("gemma3_text", "cohere2", "afmoe"), _SLIDING),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _LATENT),
    **dict.fromkeys(("qwen3_next", "olmo_hybrid"), _LINEAR),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _alternating("conv")),
    **dict.fromkeys(("granite", "granitemoe"), {"logits_scaling": 3.0, "embedding_multiplier": 2.0}),  # noqa: RUF024
    "ernie4_5_moe": {"moe_layer_end_index": 1},
    "olmo3": _SLIDING | {"rope_theta": 50.0},
    "gpt_oss": _SLIDING | _rope(),
    "ministral3": _rope(
        rope_type="yarn", factor=8.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.1
    ),
    "granitemoehybrid": _MAMBA | _alternating("mamba", "attention") | {"position_embedding_type": "nope"},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 4},
    "nemotron_h": {
        "hybrid_override_pattern": "M*E",
        "num_hidden_layers": None,
        "ssm_state_size": 8,
        "chunk_size": 16,
    }
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 32},
}
# By name: the model type, what its language model needs, and what each tower does.
WRAPPERS = {
    "qwen3_5": ("qwen3_5", _QWEN3_5, {"vision_config": {}}),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN3_5, {"vision_config": {}}),
    "qwen3_vl": (
        "qwen3_vl",
        _rope(mrope_section=[4, 2, 2]),
        {"vision_config": {"deepstack_visual_indexes": [0]}},
    ),
    "gemma3": ("gemma3", _SLIDING, {"vision_config": {}}),
    "gemma4": (
        "gemma4",
        _GEMMA4 | _SHARING,
        {"vision_config": {"use_clipped_linears": True}, "audio_config": {}},
    ),
    "gemma4_moe": ("gemma4", _GEMMA4 | _GEMMA4_MOE, {"vision_config": {}}),
    "llama4": (
        "llama4",
        {"num_experts_per_tok": 1, "attention_chunk_size": 64},
        {"vision_config": _LLAMA4_TOWER},
    ),
    "mistral3": ("mistral3", {"sliding_window": None}, {"vision_config": {}}),
}
NARROW = {"gpt_oss_mxfp4": "gpt_oss", "qwen3_moe_fp8": "qwen3_moe", "mistral3_fp8": "mistral3"}
LAYOUTS = [*PLAIN, *WRAPPERS, *NARROW]


def _shrunk(default, small, own):
    sizes = {name: value for name, value in small.items() if name in type(default).__dataclass_fields__} | own
    return json.loads(
        json.dumps(
            {name: value for name, value in sizes.items() if (name, value) != ("num_hidden_layers", None)}
        )
    )


def config_of(name, **text):
    from transformers import CONFIG_MAPPING, AutoConfig

    if name in PLAIN:
        return AutoConfig.for_model(name, **_shrunk(AutoConfig.for_model(name), _SMALL, PLAIN[name] | text))
    kind, own, towers = WRAPPERS[name]
    default = AutoConfig.for_model(kind)
    parts = {"text_config": _shrunk(default.text_config, _SMALL, own | text)}
    for key, needs in towers.items():
        tower = getattr(default, key) or CONFIG_MAPPING[f"{kind}_{key.removesuffix('_config')}"]()
        parts[key] = _shrunk(tower, _SMALL_TOWER, needs) | {"model_type": tower.model_type}
    parts["text_config"]["model_type"] = default.text_config.model_type
    marks = [key for key in vars(default) if key.endswith(("_token_id", "_token_index"))]
    parts |= {key: 390 + at for at, key in enumerate(marks) if key[:3] not in ("bos", "eos", "pad")}
    return AutoConfig.for_model(kind, **parts, **({"mm_tokens_per_image": 4} if kind == "gemma3" else {}))


def stock_class(folder):
    """The class that the checkpoint says it is."""
    import transformers

    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def write(name, folder, **text):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    base = NARROW.get(name, name)
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if base in WRAPPERS else AutoModelForCausalLM
    auto.from_config(config_of(base, **text), dtype=torch.bfloat16).save_pretrained(folder)
    make_tiny_tokenizer().save_pretrained(folder)
    if base in WRAPPERS:
        (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    if name == "gemma3":
        name_siglip_as_published(folder)
    if name in NARROW:
        _narrow(folder, name)
    return folder


def name_siglip_as_published(folder):
    """transformers 5 saves a new one without the prefix that version 4 gave it."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    old = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key): each
        for key, each in tensors.items()
    }
    save_file(old, folder / "model.safetensors", {"format": "pt"})


def _narrow(folder, name):
    """As gpt-oss packs its experts, Qwen scales blocks, and Mistral scales whole matrices."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for key in list(tensors):
        if name.endswith("mxfp4") and key.endswith("_proj") and ".experts." in key:
            experts, inputs, outputs = tensors.pop(key).shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
        elif name.endswith("fp8") and key.endswith("_proj.weight") and "vision" not in key:
            blocks = [size // 16 for size in tensors[key].shape] if "qwen" in name else []
            tensors[f"{key}_scale_inv"] = (1 + torch.rand(blocks)) / 300
            tensors[key] = (tensors[key] * 200).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": name.rpartition("_")[2]}
    if name.endswith("fp8"):
        settings |= {
            "activation_scheme": "dynamic",
            "weight_block_size": [16, 16] if "qwen" in name else None,
        }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def stock_model(folder):
    """In fp32, by stock transformers, with no weight left over or missing."""
    import torch
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    getattr(config, "quantization_config", {})["dequantize"] = True
    model, report = stock_class(folder).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()
