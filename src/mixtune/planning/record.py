"""Write plan.json, with its warnings about the data and the length of the run."""

from collections import Counter
from typing import Any

from mixtune import files
from mixtune.config.compose import PACKAGE
from mixtune.config.training import Train
from mixtune.data.examples.records import count_list
from mixtune.data.prepared import NO_ROOM, TOO_LONG, PreparedSource
from mixtune.mixing.schedule import Schedule
from mixtune.redaction import redact
from mixtune.runs.folder import PLAN_VERSION, RunFolder

_MANY_EPOCHS = 4  # Repeating data is nearly as good as new data up to about here.
_HEAVY = 0.1  # The fraction of a source's examples whose truncation calls for a warning.
_LABELS_SHOWN = 10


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
            "holdout_fingerprint": source.holdout_fingerprint,
            "cache": source.train.to_dict(),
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


def notes(train: Train, sources: dict[str, PreparedSource], schedule: Schedule) -> list[str]:
    """All that the user should know beyond the table."""
    lines, epochs = list(schedule.notes), schedule.epochs
    if train.subset < 1:
        lines.append(f"train.subset={train.subset:.3g} of the rows are used. The sizes are scaled to match.")
    for name, source in sources.items():
        remarks = list(source.warnings)
        if source.labels:
            common = dict(Counter(source.labels).most_common(_LABELS_SHOWN))
            hidden = len(source.labels) - len(common)
            others = f", and {hidden:,} more" if hidden else ""
            remarks.append(f"its examples are: {count_list(common)}{others}.")
        if source.dropped:
            remarks.append(f"dropped: {count_list(source.dropped)}.")
        if source.truncated:
            remarks.append(
                f"{source.truncated:,} example(s) are truncated at train.seq_len={train.seq_len} and "
                f"lose {source.truncated_tokens:,} tokens."
            )
        lost = source.dropped.get(TOO_LONG, 0) + source.dropped.get(NO_ROOM, 0)
        share = (source.truncated + lost) / (source.examples + source.holdout_examples + lost)
        if share >= _HEAVY:
            remarks.append(
                f"warning: {share:.0%} of its examples are truncated or too long. Raise train.seq_len."
            )
        # The best step guards against too long a run, but not against one source that outpaces the others.
        limit = max(_MANY_EPOCHS, 1.5 * train.epochs if train.select == "best" and train.epochs else 0)
        if epochs[name] > limit and not schedule.provisional:
            remarks.append(
                f"warning: it is repeated {epochs[name]:,.1f} times and may be memorised. Lower its "
                "weight, or shorten the run."
            )
        lines += [f"source '{name}': {note}" for note in remarks]
    demo = [name for name, source in sources.items() if source.location.startswith(str(PACKAGE / "sample"))]
    if 0 < len(demo) < len(sources):
        lines.append(
            f"warning: {', '.join(demo)} are the demo's sources. To train on yours alone, add mixture=none."
        )
    return lines
