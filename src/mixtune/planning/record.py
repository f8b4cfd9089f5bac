"""Write plan.json."""

from typing import Any

from mixtune import files
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.schedule import Schedule
from mixtune.redaction import redact
from mixtune.runs.folder import PLAN_VERSION, RunFolder


def write(
    folder: RunFolder,
    sources: dict[str, PreparedSource],
    schedule: Schedule,
    notes: list[str],
    sections: dict[str, Any],
) -> None:
    shares, epochs = schedule.shares, schedule.epochs  # Each is computed for all sources at once.
    described = {
        name: {
            "examples": source.examples,
            "tokens": source.tokens,
            "supervised_tokens": source.supervised_tokens,
            "rows": source.rows,
            "weight": shares[name],
            "epochs": epochs[name],
            "dropped": source.dropped,
            "truncated": source.truncated,
            "truncated_tokens": source.truncated_tokens,
            "unknown_tokens": source.unknown_tokens,
            "split": source.split,
            "holdout_examples": source.holdout_examples,
            "cached": source.cached,
            "location": redact(source.location),
            "fingerprint": source.fingerprint,
            **({"labels": source.labels} if source.labels else {}),
        }
        for name, source in sources.items()
    }
    plan = {
        "format_version": PLAN_VERSION,
        "steps": schedule.steps,
        "sources": described,
        "stages": schedule.stages,
        "notes": [redact(note) for note in notes],
    }
    files.write_json(folder.plan_file, plan | sections)
