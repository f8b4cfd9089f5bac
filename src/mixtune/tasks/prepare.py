"""Prepare the sources, schedule the run, and record both in plan.json."""

from mixtune import files
from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.schedule import Schedule
from mixtune.redaction import redact
from mixtune.runs import continuing
from mixtune.runs.folder import PLAN_VERSION, RunFolder
from mixtune.tasks import plan


def prepare_and_plan(config: Config, folder: RunFolder) -> tuple[dict[str, PreparedSource], Schedule]:
    sources = prepare(config, continuing.tokens_version(folder))
    schedule = make_schedule(config.sampler, config.mixture, config.train, config.seed, sources)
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
            "split": source.split,
            "holdout_examples": source.holdout_examples,
            "cached": source.cached,
            "location": redact(source.location),
            "fingerprint": source.fingerprint,
        }
        for name, source in sources.items()
    }
    files.write_json(
        folder.plan_file,
        {
            "format_version": PLAN_VERSION,
            "steps": schedule.steps,
            "sources": described,
            "stages": schedule.stages,
            "notes": [redact(note) for note in plan.notes(config, sources, schedule)],
        },
    )
    return sources, schedule
