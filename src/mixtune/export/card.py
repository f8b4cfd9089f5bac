"""The model card of an export. It is published, so it holds only what is known to be public.

That is: names on the hub, the names of stages, sources and metrics, counts, scores and `_SETTINGS`.
"""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load
from transformers.utils import cached_file

from mixtune.config.schema import Config
from mixtune.config.tasks import Export
from mixtune.export.place import ExportJob
from mixtune.models import families, load
from mixtune.models.locate import ModelInfo
from mixtune.runs import benchmarks, lineage
from mixtune.runs.folder import RunFolder
from mixtune.runs.lineage import Ancestor

_SETTINGS = (
    *("seed", "train.seq_len", "train.batch_size", "train.lr", "train.schedule", "train.weight_decay"),
    *("optimizer.kind", "sampler.kind"),
)
_LORA_SETTINGS = ("adapter.rank", "adapter.alpha")
_HOW = {"none": "in full", "lora": "with LoRA"}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def write(job: ExportJob, error: float) -> str:
    export, model = job.export, load.locate(job.model)
    run = RunFolder(job.run) if job.run else None
    config = run.training_config() if run else None
    stages = lineage.through(run) if run and config else []
    base, licence = _origin(stages[0]["model"] if stages else model.weights)
    tags = ["mixtune", "gguf"] if export.format == "gguf" else ["mixtune"]
    metadata: dict[str, Any] = {"tags": tags, "pipeline_tag": _pipeline(model, export), **licence}
    if export.format == "hf":
        metadata["library_name"] = "transformers"
    if base:
        metadata["base_model"] = base
    named = _code(base) if base else "A local model"
    parts = [f"# {_code(export.hub or job.path.name)}"]
    if run and config:
        if hubs := [hub for stage in stages for hub in stage["sources"].values() if _is_on_hub(hub)]:
            metadata["datasets"] = list(dict.fromkeys(hubs))
        parts += _training(named, stages, config, run, job.step)
    else:
        parts.append(f"{named}, as converted by mixtune.")
    parts += [
        "## This export",
        f"The weights are in {export.dtype}. Read back, they move the trained model's predictions on a "
        f"sample text by {error:.1g} nats a token.",
    ]
    return f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---\n\n" + "\n\n".join(parts) + "\n"


def _is_on_hub(name: Any) -> bool:
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name)


def _origin(name: str) -> tuple[str | None, dict[str, str]]:
    """The model on the hub that `name` is or was trained from, and the licence that its card states."""
    stated: dict[str, Any] = {}
    with suppress(OSError, ValueError, yaml.YAMLError):  # It has no card, or the hub cannot be reached.
        stated = metadata_load(cached_file(name, "README.md")) or {}
    licence = {key: stated[key] for key in ("license", "license_name") if _is_on_hub(stated.get(key))}
    base = next(filter(_is_on_hub, (name, stated.get("base_model"))), None)
    return base, {"license": "unknown"} | licence


def _pipeline(model: ModelInfo, export: Export) -> str:
    if model.classes:
        return "text-classification"
    if model.family == families.ENCODER:
        return "fill-mask"
    return "image-text-to-text" if model.has_towers and export.format == "hf" else "text-generation"


def _stages(stages: Sequence[Ancestor]) -> list[str]:
    rows = []
    for number, stage in enumerate(stages, 1):
        data = (_code(str(hub) if _is_on_hub(hub) else name) for name, hub in stage["sources"].items())
        name = f"{number}. {_code(stage['stage'])}" if stage["stage"] else f"{number}."
        rows.append([name, stage["objective"], _HOW[stage["adapter"]], ", ".join(data)])
    table = _table(["Stage", "Objective", "Trained", "Sources"], rows)
    return ["## Stages", table, "The mixture, scores and settings below are those of the last stage."]


def _training(
    base: str, stages: Sequence[Ancestor], config: Config, run: RunFolder, step: int | None
) -> list[str]:
    summary, by_step = run.summary(), {record["step"]: record for record in run.metrics()}
    after = summary["metrics"] if step is None else by_step.get(step, {"step": step})
    if stages[0]["init"] == "random":
        base += ", from random weights,"
    how = f"{_HOW[config.adapter.kind]} by mixtune, under `objective={config.objective.kind}`"
    if len(stages) > 1:
        how = f"by mixtune in {len(stages)} stages"
    parts = [f"{base} trained {how}. These are the weights of step {after.get('step', '?')}."]
    parts += _stages(stages) if len(stages) > 1 else []
    planned = run.plan()["sources"] if run.plan_file.exists() else {}
    rows = []
    for name, source in config.mixture.sources.items():
        if name in planned:
            plan, data = planned[name], _code(str(source.hub)) if _is_on_hub(source.hub) else "not on the hub"
            sizes = f"{plan['weight']:.1%}", f"{plan['examples']:,}", f"{plan['epochs']:.2f}"
            rows.append([_code(name), data, *sizes])
    parts += ["## Mixture", _table(["Source", "Data", "Share of rows", "Examples", "Epochs planned"], rows)]
    # Other inferences in the folder may have scored a checkpoint, or any other model.
    scored = {name: entry.get("model") for name, entry in summary["inference"].items()}
    for task, entry in summary.get("benchmarks", {}).items():
        scored[f"{benchmarks.NAME}/{task}"] = entry["model"]
    # Where model/ was when the training's own inference ran, in case the folder has moved since.
    ours = {str(run.model), None if config.inference.model else scored.get(config.inference.name)} - {None}
    foreign = tuple(
        f"{name}/" for name, model in scored.items() if model not in ours or Path(model).name != "model"
    )
    # The other metrics are of one training batch.
    held_out = tuple(f"{name}/" for name in ("eval", config.inference.name, *scored))
    before = run.before_training()
    scores = [
        [_code(name), *(f"{values[name]:.4g}" if name in values else "" for values in (before, after))]
        for name in after
        if name.startswith(held_out) and (step or not name.startswith(foreign))
    ]
    if scores:
        parts += ["## Scores", _table(["Metric", "Before training", "This model"], scores)]
    shown = _SETTINGS + (_LORA_SETTINGS if config.adapter.kind == "lora" else ())
    settings = [
        [_code(key.removesuffix(".kind")), str(functools.reduce(getattr, key.split("."), config))]
        for key in shown
    ]
    return [*parts, "## Settings", _table(["Key", "Value"], settings)]


def _code(text: str) -> str:
    """A Markdown code span."""
    ticks = max(re.findall("`+", text), key=len, default="") + "`"
    line = " ".join(text.split())
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = (header, ["---"] * len(header), *rows)
    lines = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in table)
    return "\n".join(f"| {line} |" for line in lines)
