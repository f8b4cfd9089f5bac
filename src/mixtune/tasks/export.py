"""`task=export`: write a model in the form that a server takes, and push it."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path

from mixtune import console, files
from mixtune.config.schema import Config
from mixtune.config.training import Model
from mixtune.errors import UserError
from mixtune.export import place
from mixtune.imports import require_extra
from mixtune.launch import local
from mixtune.models import locate
from mixtune.runs import base
from mixtune.runs.folder import RunFolder, trainer_of
from mixtune.tasks import preload, snapshots

_CONVERT = "mixtune.export.convert"
_KEY = "export.model"


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    export = config.export
    if export.format == "gguf":
        require_extra("gguf", "export.format=gguf")
    local.preload([_CONVERT, preload.TRANSFORMERS])
    with folder.claim(), ExitStack() as stack:
        step = snapshots.step_of(export.model)
        name = export.model if export.model and step else _model_of(export.model or str(folder.path))
        trainer = snapshots.run_of(name, folder, _KEY)[0] if step else trainer_of(name)
        stem = f"step-{step:06d}" if step else "model"
        default = f"{stem}-{export.dtype}{'.gguf' if export.format == 'gguf' else ''}"
        path = Path(export.path or folder.path / "export" / default)
        files.remove_leftovers(folder.path / "export")
        files.remove_leftovers(path.parent, path.name)
        place.check_free(path, Path(name))
        base.check_adapter(name, config.cache_dir)
        if export.hub:
            from mixtune.export import hub

            hub.check(export.hub, export.private)
        if step:
            name = str(stack.enter_context(snapshots.as_model(name, folder, _KEY))[0])
        locate.locate(name, None, _KEY)
        model = _settings(config.model, name, trainer, folder)
        job = place.ExportJob(export, model, path, trainer.path if trainer else None, step)
        error = local.run_ranks(f"{_CONVERT}:main", job, use_gpus=False)
        size = sum(file.stat().st_size for file in place.contents(path).values())
        console.say(
            f"Exported {path} ({size / 2**20:,.0f} MB), within {error:.1g} nats a token of the model."
        )
        if Path(name, "heads").is_dir():
            console.notice("that is the first head. For another, set export.model to its folder in heads/.")
        if export.format == "gguf":
            console.say(f"For Ollama: ollama create NAME -f {place.beside(path)[place.MODELFILE]}")
        if export.hub:
            address = hub.push(export.hub, export.private, place.contents(path))
            console.say(f"Pushed to {address}")


def _model_of(name: str) -> str:
    """A run stands for its model/."""
    run = RunFolder(name)
    if run.model.is_dir() and not Path(name, "config.json").exists():
        return str(run.model)
    if run.training_file.exists():
        raise UserError(f"the training in {name} has not finished. Set {_KEY} to one of its checkpoints/.")
    if (run.path / ".lock").exists():
        raise UserError(f"{name} holds no trained model. Set hydra.run.dir to a run, or set {_KEY}.")
    return name


def _settings(given: Model, name: str, trainer: RunFolder | None, folder: RunFolder) -> Model:
    """The model brings its tokenizer and template. Only the code that loads them is taken from a config."""
    trained = folder.training_config() if trainer and trainer.path == folder.path else None
    code = trained.model if trained else given
    tokenizer = dataclasses.replace(code.tokenizer, name=None)
    return Model(name, trust_remote_code=code.trust_remote_code, tokenizer=tokenizer)
