"""Prepare the sources, choose the settings that are unset, schedule the run, and record all in plan.json."""

from typing import Any, NamedTuple

from mixtune.config import chosen
from mixtune.config.chosen import Choice, Choices
from mixtune.config.schema import Config
from mixtune.data import lengths
from mixtune.data.prepare import Tokenized, Versions
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.schedule import Schedule
from mixtune.models import locate
from mixtune.planning import display, record, settings
from mixtune.planning.notes import notes
from mixtune.runs import continuing, decision
from mixtune.runs.folder import RunFolder
from mixtune.tasks import infer


class Plan(NamedTuple):
    config: Config  # With its settings chosen.
    choices: Choices
    sources: dict[str, PreparedSource]
    schedule: Schedule
    versions: Versions
    longest_reply: int = 0

    def show(self) -> None:
        display.show_choices(self.choices)
        display.show_brief(self.config.train, self.sources, self.schedule)


def make(config: Config, versions: Versions, pinned: Config | None = None) -> Plan:
    """`pinned` is `config` at the model's commit, if the run is held to one."""
    pinned = pinned or config
    tokenized, choices = Tokenized(pinned, versions), Choices()
    measured = tokenized.lengths().values()
    info = None
    if config.train.seq_len is None or config.train.lr is None:
        info = locate.locate(pinned.model.name, pinned.model.revision, "model.name")
    if info and config.train.seq_len is None:
        choices["train.seq_len"] = lengths.row_length(measured, info.context)
        config = chosen.applied(config, choices)
    sources = tokenized.rows(config.train.seq_len)
    config, of_train, schedule = settings.choose(config, sources, info.width if info else None)
    choices = settings.of_sources(config, sources) | choices | of_train
    return Plan(config, choices, sources, schedule, versions, max(m.longest_reply for m in measured))


def prepare_and_plan(config: Config, folder: RunFolder, parent: RunFolder | None = None) -> Plan:
    versions = continuing.versions(config, folder, parent)
    plan = make(config, versions, continuing.pinned(config, folder))
    config, sources, schedule = plan.config, plan.sources, plan.schedule
    choices = plan.choices | infer.choose(config, folder, plan.longest_reply)
    config = chosen.applied(config, choices)
    # A continued run has its settings from its record, and their reasons too.
    began = {key: Choice(**choice) for key, choice in (continuing.noted(folder, "settings") or {}).items()}
    now = chosen.values(config)
    choices = {key: choice for key, choice in began.items() if now.get(key) in (None, choice.value)} | choices
    sections: dict[str, Any] = {"settings": chosen.to_dict(choices), "longest_reply": plan.longest_reply}
    if decided := continuing.decided(folder):
        schedule = decision.schedule(config, sources, decided)
        sections |= decision.for_plan(decided)
    elif schedule.provisional:
        config.sampler.implementation("pilot").check(config.train, sources)
        sections["provisional"] = True
    record.write(folder, sources, schedule, notes(config.train, sources, schedule), sections)
    return plan._replace(config=config, choices=choices, schedule=schedule)
