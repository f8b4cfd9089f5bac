"""Record the base model's identity, so that a run notices when it was replaced."""

import dataclasses
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.config.schema import Config
from mixtune.config.training import Model
from mixtune.data.builder.identity import hash_file
from mixtune.errors import Altered, UserError
from mixtune.models import locate
from mixtune.runs.folder import RunFolder, trainer_of

_WEIGHTS = (".safetensors", ".bin")


def identify(config: Config) -> dict[str, Any]:
    """The commit of `model.name` if it is on the hub, and a hash for each file that is read again later."""
    model, cache_dir = config.model, config.cache_dir
    info = locate.locate(model.name, model.revision, "model.name")
    # A checkpoint of full tuning holds every weight but a tower's. LoRA and references go back to the base's.
    is_needed = config.adapter.kind == "lora" or config.caches_initial_outputs or info.has_towers
    is_needed = is_needed or config.objective.keeps_initial_model
    return {
        "revision": info.revision,
        "hashes": _hashes(info, is_needed and model.init == "pretrained", cache_dir),
    }


def _hashes(info: locate.ModelInfo, with_weights: bool, cache_dir: str) -> dict[str, str]:
    hashes = {}
    parts = [("", info.weights, info.commit), ("adapter/", info.adapter, info.revision)]
    for part, name, commit in parts:
        if name and commit:
            hashes[f"{part}commit"] = commit
        elif name:
            for path in locate.model_files(Path(name)):
                is_config = path.name in ("config.json", "adapter_config.json")
                if is_config or (with_weights and path.name.endswith(_WEIGHTS)):
                    hashes[part + path.name] = hash_file(str(path), cache_dir)
    return hashes


def _changed(then: dict[str, str], info: locate.ModelInfo, cache_dir: str) -> list[str]:
    now = _hashes(info, any(name.endswith(_WEIGHTS) for name in then), cache_dir)
    return sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))


def check(model: Model, cache_dir: str, folder: RunFolder) -> None:
    """Refuse a base other than the one in the run's record. The first release recorded none."""
    recorded = files.read_json(folder.training_file).get("base")
    if recorded is None:
        return
    info = locate.locate(model.name, model.revision, "model.name")
    if changed := _changed(recorded["hashes"], info, cache_dir):
        names = ", ".join(changed[:5])
        raise Altered(
            f"{folder.path} holds a training",
            [f"model.name: the base model {model.name} has changed since the training started ({names})"],
            "Put the earlier files back, or start a new run in another hydra.run.dir.",
        )


def check_adapter(name: str | None, cache_dir: str) -> None:
    """If `name` is a run's adapter/, refuse a base other than the one that it was trained on."""
    if not (name and (run := trainer_of(name)) and Path(name).name == run.adapter.name):
        return
    recorded = files.read_json(run.training_file).get("base", {}).get("hashes", {})
    then = {file: digest for file, digest in recorded.items() if "/" not in file}
    info = dataclasses.replace(locate.locate(name, None, "the adapter"), adapter=None)
    # A base with new weights lies in the run, and a copy of a hub model has no commit to compare.
    is_comparable = then and not (run.path / "base").exists() and ("commit" in then) == bool(info.commit)
    if is_comparable and (changed := _changed(then, info, cache_dir)):
        raise UserError(
            f"the base model of {name}, {info.weights}, has changed since the adapter was trained "
            f"({', '.join(changed[:5])}). Put the earlier files back, or use the merged model, {run.model}."
        )
