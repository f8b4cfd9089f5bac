"""Make a folder that transformers 5 saved mean the same to transformers 4, which many servers still run.

Version 4 ignores the keys that it does not know, so it would load such a model with default values.
"""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange

from mixtune import files
from mixtune.data.tokenizer.description import VERBATIM

# Per model type, version 4's names for what version 5 calls otherwise.
_OLD_NAMES = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gpt_neox_japanese": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
}
# These refuse any field of rope_scaling but its type and factors.
_FEWEST_FIELDS = ("phi3", "phi4_multimodal", "olmo", "olmo2")


def name_as(model: Any, names: Collection[str]) -> None:
    """Save the tensors under a checkpoint's `names` or, if there are none, under version 4's.

    By itself transformers renames only what loading renamed, which leaves out a head that was tied then.
    """
    known = [
        conversion
        for conversion in get_model_conversion_mapping(model, add_legacy=False)
        # The other prefixes only let a model be loaded out of a larger one's checkpoint.
        if not isinstance(conversion, PrefixChange) or conversion.prefix_to_remove == "vision_model"
    ]
    used, left = [], {re.sub(r"_(blocks|scales|scale_inv)$", "", name) for name in names}
    for conversion in known:
        renamed = [conversion.rename_source_key(name) for name in sorted(left)]
        used.append(any(pattern for _, pattern in renamed))
        left |= {name for name, _ in renamed}  # A later one may rename it further.
    in_head = ["lm_head" in str(conversion.source_patterns) and any(used) for conversion in known]
    model._weight_conversions = [
        rule for at, rule in enumerate(known) if not names or used[at] or in_head[at]
    ]


def rewrite_config(folder: Path, architecture: Any) -> None:
    """Add version 4's keys to config.json, which was saved from `architecture`."""
    # Version 5 wraps infinity in an object.
    stored = json.loads(
        (folder / "config.json").read_bytes(),
        object_hook=lambda value: float(value["__float__"]) if "__float__" in value else value,
    )
    _add_old_keys(stored, architecture)
    files.write_json(folder / "config.json", dict(sorted(stored.items())))


def _add_old_keys(stored: dict[str, Any], architecture: Any) -> None:
    for name in architecture.sub_configs:
        if isinstance(stored.get(name), dict):
            _add_old_keys(stored[name], getattr(architecture, name))
    if "dtype" in stored:
        stored["torch_dtype"] = stored["dtype"]
    # An alias is often the name that version 4 stored, as num_experts is for num_local_experts.
    for alias, name in architecture.attribute_map.items():
        if "expert" in alias and name in stored:
            stored.setdefault(alias, stored[name])
    if "scale_decoder_outputs" in stored:  # For version 4's T5, this one key says both.
        stored["tie_word_embeddings"] = stored["scale_decoder_outputs"]
    if architecture.model_type in ("gemma3_text", "cohere2"):
        layer_types = [*stored["layer_types"], "full_attention"]
        stored["sliding_window_pattern"] = layer_types.index("full_attention") + 1
    if rope := stored.get("rope_parameters"):
        stored |= _old_rope(rope, stored)
    for name, old in _OLD_NAMES.get(architecture.model_type, {}).items():
        if name in stored:
            stored[old] = stored[name]


def _old_rope(rope: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    if "rope_theta" not in rope:  # One set for each kind of layer.
        if not (stored.get("model_type", "").startswith("gemma3") and rope.get("sliding_attention")):
            return {}  # The other such models are newer than version 4.51, and name them in many ways.
        local = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
        return _old_rope(rope["full_attention"], stored) | local
    scaling = dict(rope)
    keys: list[str] = ["rope_theta", "partial_rotary_factor"]
    old = {name: scaling.pop(name) for name in keys if name in scaling}
    if scaling.keys() <= {"rope_type", "type"} and scaling.get("rope_type", "default") == "default":
        return old
    scaling["type"] = scaling["rope_type"]
    if stored.get("model_type") in _FEWEST_FIELDS:
        del scaling["rope_type"]
        scaling.pop("original_max_position_embeddings", None)
    return old | {"rope_scaling": scaling}


def rewrite_tokenizer(folder: Path, tokenizer: Any) -> None:
    """Rewrite tokenizer_config.json, which was saved from the transformers tokenizer `tokenizer`."""
    stored = files.read_json(folder / "tokenizer_config.json")
    if isinstance(stored.get("extra_special_tokens"), list):
        stored["additional_special_tokens"] = stored.pop("extra_special_tokens")
    if named := stored.pop("model_specific_special_tokens", None):
        stored["extra_special_tokens"] = named
    needs_own_class = "auto_map" in stored or hasattr(tokenizer, "tgt_lang")
    if (folder / "tokenizer.json").exists() and not needs_own_class:
        # This class loads tokenizer.json unchanged. A model's class rebuilds parts, differently by version.
        stored["tokenizer_class"] = "PreTrainedTokenizerFast"
        stored[VERBATIM] = True
        stored["model_input_names"] = tokenizer.model_input_names
        first = files.read_json(folder / "tokenizer.json")["pre_tokenizer"] or {}
        stored["add_prefix_space"] = first.get("add_prefix_space", stored.get("add_prefix_space"))
    stored |= {key: getattr(tokenizer, key) for key in ("src_lang", "tgt_lang") if hasattr(tokenizer, key)}
    if (others := folder / "additional_chat_templates").is_dir():
        templates = {path.stem: path for path in others.glob("*.jinja")}
        templates["default"] = folder / "chat_template.jinja"
        stored["chat_template"] = [
            {"name": name, "template": path.read_text("utf-8")} for name, path in sorted(templates.items())
        ]
        # Version 4 would read the one file, and no other template.
        templates["default"].unlink()
        shutil.rmtree(others)
    files.write_json(folder / "tokenizer_config.json", dict(sorted(stored.items())))
