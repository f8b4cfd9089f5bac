"""What a training needs of the model that it started from, so that it notices when that was replaced."""

from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.config.objective import PREFERENCES, Objective
from mixtune.config.training import Adapter, Model
from mixtune.data.builder.identity import hash_file
from mixtune.errors import UserError
from mixtune.models import locate
from mixtune.runs.folder import RunFolder


def identify(model: Model, adapter: Adapter, objective: Objective, cache_dir: str) -> dict[str, Any]:
    """The commit of `model.name` if it is on the hub, and a hash for each file that is read again later."""
    found = locate.locate(model.name, model.revision, "model.name")
    # A checkpoint of full tuning holds every weight, so only LoRA and references go back to the base's.
    frozen = (adapter.kind == "lora" or objective.kind in PREFERENCES) and model.init == "pretrained"
    hashes = {}
    for part, name, commit in (
        ("", found.weights, found.commit),
        ("adapter/", found.adapter, found.revision),
    ):
        if name and commit:
            hashes[f"{part}commit"] = commit
        elif name:
            for path in locate.model_files(Path(name)):
                is_config = path.name in ("config.json", "adapter_config.json")
                if is_config or (frozen and path.suffix in (".safetensors", ".bin")):
                    hashes[part + path.name] = hash_file(str(path), cache_dir)
    return {"revision": found.revision, "hashes": hashes}


def check(model: Model, adapter: Adapter, objective: Objective, cache_dir: str, folder: RunFolder) -> None:
    """Refuse a base other than the one in the run's record. The first release recorded none."""
    recorded = files.read_json(folder.training_file).get("base")
    if recorded is None:
        return
    then, now = recorded["hashes"], identify(model, adapter, objective, cache_dir)["hashes"]
    if changed := sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name)):
        raise UserError(
            f"{folder.path} holds a training that this command would alter:\n  model.name: the base model "
            f"{model.name} has changed since the training started ({', '.join(changed[:5])})\n"
            "Put the earlier files back to continue it, or start a new run in another hydra.run.dir."
        )
