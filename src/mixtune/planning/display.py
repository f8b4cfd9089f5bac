"""Print a plan."""

from itertools import groupby
from typing import Any

import numpy as np

from mixtune import console
from mixtune.config.chosen import Choices
from mixtune.config.objective import Format
from mixtune.config.overrides import override
from mixtune.config.training import Train
from mixtune.data import form as forms
from mixtune.data.prepared import PreparedSource
from mixtune.data.tokenizer import Tokenizer
from mixtune.mixing.batches import gather
from mixtune.mixing.schedule import Schedule
from mixtune.planning.record import notes

_SHOWN = 300  # Characters of each part of the example.
_VERDICTS = {
    forms.CHOSEN: "chosen",
    forms.REJECTED: "rejected",
    forms.DESIRABLE: forms.GOOD,
    forms.UNDESIRABLE: forms.BAD,
}


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def show_choices(choices: Choices) -> None:
    if choices:
        console.say("Chosen for this run; set a key to overrule it:")
        settings = {override(key, choice.value): choice.reason for key, choice in choices.items()}
        width = max(map(len, settings))
        console.say("".join(f"  {setting:<{width}}  {reason}\n" for setting, reason in settings.items()))


def show_brief(train: Train, sources: dict[str, PreparedSource], schedule: Schedule) -> None:
    shares, epochs = schedule.shares, schedule.epochs
    header = ["source", "examples", "tokens", "supervised", "rows", "packing", "share", "epochs"]
    rows = []
    for name, source in sources.items():
        sizes = (source.examples, source.tokens, source.supervised_tokens, source.rows)
        packing = min(1, (source.tokens - source.overflow) / (source.rows * train.seq_len))
        is_open = schedule.provisional and shares[name]
        drawn = ["?", "?"] if is_open else [_percent(shares[name]), f"{epochs[name]:,.2f}"]
        lost = (source.holdout_examples, sum(source.dropped.values()), source.truncated)
        cells = [*(f"{n:,}" for n in sizes), f"{packing:.1%}"]
        if source.train.are_prompts:
            cells[2] = cells[4] = "-"
        rows.append([name, *cells, *drawn, *(f"{n:,}" for n in lost)])
    console.table([*header, "held out", "dropped", "truncated"], rows)
    console.say(
        f"{schedule.steps:,} step(s) of {schedule.batch_size:,} row(s) of up to {train.seq_len:,} tokens, "
        f"at a peak learning rate of {train.lr:g}."
    )
    for note in notes(train, sources, schedule):
        console.say(f"- {note}")


def show_stages(schedule: Schedule) -> None:
    if len(schedule.stages) > 1:
        console.say()
        stages = schedule.stages
        console.table(
            ["share up to step", *(f"{stage['last_step']:,}" for stage in stages)],
            [[name, *(_percent(stage["shares"][name]) for stage in stages)] for name in schedule.names],
        )


def show_examples(sources: dict[str, PreparedSource], tokenizer: Tokenizer, examples: Format) -> None:
    for name, source in sources.items():
        row = gather([source.train], np.zeros(1), np.array([source.first_row]))
        tags = list(row.per_piece.get("tag", [forms.SUPERVISED]))
        names = {forms.class_tag(label): f"class '{label}'" for label in source.labels} | _VERDICTS
        is_marked = examples not in (Format.TEXTS, Format.CLASSES)
        legend = "; the supervised part is in [[ ]]" if is_marked else ""
        legend = "; the model writes the reply" if source.train.are_prompts else legend
        for piece in range(2 if tags[0] == forms.CHOSEN else 1):
            at = slice(row.starts[piece], row.starts[piece] + row.lengths[piece])
            kind = f" ({names[tags[piece]]})" if tags[piece] in names else ""
            console.say(f"\nAn example of '{name}'{kind}{legend}:")
            text = _marked(row.ids[at].tolist(), (row.supervised[at] & is_marked).tolist(), tokenizer)
            console.say("\n".join(f"  | {line}" for line in text.split("\n")))


def _marked(ids: list[int], supervised: list[bool], tokenizer: Tokenizer) -> str:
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


def show_resources(needs: dict[str, Any]) -> None:
    """`needs` is from `resources.estimate`."""
    setup, memory, host, disk = (needs[name] for name in ("setup", "memory", "host_memory", "disk"))
    reason = f" ({setup['backend_reason']})" if setup["backend_reason"] else ""
    console.say(
        f"\nMemory per device: about {memory['total_gb']:.2f} GB of {memory['device_gb']:.1f} GB "
        f"({setup['device']}), with backend={setup['backend']}{reason} on {setup['world_size']} process(es), "
        f"{setup['precision']}, and {setup['micro_batch_tokens']:,} tokens a micro-batch."
    )
    names = ("weights", "gradients", "optimizer", "activations", "buffers")
    parts = {name: memory[f"{name}_gb"] for name in names}
    parts |= {
        name: memory[f"{name}_gb"] for name in ("sampling", "teachers", "process") if memory[f"{name}_gb"]
    }
    console.table(["part", "size"], [[name, _size(size)] for name, size in parts.items()])
    if parts.keys() & {"sampling", "teachers"}:
        console.say("- The peak is below the sum, as sampling, teachers and the update take turns.")
    elif sum(parts.values()) - memory["total_gb"] >= 0.01:
        console.say(
            "- The peak is below the sum: a step is one micro-batch, so gradients replace activations."
        )
    for note in memory["notes"]:
        console.say(f"- {note}")
    others = f", and {_size(host['other_rank_gb'])} for each other rank" if setup["world_size"] > 1 else ""
    console.say(f"Host memory: at least {_size(host['rank_0_gb'])} for rank 0{others}.")
    console.say(
        f"Disk: up to {_size(disk['total_gb'])}. The cache takes {_size(disk['token_cache_gb'])}, "
        f"{disk['checkpoints_kept']} checkpoint(s) {_size(disk['checkpoints_gb'])}, and the export "
        f"{_size(disk['export_gb'])}."
    )
    if not memory["fits"]:
        console.say(f"That will not fit in the {memory['usable_gb']:.1f} GB that a training may use.")
        console.say(memory["remedy"])


def _size(gigabytes: float) -> str:
    return f"{gigabytes:,.1f} GB" if gigabytes >= 1 else f"{gigabytes * 1024:,.1f} MB"
