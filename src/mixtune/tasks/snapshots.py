"""Turn a checkpoint into a model folder, so that it can be scored or exported."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mixtune import console
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.launch import local
from mixtune.runs import continuing
from mixtune.runs.folder import RunFolder


def step_of(name: str | None) -> int | None:
    """If `name` is the folder or URL of a checkpoint."""
    if name is None or not (match := re.search(r"/step-(\d{6,})/?$", name)):
        return None
    is_hub_id = name.count("/") == 1 and not Path(name).parent.is_dir()
    is_other = any(
        Path(name, each).exists() for each in ("config.json", "adapter_config.json", "summary.json")
    )
    return None if is_hub_id or is_other else int(match[1])


def run_of(checkpoint: str, folder: RunFolder, key: str) -> tuple[RunFolder, Config]:
    """The run that wrote it: the one around it or, under `train.checkpoint_uri`, the one in `folder`."""
    location = checkpoint.rstrip("/").rpartition("/")[0]
    location = location if "://" in location else os.path.abspath(location)
    for run in (RunFolder(Path(location).parent), folder):
        config = run.training_config()
        if config and location in (str(run.checkpoints), run.checkpoint_location(config.train)):
            return run, continuing.pinned(config, run)
    raise UserError(f"{key}: {checkpoint} lies in no run. Set hydra.run.dir to the run that wrote it.")


def _names_code(config: Config) -> bool:
    sources = config.mixture.sources.values() if config.objective.kind == "classify" else ()
    model = config.model
    return any(
        [
            model.trust_remote_code,
            model.tokenizer._target_,
            *(each._target_ or each.transform for each in sources),
        ]
    )


@contextmanager
def as_model(checkpoint: str, folder: RunFolder, key: str) -> Iterator[tuple[Path, Config]]:
    """A model folder that lasts for the block, and the config that trained it."""
    run, config = run_of(checkpoint, folder, key)
    if run.path != folder.path and _names_code(config):
        raise UserError(
            f"{key}: reading {checkpoint} takes code that its run names, and mixtune runs only code that you "
            f"ask for. If you trust that run, set hydra.run.dir={run.path}."
        )
    for leftover in folder.path.glob(".snapshot.*.partial"):  # Of a command that was killed.
        shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(".partial", ".snapshot.", folder.path) as scratch:
        console.say(f"Reading {checkpoint}")
        model = Path(scratch, f"step-{step_of(checkpoint):06d}")
        payload = {"config": config.to_dict(), "run": str(run.path), "checkpoint": checkpoint.rstrip("/")}
        local.run_ranks(f"{__name__}:_write", payload | {"model": str(model)}, use_gpus=False)
        yield model, config


def _write(payload: dict[str, Any]) -> None:
    from mixtune.data.prepare import prepare
    from mixtune.data.tokenizer import load_tokenizer
    from mixtune.export import hf
    from mixtune.imports import hide_deepspeed
    from mixtune.models import load
    from mixtune.training.checkpoints import reading

    hide_deepspeed()
    config, run = Config.from_dict(payload["config"]), RunFolder(payload["run"])
    weights = reading.weights(payload["checkpoint"])
    classifies = config.objective.kind == "classify"
    spec = load.Spec.of(config, prepare(config, continuing.versions(config, run)) if classifies else None)
    tokenizer = load_tokenizer(config.model)
    model = load.build(spec, tokenizer.vocab_size)
    trained = hf.Trained(load.embeddings_of(model, spec, tokenizer), weights, hf.buffers_of(model))
    del model
    hf.export(spec, run, tokenizer, trained, config.cache_dir, preview=Path(payload["model"]))
