"""Send a run folder's files and its model to MLflow."""

import json
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.config.tracking import Tracking
from mixtune.models import families
from mixtune.redaction import redact
from mixtune.runs import stored
from mixtune.runs.folder import RunFolder
from mixtune.runs.text import as_text, digest, redact_values
from mixtune.tracking import limits

# MLflow's UI loads a table whole. The predictions file beside it has every line.
TABLE_ROWS = 1000
_EARLY = ("config.yaml", "plan.json")
_FINAL = (
    *("summary.json", "metrics.jsonl", "replies.jsonl", "report.html", "report.csv"),
    *("search.json", "mixture/best.yaml", "sampler/replay.yaml"),
)


def predictions(folder: RunFolder) -> list[str]:
    """The folder's finished predictions files, relative to it."""
    return [file.name for file in folder.predictions_files().values()]


def versions(folder: RunFolder, ended: bool) -> dict[str, str]:
    """For each file that belongs in MLflow by now, a digest that changes when the file does."""
    names = [*_EARLY, *_FINAL, *predictions(folder)] if ended else _EARLY
    stats = {name: (folder.path / name).stat() for name in names if (folder.path / name).is_file()}
    return {name: digest(f"{name} {stat.st_size} {stat.st_mtime_ns}") for name, stat in stats.items()}


def send_file(client: Any, run_id: str, file: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / file.name
        with (
            file.open(encoding="utf-8", errors="replace", newline="\n") as old,
            copy.open("w", encoding="utf-8") as new,
        ):
            while lines := old.readlines(1 << 20):
                text = "".join(lines)
                masked = redact(text)
                if masked != text and file.suffix == ".jsonl":
                    masked = "".join(map(_masked_line, lines))
                new.write(masked)
        with limits.uploading(copy.stat().st_size):
            client.log_artifact(run_id, str(copy))


def _masked_line(line: str) -> str:
    record = stored.parse_line(line.encode(), {})
    return redact(line) if record is None else json.dumps(redact_values(record)) + "\n"


def send_tables(client: Any, run_id: str, folder: RunFolder) -> list[str]:
    """Send each inference's predictions and confusion matrix as tables, and return their paths."""
    tables = {}
    for name, file in folder.predictions_files().items():
        records = list(stored.predictions(file, TABLE_ROWS))
        columns = list(dict.fromkeys(column for record in records for column in record))
        rows = [[as_text(record.get(column, "")) for column in columns] for record in records]
        tables[f"tables/{file.stem}.json"] = {"columns": columns, "data": rows}
        if confusion := folder.summary()["inference"][name].get("confusion"):
            rows = [[name, *row] for name, row in zip(confusion["labels"], confusion["counts"], strict=True)]
            columns = ["label", *(f"answered {answer}" for answer in confusion["answers"])]
            tables[f"confusion/{file.stem}.json"] = {"columns": columns, "data": rows}
    # This is what `log_table` writes. That function appends, which would double a table sent again.
    for path, table in tables.items():
        with limits.uploading(0):
            client.log_dict(run_id, redact_values(table), path)
    return list(tables)


def _task(model: Path) -> str:
    config = files.read_json(model / "config.json")
    if families.classes(config):
        return "text-classification"
    return "fill-mask" if families.family(config) == families.ENCODER else "text-generation"


def send_model(tracking: Tracking, run: Any, model: Path) -> str:
    """Log the exported model, without loading it, and return its URI."""
    import mlflow.transformers

    mlflow.set_tracking_uri(tracking.uri)
    mlflow.set_experiment(experiment_id=run.info.experiment_id)
    # Stating the requirements spares a trial load of the model in yet another process.
    requirements = [f"{lib}=={metadata.version(lib).partition('+')[0]}" for lib in ("torch", "transformers")]
    mlflow.start_run(run.info.run_id, log_system_metrics=False)
    try:
        with limits.uploading(max(file.stat().st_size for file in model.rglob("*"))):
            logged = mlflow.transformers.log_model(
                str(model), name="model", task=_task(model), pip_requirements=requirements
            )
    finally:
        mlflow.end_run("FINISHED")  # The job did finish, even if its model could not be sent.
    return logged.model_uri


def register_model(tracking: Tracking, model_uri: str) -> str:
    import mlflow

    mlflow.set_tracking_uri(tracking.uri)
    version = mlflow.register_model(model_uri, tracking.register_model, await_registration_for=0)
    return f"models:/{version.name}/{version.version}"
