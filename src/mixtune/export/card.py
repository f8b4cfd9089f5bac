"""The model card of an export: what it was trained on, how it scored, and the command."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from mixtune.config.export import Export
from mixtune.config.schema import Config
from mixtune.redaction import redact
from mixtune.runs import benchmarks
from mixtune.runs.folder import RunFolder

_NOT_SCORES = ("loss/", "accuracy/", "reward_")  # These are of one training batch.


def write(
    export: Export, source: str, path: Path, run: RunFolder | None, step: int | None, error: float
) -> str:
    config = run.training_config() if run else None
    base = config.model.name if config else source
    about: dict[str, Any] = {"tags": ["mixtune", *["gguf"] * (export.format == "gguf")]}
    about |= {"library_name": "transformers"} if export.format == "hf" else {}
    about |= {} if os.path.isabs(base) else {"base_model": base}
    parts = [f"# {_code(export.hub or path.name)}"]
    if run and config:
        hubs = (each.hub for each in config.mixture.sources.values() if each.weight != 0)
        about |= (
            {"datasets": found}
            if (found := [each for each in hubs if each and not os.path.isdir(each)])
            else {}
        )
        parts += _training(config, run, step)
    else:
        parts.append(f"A copy of {_code(_short(source))}.")
    parts += [
        "## This export",
        f"The weights are in {export.dtype}. Read back, they move the trained model's predictions on a "
        f"sample text by {error:.1g} nats a token.",
    ]
    return redact(f"---\n{yaml.safe_dump(about, allow_unicode=True)}---\n\n" + "\n\n".join(parts) + "\n")


def _training(config: Config, run: RunFolder, step: int | None) -> list[str]:
    summary, by_step = run.summary(), {record["step"]: record for record in run.metrics()}
    after = summary["metrics"] if step is None else by_step.get(step, {"step": step})
    how = {"none": "in full", "lora": "with LoRA"}[config.adapter.kind]
    start = _code(_short(config.model.name)) + ", from random weights," * (config.model.init == "random")
    parts = [
        f"{start} trained {how} by mixtune, under `objective={config.objective.kind}`. These are the "
        f"weights of step {after.get('step', '?')}."
    ]
    planned = run.plan()["sources"] if run.plan_file.exists() else {}
    rows = [
        [
            _code(name),
            _code(each.hub if each.hub and not os.path.isdir(each.hub) else _short(str(each.location))),
            *(
                format(planned[name][key], form)
                for key, form in (("weight", ".1%"), ("examples", ","), ("epochs", ".2f"))
            ),
        ]
        for name, each in config.mixture.sources.items()
        if name in planned
    ]
    parts += ["## Mixture", _table(["Source", "Data", "Share of rows", "Examples", "Epochs planned"], rows)]
    # Other inferences in the folder may have scored a checkpoint, or any other model.
    scored = {name: each.get("model") for name, each in summary["inference"].items()}
    scored |= {
        f"{benchmarks.NAME}/{task}": each["model"] for task, each in summary.get("benchmarks", {}).items()
    }
    # Where model/ was when the training's own inference ran, in case the folder has moved since.
    own = {str(run.model), None if config.inference.model else scored.get(config.inference.name)} - {None}
    foreign = tuple(
        f"{name}/" for name, model in scored.items() if model not in own or Path(model).name != "model"
    )
    before = run.before_training()
    scores = [
        [_code(name), *(f"{each[name]:.4g}" if name in each else "" for each in (before, after))]
        for name in after
        if "/" in name and not name.startswith(_NOT_SCORES) and (step or not name.startswith(foreign))
    ]
    parts += ["## Scores", _table(["Metric", "Before training", "This model"], scores)] * bool(scores)
    command = shlex.join(summary.get("training_command") or summary.get("command") or ["mixtune"])
    fence = "``" + _ticks(command)
    return [*parts, "## Command", f"{fence}bash\n{command}\n{fence}"]


def _short(name: str) -> str:
    """A folder of this machine means nothing elsewhere."""
    return Path(name).name if os.path.isabs(name) else name


def _ticks(text: str) -> str:
    return max(re.findall("`+", text), key=len, default="") + "`"


def _code(text: str) -> str:
    """Text that Markdown shows as it is."""
    ticks, line = _ticks(text), " ".join(text.split())
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (
        " | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, ["---"] * len(header), *rows)
    )
    return "\n".join(f"| {line} |" for line in lines)
