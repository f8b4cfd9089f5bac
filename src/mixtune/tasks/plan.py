"""Print what a run would train on."""

import math
from itertools import groupby

import numpy as np

from mixtune import console
from mixtune.config.compose import PACKAGE
from mixtune.config.schema import Config
from mixtune.config.training import Train
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.data.examples.records import count_list
from mixtune.data.prepared import PreparedSource
from mixtune.data.tokenizer import Tokenizer
from mixtune.mixing.schedule import Schedule

_MANY_EPOCHS = 4  # Repeating data is nearly as good as new data up to about here.
_HEAVY = 0.1  # The fraction of a source's examples whose truncation calls for a warning.
_FEW_STEPS = 10  # With fewer, the user is given settings for little data:
_STEPS_AN_EPOCH, _SMALL_EPOCHS, _SMALL_LR = 20, 3, 1e-4
_SHOWN = 300  # Characters of each part of the example.


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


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


def notes(config: Config, sources: dict[str, PreparedSource], schedule: Schedule) -> list[str]:
    """All that the user should know beyond the table."""
    found, epochs = list(schedule.notes), schedule.epochs
    for name, source in sources.items():
        own = list(source.warnings)
        if source.dropped:
            own.append(f"dropped: {count_list(source.dropped)}.")
        if source.truncated:
            own.append(
                f"{source.truncated:,} example(s) are truncated at train.seq_len={config.train.seq_len} and "
                f"lose {source.truncated_tokens:,} tokens."
            )
        lost = source.dropped.get("prompt longer than train.seq_len", 0)
        share = (source.truncated + lost) / (source.examples + source.holdout_examples + lost)
        if share >= _HEAVY:
            own.append(
                f"warning: {share:.0%} of its examples are truncated or too long. Raise train.seq_len."
            )
        if epochs[name] > _MANY_EPOCHS:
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
    return found + list(filter(None, [_too_short(config.train, trained, schedule.steps)]))


def show_brief(config: Config, sources: dict[str, PreparedSource], schedule: Schedule) -> None:
    shares, epochs = schedule.shares, schedule.epochs
    header = ["source", "examples", "tokens", "supervised", "rows", "packing", "share", "epochs"]
    rows = [
        [
            name,
            *(
                f"{count:,}"
                for count in (source.examples, source.tokens, source.supervised_tokens, source.rows)
            ),
            f"{source.tokens / (source.rows * config.train.seq_len):.1%}",
            _percent(shares[name]),
            f"{epochs[name]:,.2f}",
            *(
                f"{count:,}"
                for count in (source.holdout_examples, sum(source.dropped.values()), source.truncated)
            ),
        ]
        for name, source in sources.items()
    ]
    console.table([*header, "held out", "dropped", "truncated"], rows)
    console.say(
        f"{schedule.steps:,} step(s) of {schedule.batch_size:,} row(s) "
        f"of up to {config.train.seq_len:,} tokens."
    )
    for note in notes(config, sources, schedule):
        console.say(f"- {note}")


def show(config: Config, sources: dict[str, PreparedSource], schedule: Schedule) -> None:
    show_brief(config, sources, schedule)
    if len(schedule.stages) > 1:
        console.say()
        stages = schedule.stages
        console.table(
            ["share up to step", *(f"{stage['last_step']:,}" for stage in stages)],
            [[name, *(_percent(stage["shares"][name]) for stage in stages)] for name in sources],
        )
    tokenizer, _ = identify_tokenizer(config.model, config.cache_dir)
    for name, source in sources.items():
        console.say(f"\nAn example of '{name}'; the supervised part is in [[ ]]:")
        console.say("\n".join(f"  | {line}" for line in marked_example(source, tokenizer).split("\n")))


def marked_example(source: PreparedSource, tokenizer: Tokenizer) -> str:
    row = source.train.gather(np.array([source.first_row]))
    ids, supervised = row.ids[: row.lengths[0]].tolist(), row.supervised[: row.lengths[0]].tolist()
    shown, end, before = [], 0, ""
    for is_supervised, run in groupby(supervised):
        start, end = end, end + len(list(run))
        # Decoding from the start keeps the spaces and characters that span tokens.
        through = tokenizer.decode(ids[:end]).rstrip("\ufffd")
        text = through[len(before) :] if through.startswith(before) else tokenizer.decode(ids[start:end])
        before = through
        if len(text) > _SHOWN:
            text = f"{text[: _SHOWN // 2]} [...] {text[-_SHOWN // 2 :]}"
        shown.append(f"[[{text}]]" if is_supervised else text)
    return "".join(shown).rstrip("\n")
