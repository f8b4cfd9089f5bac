"""The job around every target: keep the ledger true to the command, then write and score what it holds."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from mixtune import files
from mixtune.config import keys
from mixtune.config.changes import changes
from mixtune.config.inference import Inference
from mixtune.config.schema import Config
from mixtune.errors import JobFailed, UserError
from mixtune.inference.entries import read_entries
from mixtune.inference.ledger import NOT_RUN, Entry, Ledger
from mixtune.inference.scoring import MAX_CLASSES, Scorer
from mixtune.models.locate import ModelInfo
from mixtune.runs.folder import RunFolder

# The ledger's note of work that is under way elsewhere, and that outlives this process.
PENDING = "pending"


def ledger_file(folder: RunFolder, name: str) -> Path:
    return folder.path / "inference" / f"{name}.sqlite"


def predictions_file(folder: RunFolder, name: str) -> Path:
    return folder.path / f"{name}.jsonl"


def fill(ledger: Ledger, config: Config) -> str:
    """Read `inference.data` into an empty ledger, and return a digest of it."""
    digest = xxhash.xxh3_128()

    def digested(entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            digest.update(json.dumps([entry.id, entry.prompt, entry.label]).encode())
            yield entry

    ledger.fill(digested(read_entries(config.inference.data)))
    counts = ledger.counts()
    if not counts.records:
        raise UserError(f"inference.data: {config.inference.data.location} has no records.")
    # After training, a bad record costs no other. Before it, there is still time to fix the data.
    if not counts.owed or (config.task != "infer" and counts.errors > config.inference.max_errors):
        first = next(line["error"] for line in ledger.lines() if not line.get("owed"))
        rest = f"\nTo go on without {counts.errors} such record(s), set inference.max_errors={counts.errors}."
        raise UserError(first + (rest if counts.owed else ""))
    scorer(ledger, config.inference)  # Refuses labels that no answer could match.
    return digest.hexdigest()


def read_through(config: Config) -> str:
    """`fill` for its checks and its digest alone."""
    with Ledger("") as scratch:  # SQLite keeps a nameless database in a temporary file.
        return fill(scratch, config)


def scorer(ledger: Ledger, inference: Inference) -> Scorer:
    stated = inference.scoring.classes or inference.choices or ()
    return Scorer(inference, ledger.labels(len(stated) + MAX_CLASSES + 1))


def describe(config: Config, data: str, model: ModelInfo | None) -> dict[str, Any]:
    """All that shapes the outputs."""
    template = config.model.chat_template
    if template and os.path.isfile(template):
        template = Path(template).read_text(encoding="utf-8")
    tokenizing = {"chat_template": template, "tokenizer": dataclasses.asdict(config.model.tokenizer)}
    return {
        "inference": dataclasses.asdict(config.inference),
        "seed": config.seed if config.inference.temperature else None,
        "data": data,
        "chat_template_args": config.model.chat_template_args,
        "model": model and {"name": model.name, "identity": model.identity, "tokenizing": tokenizing},
    }


def has_work_to_protect(path: Path) -> bool:
    """False until there is an output, so that a job that never got going can be corrected in place."""
    if not path.exists():
        return False
    with Ledger(path) as ledger:
        ledger.verify()
        return bool(ledger.counts().outputs or ledger.get(PENDING))


def refuse_changes(path: Path, now: dict[str, Any], will_train: bool = False) -> None:
    with Ledger(path) as ledger:
        old = ledger.job()
    before, after = (keys.build(Inference, each["inference"], "inference") for each in (old, now))
    found = changes(before, after, "inference")
    # As text too, since a field that is null differs from one that is absent.
    if not found and before.extra_body != after.extra_body:
        found = changes(json.dumps(before.extra_body), json.dumps(after.extra_body), "inference.extra_body")
    found += changes(old.get("chat_template_args", {}), now["chat_template_args"], "model.chat_template_args")
    if not found:
        found = changes(old["seed"], now["seed"], "seed")
    if old["data"] != now["data"] and not any(line.startswith("inference.data.") for line in found):
        found.append("inference.data: its records changed")
    if old["model"] and will_train:
        found.append(f"the model: was {old['model']['name']}, now the one that this run trains")
    elif old["model"] and now["model"]:
        was, name = old["model"]["name"], now["model"]["name"]
        if old["model"]["identity"] != now["model"]["identity"]:
            found.append(
                f"the model: the files of {name} changed"
                if was == name
                else f"the model: was {was}, now {name}"
            )
        else:
            found += changes(old["model"]["tokenizing"], now["model"]["tokenizing"], "model")
    if found:
        raise UserError(
            f"{path.parents[1]} holds an inference named '{path.stem}' that this command would alter:\n  "
            + "\n  ".join(found)
            + "\nUndo the change to continue it, or set a new inference.name to keep both."
        )


def open_ledger(config: Config, folder: RunFolder, model: ModelInfo | None) -> Ledger:
    """The ledger that this command continues, or a new one."""
    path = ledger_file(folder, config.inference.name)
    if has_work_to_protect(path):
        with Ledger("") as scratch:
            refuse_changes(path, describe(config, fill(scratch, config), model))
            with Ledger(path) as ledger:
                # An earlier release may have taken records that this one refuses.
                ledger.save(scratch.errors())
    else:
        with files.atomic(path) as partial, Ledger(partial, shown=path) as ledger:
            ledger.set("job", describe(config, fill(ledger, config), model))
    return Ledger(path)


def write_predictions(ledger: Ledger, inference: Inference, path: Path) -> dict[str, Any]:
    """Write one line per record. Returns the counts, the scores and some of what went wrong."""
    scoring = scorer(ledger, inference)
    counts = ledger.counts()
    truncated = unfinished = empty = only_reasoned = 0
    problems: dict[bool, dict[str, Any]] = {True: {}, False: {}}  # A few reasons of owed ids, and of errors.
    with (
        files.atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for line in ledger.lines():
            scoring.add(line)
            truncated += "truncated" in line
            unfinished += "unfinished" in line
            only_reasoned += "unfinished" in line and "reasoning" in line and not line["output"].strip()
            empty += "error" not in line and "reasoning" not in line and not line["output"].strip()
            if "error" in line and line["error"] != NOT_RUN and len(reasons := problems["owed" in line]) < 3:
                reasons.setdefault(line["error"], line["id"])
            file.write(_one_line(line) + "\n")
    return {
        "records": counts.records,
        "errors": counts.errors,
        "owed": counts.owed,
        "truncated": truncated,
        "unfinished": unfinished,
        "empty": empty,
        "only_reasoned": only_reasoned,
        "scores": scoring.metrics(),
        "confusion": scoring.confusion(),
        "problems": [f"id {id_!r}: {reason}" for reason, id_ in problems[counts.owed > 0].items()],
    }


def _one_line(value: Any) -> str:
    # `str.splitlines` and many editors also break at these three.
    text = json.dumps(value, ensure_ascii=False)
    return text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")


def failure(written: dict[str, Any], inference: Inference, path: Path) -> JobFailed | None:
    """Why the job is not done, if it is not."""
    examples = "".join(f"\n  {problem}" for problem in written["problems"])
    if written["owed"]:
        such_as = f", such as:{examples}" if examples else "."
        return JobFailed(
            f"{written['owed']} of {written['records']} records got no result{such_as}\n"
            "The others are saved. Running the command again does only these."
        )
    if written["errors"] > inference.max_errors:
        return JobFailed(
            f"{written['errors']} of {written['records']} records ended in an error, such as:{examples}\n"
            f"{path} has every line. Accept them with inference.max_errors={written['errors']}, or run them "
            "again with inference.retry_errors=true."
        )
    return None
