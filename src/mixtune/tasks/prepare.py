"""Prepare the sources, schedule the run, and record both in plan.json."""

from typing import Any

from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.samplers import adaptive
from mixtune.mixing.schedule import Schedule
from mixtune.planning import record
from mixtune.planning.notes import notes
from mixtune.runs import continuing, decision
from mixtune.runs.folder import RunFolder


def prepare_and_plan(config: Config, folder: RunFolder) -> tuple[dict[str, PreparedSource], Schedule]:
    sources = prepare(config, continuing.tokens_version(folder))
    sections: dict[str, Any] = {}
    if decided := continuing.decided(folder):
        schedule, sections = decision.schedule(config, sources, decided), decision.for_plan(decided)
    else:
        schedule = make_schedule(config.sampler, config.mixture, config.train, config.seed, sources)
        if schedule.provisional:
            adaptive.targets(config.train, sources)
            sections["provisional"] = True
    record.write(folder, sources, schedule, notes(config.train, sources, schedule), sections)
    return sources, schedule
