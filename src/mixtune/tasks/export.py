"""`task=export`: write a model in the form that a server takes, and push it."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path

from mixtune import console, files
from mixtune.config.schema import Config
from mixtune.config.tasks import QUANTIZED, Export
from mixtune.config.training import Model, model_in
from mixtune.errors import UserError
from mixtune.export import place
from mixtune.imports import require_extra
from mixtune.launch import local
from mixtune.models import llama_cpp, locate
from mixtune.runs import base, lineage
from mixtune.runs.folder import RunFolder
from mixtune.tasks import preload, snapshots

_CONVERT = "mixtune.export.convert"
_KEY = "export.model"


def _check(export: Export) -> None:
    if export.format == "gguf":
        require_extra("gguf", "export.format=gguf")
    for program in (llama_cpp.QUANTIZE, llama_cpp.SERVER) if export.dtype in QUANTIZED else ():
        llama_cpp.require(program, f"export.dtype={export.dtype}")
    if export.hub:
        from mixtune.export import hub

        hub.check(export.hub, export.private)


def rehearse(config: Config) -> None:
    """Refuse now what would be refused once there is a model, of the kind of `export.model`."""
    export = config.export
    _check(export)
    if export.path:
        place.check_free(Path(export.path), Path(str(export.model)))
    if not snapshots.step_of(export.model):
        name = locate.locate(str(export.model), None, _KEY).name
        if export.format == "gguf":
            model = config.model if name == config.model.name else _settings(config.model, name, None)
            job = place.ExportJob(export, model, Path(), None, None)
            local.run_ranks(f"{_CONVERT}:rehearse", job, use_gpus=False)


def path(config: Config, folder: RunFolder) -> Path:
    return place.path_of(config.export, folder.path, snapshots.step_of(config.export.model))


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    export, written = config.export, path(config, folder)
    local.preload([_CONVERT, preload.TRANSFORMERS])
    with folder.claim(), ExitStack() as stack:
        step = snapshots.step_of(export.model)
        name = export.model if export.model and step else _model_of(export.model or str(folder.path))
        trainer = snapshots.run_of(name, folder, _KEY)[0] if step else lineage.run_of(name)
        files.remove_leftovers(folder.path / "export")
        files.remove_leftovers(written.parent, written.name)
        place.check_free(written, Path(name))
        base.check_adapter(name, config.cache_dir)
        _check(export)
        if step:
            name = str(stack.enter_context(snapshots.as_model(name, folder, _KEY))[0])
        locate.locate(name, None, _KEY)
        is_own = trainer and trainer.path == folder.path
        model = _settings(config.model, name, folder.training_config() if is_own else None)
        job = place.ExportJob(export, model, written, trainer.path if trainer else None, step)
        error = local.run_ranks(f"{_CONVERT}:main", job, use_gpus=False)
        if written.parent == folder.path / "export":
            lineage.note_origin(written, job.run)
        size = sum(file.stat().st_size for file in place.contents(written).values())
        console.say(
            f"Exported {written} ({size / 2**20:,.0f} MB), within {error:.1g} nats a token of the model."
        )
        if Path(name, "heads").is_dir():
            console.notice("that is the first head. For another, set export.model to its folder in heads/.")
        if export.format == "gguf":
            console.say(f"For Ollama: ollama create NAME -f {place.beside(written)[place.MODELFILE]}")
        if export.hub:
            from mixtune.export import hub

            address = hub.push(export.hub, export.private, place.contents(written))
            console.say(f"Pushed to {address}")


def _model_of(name: str) -> str:
    """A run stands for its model/."""
    run = RunFolder(name)
    if run.model.is_dir() and not Path(name, "config.json").exists():
        return str(run.model)
    if run.summary_file.exists() and files.read_json(run.summary_file).get("last_training"):
        return model_in(name, _KEY)
    if run.training_file.exists():
        raise UserError(f"the training in {name} has not finished. Set {_KEY} to one of its checkpoints/.")
    if (run.path / ".lock").exists():
        raise UserError(f"{name} holds no trained model. Set hydra.run.dir to a run, or set {_KEY}.")
    return name


def _settings(given: Model, name: str, trained: Config | None) -> Model:
    """The model brings its tokenizer and template. Only the code that loads them is taken from a config."""
    code = trained.model if trained else given
    tokenizer = dataclasses.replace(code.tokenizer, name=None)
    return Model(name, trust_remote_code=code.trust_remote_code, tokenizer=tokenizer)
