"""`save_pretrained` for a model that is never in memory as a whole."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from mixtune import files
from mixtune.models import lazy, tensor_files

_SHARD_SIZE = "4GB"  # A loader maps a whole file at once.


def save(model: Any, folder: Path, without: Collection[str] = ()) -> None:
    model.save_pretrained(folder, state_dict={}, save_original_format=False)
    left_out = {*without, *(model._keys_to_ignore_on_save or ())}
    state = {name: lazy.defer(value) for name, value in _untied(model).items() if name not in left_out}
    state = revert_weight_conversion(model, state)
    split = split_state_dict_into_shards_factory(
        state,
        get_storage_size=lambda value: value.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_SIZE,
    )
    for name, keys in split.filename_to_tensors.items():
        with (folder / name).open("wb") as file:
            file.writelines(tensor_files.content({key: state[key] for key in keys}))
    if split.is_sharded:
        sizes = {"total_parameters": model.num_parameters(), **split.metadata}
        index = {"metadata": sizes, "weight_map": split.tensor_to_filename}
        files.write_json(folder / SAFE_WEIGHTS_INDEX_NAME, index)


def _untied(model: Any) -> dict[str, torch.Tensor]:
    """Each tensor once, under the name from which a loader ties the others."""
    state, kept = model.state_dict(keep_vars=True), dict[int, str]()
    for name in sorted(state, key=lambda name: name in model.all_tied_weights_keys):
        kept.setdefault(id(state[name]), name)
    return {name: value for name, value in state.items() if kept[id(value)] == name}
