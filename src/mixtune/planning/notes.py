"""Warnings about a run's data and length."""

import math
from collections import Counter

import numpy as np

from mixtune.config.compose import PACKAGE
from mixtune.config.training import Train
from mixtune.data.examples.records import count_list
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.schedule import Schedule

_MANY_EPOCHS = 4  # Repeating data is nearly as good as new data up to about here.
_HEAVY = 0.1  # The fraction of a source's examples whose truncation calls for a warning.
_LABELS_SHOWN = 10
_FEW_STEPS = 10  # With fewer, the user is given settings for little data:
_STEPS_AN_EPOCH, _SMALL_EPOCHS, _SMALL_LR = 20, 3, 1e-4


def _too_short(train: Train, sources: list[PreparedSource], steps: int) -> str | None:
    """The defaults suit large data. On a small file they make one update, and the model learns nothing."""
    # A small train.epochs makes few steps of large data too, and that is no lack of data.
    if train.steps or max(steps, sum(source.rows for source in sources) // train.batch_size) >= _FEW_STEPS:
        return None
    longest = max(int(source.train.locate(np.arange(source.rows))[1].max()) for source in sources)
    seq_len = min(train.seq_len, max(256, 1 << (longest - 1).bit_length()))
    rows = sum(-(-source.tokens // seq_len) if train.packing else source.rows for source in sources)
    batch_size = min(train.batch_size, max(1, rows // _STEPS_AN_EPOCH))
    epochs, lr = max(train.epochs, _SMALL_EPOCHS), max(train.lr, _SMALL_LR)
    better = {"seq_len": seq_len, "batch_size": batch_size, "epochs": epochs, "lr": lr}
    changed = [f"train.{name}={value:g}" for name, value in better.items() if value != getattr(train, name)]
    if not changed:
        return None
    return (
        f"warning: the run makes only {steps} update(s), as there is little data for steps this large. For "
        f"about {math.ceil(epochs * rows / batch_size)}, add: {' '.join(changed)}"
    )


def notes(train: Train, sources: dict[str, PreparedSource], schedule: Schedule) -> list[str]:
    """All that the user should know beyond the table."""
    found, epochs = list(schedule.notes), schedule.epochs
    if train.subset < 1:
        found.append(f"train.subset={train.subset:.3g} of the rows are used. The sizes are scaled to match.")
    for name, source in sources.items():
        own = list(source.warnings)
        if source.labels:
            common = dict(Counter(source.labels).most_common(_LABELS_SHOWN))
            others = f", and {len(source.labels) - len(common):,} more" * (len(source.labels) > len(common))
            own.append(f"its examples are: {count_list(common)}{others}.")
        if source.dropped:
            own.append(f"dropped: {count_list(source.dropped)}.")
        if source.truncated:
            own.append(
                f"{source.truncated:,} example(s) are truncated at train.seq_len={train.seq_len} and "
                f"lose {source.truncated_tokens:,} tokens."
            )
        lost = source.dropped.get("prompt longer than train.seq_len", 0)
        share = (source.truncated + lost) / (source.examples + source.holdout_examples + lost)
        if share >= _HEAVY:
            own.append(
                f"warning: {share:.0%} of its examples are truncated or too long. Raise train.seq_len."
            )
        if epochs[name] > _MANY_EPOCHS and not schedule.provisional:
            own.append(
                f"warning: it is repeated {epochs[name]:,.1f} times and may be memorised. Lower its "
                "weight, or shorten the run."
            )
        found += [f"source '{name}': {note}" for note in own]
    demo = [name for name, source in sources.items() if source.location.startswith(str(PACKAGE / "sample"))]
    if 0 < len(demo) < len(sources):
        found.append(
            f"warning: {', '.join(demo)} are the demo's sources. To train on yours alone, add mixture=none."
        )
    trained = [source for name, source in sources.items() if epochs[name]]
    return found + list(filter(None, [_too_short(train, trained, schedule.steps)]))
