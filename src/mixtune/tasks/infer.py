"""`task=infer`, and the last stage of `task=run`: score a model on `inference.data`."""

import dataclasses
import importlib
from types import ModuleType
from typing import Any

from mixtune import console
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.imports import require_extra
from mixtune.inference import job
from mixtune.inference.work import Work
from mixtune.models import locate
from mixtune.runs.folder import RunFolder

_LARGEST_PRINTED_MATRIX = 10


def _target(config: Config) -> ModuleType:
    if config.inference.kind == "sagemaker":
        require_extra("aws", "inference=sagemaker")
    return importlib.import_module(f"mixtune.inference.targets.{config.inference.kind}")


def check(config: Config, folder: RunFolder) -> None:
    """Every refusal that can come before training."""
    inference = config.inference
    if inference.kind == "none":
        raise UserError(
            "task=infer has nothing to do with inference=none. Choose local, server or sagemaker."
        )
    if inference.data.location is None:
        raise UserError("task=infer needs records to score. Set inference.data.path, .hub or ._target_.")
    _target(config).check(config)
    path, output = job.ledger_file(folder, inference.name), job.predictions_file(folder, inference.name)
    if output.exists() and not path.exists() and inference.name not in folder.summary()["inference"]:
        raise UserError(f"{output} exists and is not this run's. Set another inference.name.")
    check_unchanged(config, folder)


def check_unchanged(config: Config, folder: RunFolder) -> None:
    """Read the records, find the model, and refuse them if the folder has outputs of others."""
    inference = config.inference
    path, data = job.ledger_file(folder, inference.name), job.read_through(config)
    will_train = config.task == "run" and not inference.model and not folder.model.exists()
    config, found = (config, None) if will_train else _choose_model(config, folder, None)
    if job.has_work_to_protect(path):
        job.refuse_changes(path, job.describe(config, data, found), will_train)


def _choose_model(
    config: Config, folder: RunFolder, name: str | None
) -> tuple[Config, locate.ModelInfo | None]:
    """The model to score, and `config` with the `model` section that goes with it."""
    inference = config.inference
    trained = folder.training_config()
    # The command need not repeat how the run was trained.
    variables = (trained.model.chat_template_args if trained else {}) | config.model.chat_template_args
    if inference.kind == "server" and inference.sent_as == "messages":
        section = dataclasses.replace(config.model, chat_template_args=variables)
        return dataclasses.replace(config, model=section), None
    key = "inference.model" if inference.model else "model.name"
    name = name or inference.model
    if name is None and folder.model.exists():
        name = str(folder.model)
    elif name is None and trained:
        raise UserError(
            f"the training in {folder.path} has not finished, so it has no model/ to score. Finish it "
            f"first, or score the model that it started from with inference.model={trained.model.name}."
        )
    elif name is None and config.model.init == "random":
        raise UserError(
            "with model.init=random there is no model to score. Train one, or set inference.model."
        )
    name = name or config.model.name
    found = locate.find(name, config.model.revision if name == config.model.name else None, key)
    if trained and found.name == str(folder.model):
        # The template was exported with the model.
        section = dataclasses.replace(trained.model, chat_template=None, chat_template_args=variables)
        config = dataclasses.replace(config, model=section)
    return config, found


def run(config: Config, folder: RunFolder, model: str | None = None) -> dict[str, float]:
    """Do what the inference `config.inference.name` still owes, then record and return its metrics."""
    config, found = _choose_model(config, folder, model)
    inference = config.inference
    output = job.predictions_file(folder, inference.name)
    with job.open_ledger(config, folder, found) as ledger:
        if inference.retry_errors and not (ledger.get(job.PENDING) or inference.dry_run):
            ledger.forget_errors()
        counts = ledger.counts()
        if counts.outputs:
            console.notice(f"{inference.name}: {counts.owed} of {counts.records} records are still owed.")
        if counts.owed and found:
            role = "tokenizing as" if inference.kind == "server" else "scoring"
            console.say(f"\n{inference.name}: {role} {found.name}")
        if counts.owed or ledger.get(job.PENDING):
            _target(config).run(Work(config, found, ledger))
        if inference.dry_run:
            return {}
        written = job.write_predictions(ledger, inference, output)
        scored = f"{ledger.get('served_model')} at {inference.url}" if inference.url else found and found.name
    failure = job.failure(written, inference, output)
    scores = {} if failure else written["scores"] | {name: written[name] for name in ("records", "errors")}
    metrics = {f"{inference.name}/{name}": value for name, value in scores.items()}
    entry = {"model": scored, "target": inference.kind, "file": output.name, "data": inference.data.location}
    entry |= {name: written[name] for name in ("records", "errors", "owed", "truncated", "unfinished")}
    entry["confusion"] = None if failure else written["confusion"]
    stale = dict.fromkeys(
        name for name in folder.summary()["metrics"] if name.startswith(f"{inference.name}/")
    )
    folder.update_summary(inference={inference.name: entry}, metrics=stale | metrics)
    if failure:
        raise failure
    _show(inference.name, written, str(output))
    return metrics


def _show(name: str, written: dict[str, Any], output: str) -> None:
    if written["errors"]:
        console.notice(
            f"{written['errors']} record(s) ended in an error, and count as wrong: {written['problems'][0]}"
        )
    if written["truncated"]:
        console.notice(f"{written['truncated']} prompt(s) were too long and lost their middle.")
    if written["unfinished"]:
        console.notice(f"{written['unfinished']} output(s) were cut off by inference.max_new_tokens.")
    if written["only_reasoned"]:
        console.notice(
            f"{written['only_reasoned']} of those were still reasoning, and have no answer. Raise it, or "
            "turn reasoning off if the template can, as with model.chat_template_args.enable_thinking=false."
        )
    if written["empty"]:
        console.notice(
            f"{written['empty']} of {written['records']} outputs are empty. A model that was trained too "
            "little often stops at once: raise train.epochs or train.lr."
        )
    if not written["scores"]:
        console.notice("there is no accuracy, as inference.data.label names no field with labels.")
    console.say(f"{name}: {written['records']} records in {output}")
    scores = dict(written["scores"])
    parts = []
    if "accuracy" in scores:
        accuracy, low, high = (scores.pop(f"accuracy{part}") for part in ("", "_low", "_high"))
        parts.append(f"accuracy {accuracy:.1%} (95% interval {low:.1%} to {high:.1%})")
        parts.append(f"unreadable {scores.pop('unreadable'):.1%}")
    if parts := parts + [f"{score} {value:.4g}" for score, value in scores.items()]:
        console.say(f"{name}: {', '.join(parts)}")
    confusion = written["confusion"]
    if confusion and sum(map(any, confusion["counts"])) > 1:
        given = [any(column) for column in zip(*confusion["counts"], strict=True)]
        if sum(given) == 1 and not given[-1]:  # The last stands for the unreadable ones.
            console.notice(f"every record got the same answer, '{confusion['answers'][given.index(True)]}'.")
    if confusion and len(confusion["labels"]) <= _LARGEST_PRINTED_MATRIX:
        rows = zip(confusion["labels"], confusion["counts"], strict=True)
        console.table(["label \\ answer", *confusion["answers"]], ([label, *row] for label, row in rows))
