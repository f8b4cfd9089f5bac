"""Prepare the sources, choose the settings that are unset, schedule the run, and record all in plan.json."""

import dataclasses
from typing import Any, NamedTuple

from mixtune import console, files
from mixtune.config import chosen, keys
from mixtune.config.chosen import Choice, Choices
from mixtune.config.objective import SamplingConfig
from mixtune.config.schema import Config
from mixtune.data import lengths
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.data.prepare import Tokenized, Versions
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError
from mixtune.launch import devices
from mixtune.mixing.calibration import Brief
from mixtune.mixing.schedule import Schedule
from mixtune.models import locate
from mixtune.planning import display, record, settings
from mixtune.planning.record import notes
from mixtune.runs import continuing, decision, teachers
from mixtune.runs.folder import RunFolder
from mixtune.runs.teachers import Found
from mixtune.tasks import infer, prompts


class Plan(NamedTuple):
    config: Config  # With its settings chosen.
    choices: Choices
    sources: dict[str, PreparedSource]
    schedule: Schedule
    versions: Versions
    longest_reply: int
    teachers: Found

    def show(self) -> None:
        display.show_choices(self.choices)
        display.show_brief(self.config.train, self.sources, self.schedule)


def make(
    config: Config, versions: Versions, pinned: Config | None = None, known: Found | None = None
) -> Plan:
    """`pinned` is `config` at the model's commit, if the run is held to one. `known` are its teachers."""
    pinned = pinned or config
    tokenized, choices = Tokenized(pinned, versions), Choices()
    by_source, details = tokenized.lengths(), tokenized.details()
    measured, info, found = by_source.values(), None, teachers.find(pinned, by_source, known)
    if not details and (unused := keys.stated(config.objective).keys() & SamplingConfig.__annotations__):
        console.notice(f"no source has only prompts, so objective.{min(unused)} has no effect.")
    contexts = {name: teacher["context"] for name, teacher in found.items() if teacher["context"]}
    if config.train.seq_len is None or config.train.lr is None or details:
        info = locate.locate(pinned.model.name, pinned.model.revision, "model.name")
        shortest = min(filter(None, [info.context, *contexts.values()]), default=None)
        info = dataclasses.replace(info, context=shortest)
    if info and details:
        choices |= prompts.choose(pinned, details, by_source, info.context)
        config = chosen.applied(config, choices)
    if info and config.train.seq_len is None:
        choices["train.seq_len"] = lengths.row_length(measured, info.context)
        config = chosen.applied(config, choices)
    for name, context in contexts.items():
        if context < config.train.seq_len:
            raise UserError(f"the teacher {name} takes only {context:,} tokens. Lower train.seq_len to that.")
    sources = tokenized.rows(config.train.seq_len, config.objective.reply_tokens)
    config, of_train, schedule = settings.choose(config, sources, info.width if info else None)
    choices = settings.of_sources(config, sources) | choices | of_train
    return Plan(config, choices, sources, schedule, versions, max(m.longest_reply for m in measured), found)


def prepare_and_plan(config: Config, folder: RunFolder, parent: RunFolder | None = None) -> Plan:
    versions = continuing.versions(config, folder, parent)
    plan = make(config, versions, continuing.pinned(config, folder), continuing.teachers(config, folder))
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
        if not config.aims_at_scores:
            brief = Brief.of(config, schedule, sources)
            config.sampler.implementation("pilot").check(brief)
        sections["provisional"] = True
    record.write(folder, sources, schedule, notes(config.train, sources, schedule), sections)
    return plan._replace(config=config, choices=choices, schedule=schedule)


def run(config: Config, folder: RunFolder, command: list[str], parent: RunFolder | None) -> None:
    """`task=prepare`, and `task=plan`, which also shows what a run would train on and what it would need."""
    is_new = not folder.holds_run()
    plan = prepare_and_plan(config, folder, parent)
    if is_new:
        folder.write_config(plan.config)
        folder.update_summary(status="finished", command=command)
    plan.show()
    if config.task == "plan":
        _preview(plan, folder)
    console.say(f"\nThe plan is in {folder.plan_file}")


def _preview(plan: Plan, folder: RunFolder) -> None:
    config, sources, schedule = plan.config, plan.sources, plan.schedule
    from mixtune.tasks import audit  # A training has no use for it.

    display.show_stages(schedule)
    tokenizer, _ = identify_tokenizer(config.model, config.cache_dir)
    display.show_examples(sources, tokenizer, config.objective.examples)
    audit.preview(config)
    if (
        config.inference.data.location
        and not config.inference.model
        and (seen := infer.job(config, folder).seen())
    ):
        console.say(f"- Training would see {len(seen):,} of the records to score. They will be scored apart.")
    # These import torch, for which the tables above need not wait.
    from mixtune.models.load import Spec
    from mixtune.planning import resources
    from mixtune.training.sizing.activations import Blueprint
    from mixtune.training.sizing.beside import Beside

    model = Blueprint.of(Spec.of(config, sources), tokenizer, config.optimizer.kind)
    model.beside = Beside.of(config, sources, plan.teachers)
    if config.train.kernels == "stock":  # The others all keep the same tensors.
        model.paths = dataclasses.replace(model.paths, kernels="stock")
    budget = resources.budget_for(
        model, config.train, config.backend, devices.gpu_count(), config.launcher.planned_ranks
    )
    taught = [
        name
        for name, x in config.mixture.trained.items()
        if x.teacher and not sources[name].train.are_prompts
    ]
    needs = resources.estimate(budget, sources, schedule.steps, taught)
    files.write_json(folder.plan_file, files.read_json(folder.plan_file) | needs)
    display.show_resources(needs)
