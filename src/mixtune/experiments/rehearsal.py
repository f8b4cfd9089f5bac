"""Check and preview a pipeline's stages, most of which take a model or a file that is not there yet."""

import dataclasses
import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from mixtune import console, tasks
from mixtune.config.inference import Inference
from mixtune.config.schema import Config
from mixtune.config.training import is_gguf
from mixtune.data.prepare import Tokenized, Versions
from mixtune.experiments import stages
from mixtune.experiments.stages import Stage
from mixtune.runs.folder import RunFolder
from mixtune.tasks import benchmark, export, infer, job, prepare, train


def _stand_in(stage: Stage, pending: Collection[Stage]) -> tuple[Config, list[str]]:
    """Its config without what `pending` stages are yet to write, and the sources that it lacks so."""
    config = stage.config
    places = [json.dumps(str(other.folder.path))[:-1] for other in stage.after if other in pending]

    def waits(value: Any) -> bool:
        text = json.dumps(dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value)  # type: ignore[arg-type]
        return any(f"{place}{end}" in text for place in places for end in '/"')

    model = stages.first_model(stage) if stage.start in pending else config.model
    later = [name for name, source in config.mixture.sources.items() if waits(source)]
    sources = {name: source for name, source in config.mixture.sources.items() if name not in later}
    inference, exported = config.inference, config.export
    if waits(inference.model):
        if is_gguf(inference.model):
            inference.implementation("target").check(inference, model, False)
        inference = dataclasses.replace(inference, model=None)
    if waits(inference):
        inference = Inference.of("none")
    stand_in = dataclasses.replace(
        config,
        model=model,
        mixture=dataclasses.replace(config.mixture, sources=sources),
        inference=inference,
        export=dataclasses.replace(exported, model=model.name) if waits(exported) else exported,
        train=dataclasses.replace(config.train, extend=None) if waits(config.train) else config.train,
    )
    return stand_in, later


@contextmanager
def _scratch() -> Iterator[RunFolder]:
    with tempfile.TemporaryDirectory(prefix="mixtune-") as path:
        yield RunFolder(path)


def check(stage: Stage, pending: Collection[Stage]) -> None:
    """Refuse all that can be known to fail. It reads and tokenizes the data, which the stage then finds."""
    config, later = _stand_in(stage, pending)
    has_its_records = config.inference.is_on == stage.config.inference.is_on  # Else a stage is to write them.
    with _scratch() as folder:
        if config.only_scores and stage.start and stage.start in pending and not config.inference.server_url:
            # As for a run, whose model is scored once it is trained.
            config = dataclasses.replace(config, task="run", objective=stage.start.config.objective)
            if stage.config.task == "benchmark":
                benchmark.check(config, folder)
            elif has_its_records:
                infer.job(config, folder).check()
        elif config.only_scores:
            if has_its_records:
                job.check(config, folder)
        elif config.task in (*tasks.JOBS, "search"):
            _check_training(config, later, folder)
        elif config.task == "export":
            export.rehearse(config)
        elif config.task in ("audit", "chat") and not later:
            tasks.module(config.task).check(config)


def _check_training(config: Config, later: list[str], folder: RunFolder) -> None:
    if not later:
        if config.task == "search":
            tasks.module("search").check(config)
        job.check(config, folder)
        prepare.make(config, Versions())
        return
    train.check_model(config)
    train.check(config, folder)
    if job.scores(config):
        infer.job(config, folder).check()
    if config.mixture.sources:
        Tokenized(config, Versions()).lengths()


def preview(stage: Stage, pending: Collection[Stage], task: str, command: list[str]) -> None:
    """`task` is plan or prepare."""
    config, later = _stand_in(stage, pending)
    start = f"the model of '{stage.start.name}'" if stage.start else config.model.name
    console.say(f"\n== {stage.name}: task={config.task}, from {stage.config.inference.model or start}")
    if later:
        names = ", ".join(map(repr, later))
        console.say(f"It is planned when its turn comes, as an earlier stage writes what {names} needs.")
    elif config.task in ("run", "train", "search", "plan", "prepare"):
        with _scratch() as scratch:
            # A folder that holds work keeps the plan of that work.
            is_taken = stage.folder.holds_run() or stage.folder.summary().get("kind")
            job.run(dataclasses.replace(config, task=task), scratch if is_taken else stage.folder, command)
