"""The table that ends a run."""

from typing import Any

from mixtune import console
from mixtune.config.inference import Inference
from mixtune.config.training import UNSEEN
from mixtune.report import groups, mixture
from mixtune.runs.folder import RunFolder
from mixtune.runs.stored import Damaged
from mixtune.runs.text import seen_line

_ACCURACIES = {"accuracy": "accuracy", "reward_accuracy": "reward accuracy"}
_SCORES = {"accuracy": ".1%", "judge": ".2f", "word_f1": ".3f"}
_HEADINGS = {"loss": "held-out loss", "reward": "held-out reward", "kl": "KL", **_ACCURACIES}


def show(folder: RunFolder, inference: Inference, tracking_uri: str) -> None:
    summary, first = folder.summary(), folder.before_training()
    if folder.model.exists() and (plan := _plan(folder)):
        columns = {"loss": ".3f"} | {name: ".1%" for name in _ACCURACIES if f"eval/{name}" in first}
        if rewarded := {name for name in plan["sources"] if f"eval/reward/{name}" in first}:
            columns = {"reward": ".3f"} | columns
            if not any(f"eval/loss/{name}" in first for name in plan["sources"].keys() - rewarded):
                del columns["loss"]
        if any(f"eval/kl/{name}" in first for name in plan["sources"]):
            columns["kl"] = ".3f"
        header = ["source", "share"]
        for measure in columns:
            header += [f"{_HEADINGS[measure]} before", "after"]
        rows = []
        for name, source in plan["sources"].items():
            cells = [
                _held_out(record, measure, name, form)
                for measure, form in columns.items()
                for record in (first, summary["metrics"])
            ]
            rows.append([name, f"{100 * source['weight']:.3g}%", *cells])
        console.say()
        console.table(header, rows)
        if "selected_step" in summary and not summary["inference"].get(inference.name, {}).get("chose_step"):
            console.say("These held-out examples also chose the step, so they flatter it a little.")
        if lines := mixture.findings(plan):
            console.say("\n".join(["", *lines, f"A sampler that replays the run is {folder.replay_file}"]))
    _show_scores(inference.name, first, summary)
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


def _show_scores(name: str, before: dict[str, float], summary: dict[str, Any]) -> None:
    after, cells = summary["metrics"], {}
    seen, entry = int(after.get(f"{name}/seen", 0)), summary["inference"].get(name, {})
    has_rest = seen and any(f"{name}/{score}{UNSEEN}" in after for score in _SCORES)
    for score, form in _SCORES.items():
        if f"{name}/{score}" in after:
            for column, metrics in ((f"{score} before", before), ("after", after)):
                cells[column, score] = _score(metrics, name, score + UNSEEN * bool(has_rest), form)
    if majority := groups.majority(summary).get(f"{name}/accuracy"):
        cells[groups.MAJORITY, ""] = f"{majority:.1%}"
    if cells:
        console.say()
        console.table(["inference", *(column for column, _ in cells)], [[name, *cells.values()]])
        if f"{name}/seen" in after:
            # Scores from within the training have no entry, so their number of records is not known.
            records = entry["records"] - entry.get("chose_step", 0) if entry else None
            line = seen_line(seen, records).capitalize()
            console.say(f"{line}; these scores are those of the others." if has_rest else f"{line}.")


def _score(metrics: dict[str, float], name: str, score: str, form: str) -> str:
    """The score, with the share of outputs that had no answer if that share is large."""
    value = metrics.get(f"{name}/{score}")
    missing = {key.replace("_", " "): metrics.get(f"{name}/{key}", 0) for key in ("unreadable", "cut_off")}
    note = ", ".join(f"{share:.0%} {why}" for why, share in missing.items() if share >= 0.05)
    if value == 0 and sum(missing.values()) > 1 - 1e-9:
        return f"none ({note})"
    return _cell(value, form) + (f" ({note})" if note and value is not None else "")


def _held_out(record: dict[str, float], measure: str, source: str, form: str) -> str:
    """A rewarded source's loss is only minus its reward, and the two have one standard error."""
    main = "reward" if f"eval/reward/{source}" in record else "loss"
    value = None if measure == "loss" != main else record.get(f"eval/{measure}/{source}")
    error = record.get(f"eval/stderr/{source}")
    return _cell(value, form) + (f" ± {error:.3f}" if measure == main and error is not None else "")


def _plan(folder: RunFolder) -> dict[str, Any]:
    """The job is done by now, and must not fail over a table."""
    try:
        return folder.plan() if folder.plan_file.exists() else {}
    except Damaged as error:
        console.notice(str(error))
        return {}


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
