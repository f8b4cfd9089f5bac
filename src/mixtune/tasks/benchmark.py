"""`task=benchmark`, and a stage of `task=run`: score a model with lm-evaluation-harness."""

import dataclasses
from pathlib import Path

from mixtune import console
from mixtune.config.inference import Inference
from mixtune.config.schema import Config
from mixtune.config.training import UNSEEN, Model, is_gguf
from mixtune.errors import UserError
from mixtune.imports import require_extra
from mixtune.inference.harness import BenchmarkJob
from mixtune.launch import local
from mixtune.models.locate import ModelInfo
from mixtune.runs import benchmarks
from mixtune.runs.folder import RunFolder, trainer_of
from mixtune.runs.text import seen_line
from mixtune.tasks import infer, snapshots

_HARNESS = "mixtune.inference.harness"


def check(config: Config, folder: RunFolder) -> None:
    benchmark = config.benchmark
    if not benchmark.tasks:
        raise UserError("task=benchmark needs benchmark.tasks, such as benchmark.tasks=[gsm8k,arc_easy].")
    require_extra("benchmark", "benchmark.tasks")
    if is_gguf(config.inference.model):
        raise UserError("benchmark.tasks cannot score a GGUF file. Name the model that it was made from.")
    if benchmark.include_path and not Path(benchmark.include_path).is_dir():
        raise UserError(f"benchmark.include_path: there is no folder {benchmark.include_path}.")
    if config.inference.is_on and not config.inference.is_local and config.task == "benchmark":
        raise UserError(
            f"task=benchmark runs on this machine, and not with inference={config.inference.kind}."
        )
    if benchmarks.NAME in (config.inference.name, *folder.summary()["inference"]):
        raise UserError(f"the benchmarks' metrics would mix with those of inference.name={benchmarks.NAME}.")
    model, generates = config.model, config.objective.model.generates
    if infer.job(config, folder).will_train:  # Check the task names now, and not after the training.
        local.run_ranks(f"{_HARNESS}:check", benchmark, use_gpus=False)
    else:
        model, info = _model(config, folder)
        generates = not info.classes
    if not generates or model.tokenizer._target_:
        raise UserError("benchmark.tasks need a model that generates, with a transformers tokenizer.")


def _model(config: Config, folder: RunFolder) -> tuple[Model, ModelInfo]:
    """The one that `task=infer` would score."""
    plain = Inference.of(model=config.inference.model, max_new_tokens=1)
    model, info = infer.job(dataclasses.replace(config, inference=plain), folder).choose_model(None)
    assert info
    return model, info


def run(config: Config, folder: RunFolder, checkpoint: str | None = None) -> None:
    model, info = _model(config, folder)
    console.say(f"\nbenchmark: scoring {checkpoint or info.name}")
    trainer = (
        snapshots.run_of(checkpoint, folder, "inference.model")[0] if checkpoint else trainer_of(info.name)
    )
    on_chats = bool(trainer and trainer.longest_reply())
    precision, training = config.inference.precision, infer.training(config, folder, checkpoint)
    job = BenchmarkJob(config.benchmark, model, info, precision, on_chats, folder.path, training)
    tasks = local.run_ranks(f"{_HARNESS}:run", job)
    metrics = benchmarks.record(folder, tasks, model=checkpoint or info.name)
    hidden = ["_stderr", "/seen"]
    for task, entry in tasks.items():
        if (seen := metrics.get(f"{benchmarks.NAME}/{task}/seen")) is not None and entry["records"]:
            console.say(f"benchmark: {task}: {seen_line(int(seen), entry['records'])}")
    if not any(value for name, value in metrics.items() if name.endswith("/seen")):
        hidden.append(UNSEEN)
    rows = [
        [name, f"{value:.4f}", f"{metrics[error]:.4f}" if (error := f"{name}_stderr") in metrics else "-"]
        for name, value in metrics.items()
        if not name.endswith(tuple(hidden))
    ]
    console.table(["metric", "score", "standard error"], rows)
