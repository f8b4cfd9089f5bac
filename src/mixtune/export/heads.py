"""Export a multi-task classifier as one standard model per task. They share the trunk's files."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import safetensors.torch

from mixtune import files
from mixtune.data.labels import Head
from mixtune.export import portable
from mixtune.models import classifier, lazy
from mixtune.models.selftest import SelfTest, logits_of

_HEAD_FILE, _INDEX = "head.safetensors", "model.safetensors.index.json"


def folder_name(head: Head) -> str:
    name = quote(head.name, safe="+")
    return "%2E" + name[1:] if name.startswith(".") else name


def weights_of(model: Any) -> dict[str, Any]:
    """The last layer's, which holds the rows of every head."""
    prefix, layer = classifier.last_layer(model)
    return {f"{prefix}.{name}": value for name, value in layer.named_parameters()}


def save(model: Any, heads: Sequence[Head], folder: Path, ids: list[int]) -> None:
    """Add the first task to the trunk in `folder`, and every task in `heads/`. Self-tests run on `ids`."""
    logits = logits_of(model, ids)
    weights = {name: lazy.read(value) for name, value in weights_of(model).items()}
    if (single := folder / "model.safetensors").exists():  # A loader would take it for the whole model.
        single.rename(folder / "trunk.safetensors")
    located = dict.fromkeys(weights, _HEAD_FILE)
    for file in folder.glob("*.safetensors"):
        with safetensors.safe_open(file, "pt") as tensors:
            located |= dict.fromkeys(tensors.offset_keys(), file.name)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    files.write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": located})
    shared, first = [file for file in folder.iterdir() if file.name != "config.json"], 0
    for head in heads:
        (target := folder / "heads" / folder_name(head)).mkdir(parents=True)
        for file in shared:
            _link(file, target / file.name)
        rows = {name: value[first : first + len(head.classes)].clone() for name, value in weights.items()}
        classifier.name_columns(model.config, head.classes)
        for path in [target, folder] if head is heads[0] else [target]:
            safetensors.torch.save_file(rows, path / _HEAD_FILE, {"format": "pt"})
            SelfTest.of(ids, logits[:, first : first + len(head.classes)]).write(path)
            model.config.save_pretrained(path)
            portable.rewrite_config(path, model.config)
        files.follow_umask(target)
        first += len(head.classes)


def _link(file: Path, target: Path) -> None:
    try:
        os.link(file, target)
    except OSError:  # Some file systems have no links.
        shutil.copyfile(file, target)
