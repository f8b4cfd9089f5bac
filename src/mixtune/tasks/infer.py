"""`task=infer`, and the last stage of `task=run`: score a model on `inference.data`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from mixtune.config.chosen import Choice, Choices
from mixtune.config.objective import ModelClass
from mixtune.config.schema import Config
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.errors import UserError
from mixtune.inference.entries import Part
from mixtune.inference.job import Job
from mixtune.models import locate
from mixtune.runs import continuing, lineage, seen
from mixtune.runs.folder import RunFolder
from mixtune.tasks import snapshots


def job(config: Config, folder: RunFolder, checkpoint: str | None = None) -> Job:
    trains, objective = config.task == "run", config.objective
    part = Part.REPORTED if _chose_the_step(config, folder) else Part.ALL
    whose = training(config, folder, checkpoint)
    return Job(
        config.inference, config.model, config.seed, folder, trains, objective, checkpoint, part, whose
    )


def training(config: Config, folder: RunFolder, checkpoint: str | None = None) -> seen.Training | None:
    """That of the model to score, if mixtune trained it."""
    asked, name = config.model, config.inference.model
    if checkpoint:
        run: RunFolder | None = snapshots.run_of(checkpoint, folder, "inference.model")[0]
    elif name is None and (not config.only_scores or folder.training_file.exists()):
        run = folder
    else:
        run = lineage.run_of(name or config.model.name)
    if run and run.path == folder.path and config.only_scores and (trained := folder.training_config()):
        asked = trained.model
    return seen.Training(run.path, asked, config.cache_dir) if run else None


def _chose_the_step(config: Config, folder: RunFolder) -> bool:
    """Whether half of the records to score are used to select this folder's best step or its shares."""
    if config.inference.model:
        return False
    trained = config if config.task == "run" else folder.training_config()
    if not trained or (folder.training_file.exists() and continuing.has_fixed_defaults(trained, folder)):
        return False
    by_scores = trained.train.tracks_best_step and not trained.train.select_by.startswith("eval/")
    decided = continuing.decided(folder)  # An earlier release's pilot never aimed at a score.
    by_scores |= trained.selects_by_scores and (not decided or decided["format_version"] > 1)
    return by_scores and trained.inference.data == config.inference.data


def choose(config: Config, folder: RunFolder, longest_reply: int) -> Choices:
    """The settings of the inference that follows a training."""
    inference, choices = config.inference, {}
    follows = config.task in ("run", "plan") or config.train.score_every
    if not follows or not inference.is_on or inference.data.location is None or inference.model:
        return {}
    model = continuing.pinned(config, folder).model
    if inference.baseline is None and config.task != "train":
        reason = why_no_baseline(config)
        if not reason and not inference.is_local:
            reason = f"inference={inference.kind} costs money"
        if not reason and not inference.is_scored:
            reason = "the records have no label"
        why = reason or "the score before training, to compare with"
        choices["inference.baseline"] = Choice(not reason, why)
    scoring = job(config, folder)
    generates = not inference.choices and config.objective.model.generates
    if scoring.inference.max_new_tokens is None and generates:
        info = locate.locate(model.name, model.revision, "model.name")
        tokenizer, _ = identify_tokenizer(model, config.cache_dir)
        choices["inference.max_new_tokens"] = scoring.planned_length(info, tokenizer, longest_reply)
    elif inference.max_new_tokens is None and generates:
        choices["inference.max_new_tokens"] = Choice(scoring.inference.max_new_tokens, "as its outputs had")
    return choices


def why_no_baseline(config: Config) -> str | None:
    model = config.model
    if model.init == "random":
        return "model.init=random leaves no model to score first"
    is_classifier = config.objective.model is ModelClass.CLASSIFIER
    if is_classifier and not locate.locate(model.name, model.revision, "model.name").classes:
        return f"{model.name} is no classifier before it is trained"
    return None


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
