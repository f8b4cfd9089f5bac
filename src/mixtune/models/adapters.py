"""Put a peft adapter on its base model, and merge the two without changing what they compute."""

import json
from pathlib import Path
from typing import Any

import safetensors
import torch


def module_name(model: Any, module: Any) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def rows_needed(model: Any, adapter: str) -> int:
    """How many embeddings the adapter needs its base to have; 0 if it holds none. Added tokens raise it."""
    indices = json.loads(Path(adapter, "adapter_config.json").read_bytes()).get("trainable_token_indices")
    lists = indices.values() if isinstance(indices, dict) else [indices or []]
    rows = [max(each) + 1 for each in lists if each]
    if (file := Path(adapter, "adapter_model.safetensors")).exists():
        layer = module_name(model, model.get_input_embeddings())
        with safetensors.safe_open(file, "pt") as tensors:
            whole = [
                name for name in tensors.offset_keys() if f".{layer}." in name and name.endswith(".weight")
            ]
            rows += [tensors.get_slice(name).get_shape()[0] for name in whole]
    return max(rows, default=0)


def load(model: Any, adapter: str, **options: Any) -> Any:
    """Add the adapter in the folder `adapter` to `model` in place. Returns peft's wrapper around it."""
    from peft import PeftModel

    if (rows := rows_needed(model, adapter)) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)
    return PeftModel.from_pretrained(model, adapter, torch_device="cpu", **options)


def merge(wrapper: Any) -> Any:
    """The plain model that computes what `wrapper` does."""
    from peft.tuners.lora import LoraLayer

    model = wrapper.get_base_model()
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    # peft would add the update of one end to the matrix that both ends share.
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
    """If the head has weights of its own, make the config say so. Some loaders would drop them otherwise."""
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
