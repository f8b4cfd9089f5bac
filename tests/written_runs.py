"""Run folders written by hand in the documented formats, for tests that need no training."""

import json
import time

from mixtune import files
from mixtune.config import chosen
from mixtune.config.compose import compose
from mixtune.config.schema import Config
from mixtune.runs.folder import RunFolder


def make_config(sources=("web", "maths"), **sections):
    mixture = {"sources": {name: {"path": f"/data/{index}.txt"} for index, name in enumerate(sources)}}
    return Config.from_dict({"model": {"name": "some/model"}, "mixture": mixture, **sections})


def start_run(path, config, command=("mixtune",), stages=None):
    folder = RunFolder(path)
    folder.write_config(config)
    names = list(config.mixture.sources)
    sizes = {"examples": 50, "tokens": 900, "rows": 10, "epochs": 1.0, "weight": 1 / len(names)}
    sources = {name: {**sizes, "location": f"/data/{name}", "fingerprint": name} for name in names}
    stages = stages or [{"last_step": 10_000, "shares": dict.fromkeys(names, 1 / len(names))}]
    files.write_json(folder.plan_file, {"format_version": 1, "sources": sources, "stages": stages})
    folder.update_summary(status="running", command=[*command, f"hydra.run.dir={path}"])
    return folder


def add_steps(folder, steps, loss=2.0):
    """Each step draws one row, from the sources in turn."""
    names = list(folder.read_config().mixture.sources)
    with folder.metrics_file.open("a") as file:
        for step in steps:
            losses = {f"eval/loss/{name}": loss + index for index, name in enumerate(names)}
            record = {"step": step, "eval/loss": loss, **losses}
            if step:
                record |= {"loss": 1 / step, "mfu": 0.25, "rows": {names[(step - 1) % len(names)]: 1}}
            file.write(json.dumps(record) + "\n")
    return {name: value for name, value in record.items() if name not in ("step", "rows")}


def add_predictions(folder, records, accuracy=0.5):
    (folder.path / "predictions.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    confusion = {"labels": ["x", "y"], "answers": ["x", "y"], "counts": [[3, 1], [0, 2]]}
    inference = {"predictions": {"model": "some/model", "file": "predictions.jsonl", "confusion": confusion}}
    folder.update_summary(inference=inference, metrics={"predictions/accuracy": accuracy})


def finished_run(path, config, loss=2.0, command=("mixtune",)):
    folder = start_run(path, config, command)
    folder.update_summary(status="finished", metrics=add_steps(folder, range(5), loss))
    return folder


def mlflow_runs(uri, experiment):
    from mixtune.tracking.store import connect

    found = connect(uri).get_experiment_by_name(experiment)
    return connect(uri).search_runs([found.experiment_id]) if found else []


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def is_of_its_command(config, command):
    """Whether `command` gives `config`, but for what is chosen."""
    return chosen.filled(compose(command[1:]), chosen.values(config)) == config
