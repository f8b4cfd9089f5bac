"""The table that ends a run."""

from typing import Any

from mixtune import console
from mixtune.config.inference import Inference
from mixtune.report import baselines, mixture
from mixtune.runs.folder import RunFolder
from mixtune.runs.stored import Damaged

_ACCURACIES = {"accuracy": "accuracy", "reward_accuracy": "reward accuracy"}
_HEADINGS = {"loss": "held-out loss", **_ACCURACIES}


def show(folder: RunFolder, inference: Inference, tracking_uri: str) -> None:
    summary, first = folder.summary(), folder.before_training()
    if folder.model.exists() and (plan := _plan(folder)):
        columns = {"loss": ".3f"} | {name: ".1%" for name in _ACCURACIES if f"eval/{name}" in first}
        console.say()
        console.table(
            ["source", "share"]
            + [each for name in columns for each in (f"{_HEADINGS[name]} before", "after")],
            [
                [name, f"{100 * source['weight']:.3g}%"]
                + [
                    _cell(record.get(f"eval/{measure}/{name}"), form)
                    for measure, form in columns.items()
                    for record in (first, summary["metrics"])
                ]
                for name, source in plan["sources"].items()
            ],
        )
        if lines := mixture.findings(plan):
            console.say("\n".join(["", *lines, f"A sampler that replays the run is {folder.replay_file}"]))
    name = inference.name
    old, new, usual = (
        each.get(f"{name}/accuracy") for each in (first, summary["metrics"], baselines.majority(summary))
    )
    if new is not None:
        console.say()
        cells = {"accuracy before": old, "after": new} | (
            {} if usual is None else {baselines.MAJORITY: usual}
        )
        console.table(["inference", *cells], [[name, *(_cell(each, ".1%") for each in cells.values())]])
        if old is None and folder.model.exists() and "eval/accuracy" not in summary["metrics"]:
            console.say("inference.baseline=true also scores the model before training.")
    console.say(f"\nResults: {folder.path}")
    if folder.model.exists():
        step = f", from step {summary['selected_step']}" if "selected_step" in summary else ""
        console.say(f"Model:   {folder.model}{step}")
        if size := sum(file.stat().st_size for file in folder.checkpoints.glob("*/*")):
            console.say(
                f"         It does not need checkpoints/ beside it, which takes {size / 2**30:.2f} GB."
            )
    if summary.get("mlflow_run_id"):
        console.say(f"MLflow:  run {summary['mlflow_run_id']} in {tracking_uri}")


def _plan(folder: RunFolder) -> dict[str, Any]:
    """The job is done by now, and must not fail over a table."""
    try:
        return folder.plan() if folder.plan_file.exists() else {}
    except Damaged as error:
        console.notice(str(error))
        return {}


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
