"""Load a peft adapter onto its base model, and merge the two without changing what they compute."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

from mixtune.models import wrappers


def beside_text(model: Any, also: Sequence[str] = ()) -> str | None:
    """peft's `exclude_modules` for the towers, and for the modules named in `also`."""
    patterns = [rf"{re.escape(name)}(\..*)?" for name in wrappers.towers(model)] + list(map(re.escape, also))
    return "|".join(patterns) or None


def module_name(model: Any, module: Any) -> str:
    return next(name for name, child in model.named_modules() if child is module)


def rows_needed(model: Any, adapter: str) -> int:
    """How many embeddings the adapter needs its base to have; 0 if it holds none. Added tokens raise it."""
    indices = json.loads(Path(adapter, "adapter_config.json").read_bytes()).get("trainable_token_indices")
    lists = indices.values() if isinstance(indices, dict) else [indices or []]
    rows = [max(ids) + 1 for ids in lists if ids]
    if (file := Path(adapter, "adapter_model.safetensors")).exists():
        layer = module_name(model, model.get_input_embeddings())
        with safetensors.safe_open(file, "pt") as tensors:
            names = [key for key in tensors.offset_keys() if f".{layer}." in key and key.endswith(".weight")]
            rows += [tensors.get_slice(name).get_shape()[0] for name in names]
    return max(rows, default=0)


def settings_for(model: Any, adapter: str) -> tuple[Any, dict[str, str]]:
    """The adapter's config for `model`, and peft's `key_mapping` for its tensors.

    An adapter for a multimodal model may have been made on the class that has its language model alone."""
    from peft import PeftConfig

    settings, file = PeftConfig.from_pretrained(adapter), Path(adapter, "adapter_model.safetensors")
    if not (wrappers.is_wrapper(model.config) and file.exists()):
        return settings, {}
    inner = module_name(model, model.get_decoder())
    with safetensors.safe_open(file, "pt") as tensors:
        has_full_names = any(name != wrappers.text_only_name(name) for name in tensors.offset_keys())
    if has_full_names or inner == wrappers.text_only_name(f"{inner}.")[:-1]:
        return settings, {}
    named = [*model.named_modules(), *model.named_parameters()]
    ours = {wrappers.text_only_name(name): name for name, _ in named}
    for key in ("target_modules", "target_parameters", "modules_to_save", "trainable_token_indices"):
        if isinstance(names := getattr(settings, key, None), dict):
            setattr(settings, key, {ours.get(name, name): value for name, value in names.items()})
        elif isinstance(names, list | set):
            setattr(settings, key, type(names)(ours.get(name, name) for name in names))
    settings.exclude_modules = beside_text(model)
    if inner.startswith("model."):
        return settings, {r"^model\.": f"{inner}."}
    return settings, {"^(?=model|lm_head)": "language_model."}  # Llama 4 wraps a whole causal LM.


def load(model: Any, adapter: str, dropout: float | None = None, read: bool = True) -> Any:
    """Add the adapter in the folder `adapter` to `model` in place. Returns peft's wrapper around it.

    A `dropout` makes it trainable. Without `read`, its weights are not loaded."""
    import peft

    if (rows := rows_needed(model, adapter)) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)
    settings, renamed = settings_for(model, adapter)
    settings.inference_mode = dropout is None
    if dropout is not None:
        settings.lora_dropout = dropout
    if not read:
        settings.init_lora_weights = True  # Other ways read the base's weights.
    wrapper = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(settings.task_type, peft.PeftModel)(model, settings)
    if read:
        trainable = dropout is not None
        report = wrapper.load_adapter(adapter, "default", trainable, "cpu", key_mapping=renamed or None)
        # peft would only warn, and go on with a part of the adapter or with none.
        unused = report.unexpected_keys
        if wrappers.is_wrapper(model.config):
            unused = [name for name in unused if name != wrappers.text_only_name(name)]
        for names, problem in ((report.missing_keys, "lacks"), (unused, "has no place for")):
            if names:
                raise ValueError(
                    f"the adapter does not fit a {type(model).__name__}: it {problem} {names[0]}."
                )
    return wrapper


def merge(wrapper: Any) -> Any:
    """The plain model that computes what `wrapper` does."""
    from peft.tuners.lora import LoraLayer

    model = wrapper.get_base_model()
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    # With tied embeddings, peft would add the update of one layer to the matrix that both share.
    if any(isinstance(end, LoraLayer) for end in ends):
        first, last = (end.get_base_layer() if isinstance(end, LoraLayer) else end for end in ends)
        if last.weight is first.weight:
            last.weight = torch.nn.Parameter(first.weight.detach().clone(), requires_grad=False)
            set_tied(model.config, False)
    model = wrapper.merge_and_unload()
    note_untied(model)
    return model


def set_tied(config: Any, tied: bool) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied


def note_untied(model: Any) -> None:
    """If the head is untied, record that in the config. Some loaders would drop its weights otherwise."""
    head = model.get_output_embeddings()
    if head is None or head.weight is model.get_input_embeddings().weight:
        return
    if model.config.is_encoder_decoder:  # Its config's key also ties the encoder to the decoder.
        for keys in ("all_tied_weights_keys", "_tied_weights_keys"):
            ties = getattr(model, keys).items()
            setattr(model, keys, {name: to for name, to in ties if not name.startswith("lm_head.")})
    elif head.weight.data_ptr() != model.get_input_embeddings().weight.data_ptr():
        set_tied(model.config, False)
        model.all_tied_weights_keys = {}
