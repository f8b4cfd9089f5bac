"""`task=chat`: talk to the model that `task=infer` would score. It writes nothing."""

import dataclasses
import sys
from contextlib import ExitStack
from typing import Any

from mixtune import console
from mixtune.config.inference import Inference
from mixtune.config.schema import Config
from mixtune.config.sources import parse_template
from mixtune.config.tasks import Chat
from mixtune.config.training import Model, model_in
from mixtune.errors import UserError
from mixtune.imports import hide_deepspeed
from mixtune.inference import conversation, speakers
from mixtune.inference.job import Job
from mixtune.models.locate import ModelInfo
from mixtune.runs import base, continuing, lineage
from mixtune.runs.folder import RunFolder
from mixtune.tasks import infer

_READ = ("model", "max_new_tokens", "temperature", "top_p", "stop", "precision", "max_length")


def check(config: Config) -> None:
    if not config.inference.is_local or config.inference.asks_for_vllm:
        raise UserError("task=chat runs the model here, on the native engine. Use inference=local.")
    if sys.stdin is None:
        raise UserError("task=chat reads a terminal or a pipe. Run it as the mixtune command.")


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    check(config)
    hide_deepspeed()
    inference = Inference.of(**{name: getattr(config.inference, name) for name in _READ})
    if not inference.model and "pipeline" in folder.summary():
        inference.model = model_in(str(folder.path), "hydra.run.dir")
    config = dataclasses.replace(config, task="infer", inference=inference)
    base.check_adapter(inference.model or config.model.name, config.cache_dir)
    with ExitStack() as stack:
        config, checkpoint = stack.enter_context(infer.readable(config, folder))
        model, info = _found(config.inference, config.model, folder)
        training = infer.training(config, folder, checkpoint)
        trainer = RunFolder(training.folder) if training else None
        if trained := trainer and trainer.training_config():
            variables = trained.model.exported(model).chat_template_args
            model = dataclasses.replace(model, chat_template_args=variables)
        models = {"model": (model, info)}
        if config.chat.compare:
            models["base"] = _base(config, model, info, trainer, folder)
        chat = _as_trained(config.chat, trained) if trained else config.chat
        console.notice(f"talking to {checkpoint or info.name}")
        opened = {
            name: stack.enter_context(speakers.opened(config.inference, *each, config.seed))
            for name, each in models.items()
        }
        conversation.hold(opened, chat, inference.stop)


def _found(inference: Inference, model: Model, folder: RunFolder) -> tuple[Model, ModelInfo]:
    # Under a name of its own, as an earlier inference's settings are not meant.
    model, info = Job(dataclasses.replace(inference, name=".chat"), model, 0, folder).choose_model(None)
    assert info
    return model, info


def _base(
    config: Config, model: Model, info: ModelInfo, trainer: RunFolder | None, folder: RunFolder
) -> tuple[Model, ModelInfo]:
    if trainer:
        first = lineage.through(trainer)[0]
        if first["init"] == "random":
            raise UserError("chat.compare has no base model to show, as this one began from random weights.")
        began = (run := lineage.find(first, trainer)) and run.training_config()
        name, revision = first["model"], run and began and continuing.pinned(began, run).model.revision
    elif info.adapter:
        name, revision = info.weights, info.commit
    else:
        raise UserError(f"chat.compare needs a run or an adapter, and the base of {info.name} is not known.")
    model = dataclasses.replace(model, name=name, revision=revision or None)
    return _found(dataclasses.replace(config.inference, model=name), model, folder)


def _as_trained(chat: Chat, trained: Config) -> Chat:
    """With the system message and the prompt's template that all of the training's sources have."""
    sources, shared = trained.mixture.trained.values(), dict[str, Any]()
    systems, prompts = {x.system for x in sources}, {x.prompt for x in sources}
    if chat.system is None and not chat.raw and len(systems) == 1 and (system := systems.pop()):
        text, *fields = parse_template(system, "system")
        shared |= {} if fields else {"system": text}
    if chat.prompt is None and len(prompts) == 1 and (prompt := prompts.pop()):
        parts = parse_template(prompt, "prompt")
        shared |= {"prompt": prompt} if len(set(parts[1::2])) == 1 and any(parts[::2]) else {}
    for name, text in shared.items():
        console.notice(f"as in training, chat.{name}={text!r}")
    return dataclasses.replace(chat, **shared)
