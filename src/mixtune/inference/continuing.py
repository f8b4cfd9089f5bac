"""What a ledger records of its inference, so that only the same inference can resume in it."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from mixtune.config import chosen, keys
from mixtune.config.changes import changes
from mixtune.config.inference import Inference
from mixtune.config.training import Model
from mixtune.errors import Altered
from mixtune.inference import json_schema
from mixtune.inference.ledger import PENDING, Ledger
from mixtune.models.locate import ModelInfo
from mixtune.redaction import public


def describe(
    inference: Inference, model: Model, seed: int, data: str, info: ModelInfo | None
) -> dict[str, Any]:
    """All that shapes the outputs. `data` is the digest of the records."""
    template = model.chat_template
    if template and os.path.isfile(template):
        template = Path(template).read_text(encoding="utf-8")
    tokenizing = {
        "chat_template": template,
        "tokenizer": public(dataclasses.asdict(model.tokenizer), "model.tokenizer"),
    }
    return {
        "inference": public(dataclasses.asdict(inference), "inference"),
        "seed": seed if inference.temperature else None,
        "data": data,
        # As text, since the order of its properties is the order in which they are written.
        "json_schema": inference.json_schema and json.dumps(json_schema.read(inference.json_schema)),
        "chat_template_args": model.chat_template_args,
        "model": info and {"name": info.name, "identity": info.identity, "tokenizing": tokenizing},
    }


def identity(inference: Inference, seed: int, info: ModelInfo | None) -> str:
    """Equal for two inferences on the same prompts only if they give the same outputs."""
    shaping = {
        name: public(value, f"inference.{name}")
        for name, field, value, *_ in keys.entries(inference)
        if "." not in name and not (keys.rules(field).affects or value == keys.default(field))
    }
    key = [shaping, seed if inference.temperature else None, info and info.identity]
    return json.dumps(key, default=repr)


def as_begun(inference: Inference, path: Path) -> Inference:
    """`inference`, in which each key that would be chosen has the value that its outputs were made with."""
    if not has_work_to_protect(path, verify=False):
        return inference
    with Ledger(path) as ledger:
        began = keys.build(Inference, ledger.job()["inference"], "inference")
    return chosen.filled(inference, chosen.values(began))


def has_work_to_protect(path: Path, verify: bool = True) -> bool:
    """False until there is an output, so that a job that never got going can be corrected in place."""
    if not path.exists():
        return False
    with Ledger(path) as ledger:
        if verify:
            ledger.verify()
        return bool(ledger.counts().outputs or ledger.get(PENDING))


def refuse_changes(path: Path, now: dict[str, Any], will_train: bool = False) -> None:
    with Ledger(path) as ledger:
        old = ledger.job()
    before, after = (keys.build(Inference, job["inference"], "inference") for job in (old, now))
    lines = changes(before, after, "inference")
    # As text too, since a field that is null differs from one that is absent.
    bodies = [job["inference"].get("extra_body", {}) for job in (old, now)]
    if not lines and bodies[0] != bodies[1]:
        lines = changes(json.dumps(bodies[0]), json.dumps(bodies[1]), "inference.extra_body")
    lines += changes(old.get("chat_template_args", {}), now["chat_template_args"], "model.chat_template_args")
    if old.get("json_schema") != now["json_schema"]:
        lines.append("inference.json_schema: the schema changed")
    if not lines:
        lines = changes(old["seed"], now["seed"], "seed")
    if old["data"] != now["data"] and not any(line.startswith("inference.data.") for line in lines):
        lines.append("inference.data: its records changed")
    if old["model"] and will_train:
        lines.append(f"the model: was {old['model']['name']}, now the one that this run trains")
    elif old["model"] and now["model"]:
        was, name = old["model"]["name"], now["model"]["name"]
        if old["model"]["identity"] == now["model"]["identity"]:
            lines += changes(old["model"]["tokenizing"], now["model"]["tokenizing"], "model")
        elif was == name:
            lines.append(f"the model: the files of {name} changed")
        else:
            lines.append(f"the model: was {was}, now {name}")
    if lines:
        advice = "Undo the change to continue it, or set a new inference.name to keep both."
        raise Altered(f"{path.parents[1]} holds an inference named '{path.stem}'", lines, advice, False)
