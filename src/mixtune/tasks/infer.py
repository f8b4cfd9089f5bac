"""`task=infer`, and the last stage of `task=run`: score a model on `inference.data`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.inference.job import Job
from mixtune.runs.folder import RunFolder
from mixtune.tasks import snapshots


def job(config: Config, folder: RunFolder, checkpoint: str | None = None) -> Job:
    trains = config.task == "run"
    return Job(config.inference, config.model, config.seed, folder, trains, config.objective.kind, checkpoint)


@contextmanager
def readable(config: Config, folder: RunFolder) -> Iterator[tuple[Config, str | None]]:
    """`config`, with a model in the place of any checkpoint in `inference.model`, and that checkpoint."""
    checkpoint = config.inference.model
    if checkpoint is None or snapshots.step_of(checkpoint) is None:
        yield config, None
        return
    if not config.only_scores:
        raise UserError(
            "inference.model names a checkpoint, which only task=infer and task=benchmark can score."
        )
    with snapshots.as_model(checkpoint, folder, "inference.model") as (path, trained):
        model = trained.model.exported(config.model)
        inference = dataclasses.replace(config.inference, model=str(path))
        yield dataclasses.replace(config, model=model, inference=inference), checkpoint
