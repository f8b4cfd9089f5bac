"""Turn a checkpoint into a model folder, so that it can be scored or exported."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mixtune import console
from mixtune.config.objective import Format
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.launch import local
from mixtune.runs import base, continuing
from mixtune.runs.folder import RunFolder


def step_of(name: str | None) -> int | None:
    """If `name` is the folder or URL of a checkpoint."""
    if name is None or not (match := re.search(r"/step-(\d{6,})/?$", name)):
        return None
    is_hub_id = name.count("/") == 1 and not Path(name).parent.is_dir()
    files = ("config.json", "adapter_config.json", "summary.json")
    is_other = any(Path(name, file).exists() for file in files)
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


def _needs_data(config: Config, run: RunFolder) -> bool:
    """The first two releases did not store a classifier's classes."""
    return config.objective.examples is Format.CLASSES and not continuing.noted(run, "heads")


def _names_code(config: Config, run: RunFolder) -> bool:
    sources = config.mixture.sources.values() if _needs_data(config, run) else ()
    has_code = any(source._target_ or source.transform for source in sources)
    return bool(config.model.trust_remote_code or config.model.tokenizer._target_ or has_code)


@contextmanager
def as_model(checkpoint: str, folder: RunFolder, key: str) -> Iterator[tuple[Path, Config]]:
    """A model folder that lasts for the block, and the config that trained it."""
    run, config = run_of(checkpoint, folder, key)
    if run.path != folder.path and _names_code(config, run):
        raise UserError(
            f"{key}: reading {checkpoint} takes code that its run names, and mixtune runs only code that you "
            f"ask for. If you trust that run, set hydra.run.dir={run.path}."
        )
    with tempfile.TemporaryDirectory(".partial", ".snapshot.", folder.path) as scratch:
        console.notice(f"reading {checkpoint}")
        model = Path(scratch, f"step-{step_of(checkpoint):06d}")
        job = _Job(config, run.path, checkpoint.rstrip("/"), model)
        local.run_ranks(f"{__name__}:_write", job, use_gpus=False)
        yield model, config


@dataclasses.dataclass
class _Job:
    config: Config
    run: Path
    checkpoint: str
    model: Path


def _write(job: _Job) -> None:
    from mixtune.data.builder.identity import identify_tokenizer
    from mixtune.data.labels import Head
    from mixtune.data.tokenizer import load_tokenizer
    from mixtune.export import hf
    from mixtune.imports import hide_deepspeed
    from mixtune.models import load
    from mixtune.training.checkpoints import reading

    hide_deepspeed()
    config, run = job.config, RunFolder(job.run)
    weights = reading.weights(job.checkpoint)
    sources = continuing.unchanged_sources(config, run) if _needs_data(config, run) else None
    spec = load.Spec.of(config, sources)
    if heads := continuing.noted(run, "heads"):
        spec = dataclasses.replace(spec, heads=tuple(Head(**head) for head in heads))
    base.check(config.model, config.cache_dir, run)
    _, identity = identify_tokenizer(config.model, config.cache_dir)
    if continuing.noted(run, "tokenizer") not in (None, identity):
        raise UserError(
            f"the tokenizer or the chat template that {run.path} was trained with has changed since. Put the "
            "earlier files back to read its checkpoints."
        )
    tokenizer = load_tokenizer(config.model)
    model = load.build(spec, tokenizer.vocab_size)
    trained = hf.Trained(load.embeddings_of(model, spec, tokenizer), weights, hf.buffers_of(model))
    del model
    hf.export(spec, run, tokenizer, trained, config.cache_dir, preview=job.model)
