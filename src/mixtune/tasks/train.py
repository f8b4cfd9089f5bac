"""The training stage, as the parent sees it: start the ranks and follow their progress."""

import dataclasses

from mixtune import console
from mixtune.config import chosen
from mixtune.config.schema import Config
from mixtune.config.training import require_goal
from mixtune.errors import UserError
from mixtune.imports import load_target, require_extra
from mixtune.models import families, locate
from mixtune.runs import continuing, extending
from mixtune.runs.folder import RunFolder
from mixtune.runs.metrics import progress_bar
from mixtune.tasks import aiming, infer, interim
from mixtune.tasks.prepare import Plan
from mixtune.training.job import TrainingJob

_RANK_MAIN = "mixtune.tasks.ranks:main"


def check(config: Config, folder: RunFolder) -> None:
    if config.train.score_every and not folder.model.exists():
        continuing.check_scoring(interim.check(config, continuing.has_fixed_defaults(config, folder)), folder)
    may_select = config.train.tracks_best_step or (config.train.select is None and config.train.score_every)
    if may_select and not folder.metrics_file.exists():
        require_goal(config.train.select_by, config.train.select_goal, "train.select_goal")
    if config.optimizer._target_:
        load_target(config.optimizer._target_, "optimizer._target_")
    if config.model.quantize:
        require_extra("quantize", "model.quantize")
    if config.optimizer.kind == "adamw_8bit":
        require_extra("quantize", "optimizer=adamw_8bit")
    config.objective.check_environment()
    config.backend.check_environment()
    config.launcher.check_environment()
    if (config.train.checkpoint_uri or "").startswith("s3://"):
        require_extra("aws", "train.checkpoint_uri")


def check_model(config: Config) -> None:
    """Refuse a model that is missing or of the wrong kind, before its tokenizer is put to work."""
    info = locate.locate(config.model.name, config.model.revision, "model.name")
    info.check_suits(config.objective)
    if info.family == families.ENCODER:  # The default length is too much for most of these.
        info.check_length(config.train.seq_len, info.context)


def run(planned: Plan, folder: RunFolder) -> None:
    config, sources, schedule = planned.config, planned.sources, planned.schedule
    is_old = planned.versions.holdout == 1
    # A run of version 1 selected its step on all of the records, and still does when resumed.
    scores_half = config.selects_by_scores and not is_old
    if folder.model.exists():
        console.notice(f"training is already finished: {folder.model}")
    else:
        for name in config.train.eval_sources or ():
            if not len(sources[name].holdout):
                raise UserError(
                    f"train.eval_sources names '{name}', which has no holdout. Raise its holdout."
                )
        origin, scoring = extending.origin(config, folder, sources, schedule), interim.digest(config, is_old)
        further = {"settings": chosen.to_dict(planned.choices), "holdout_version": planned.versions.holdout}
        further |= {"teachers": planned.teachers} if planned.teachers else {}
        id, config = continuing.record(
            config, folder, sources, schedule, origin=origin and vars(origin), scoring=scoring, **further
        )
        if origin:  # As a fraction of the longer run, the warm-up would not be over yet.
            train = dataclasses.replace(config.train, warmup=origin.warmup)
            config = dataclasses.replace(config, train=train)
        opened = [source.to_dict() for source in sources.values()]
        job = TrainingJob(config, folder.path, id, opened, schedule, origin, scores_half, planned.teachers)
        if config.train.score_every and not is_old:
            own = dataclasses.replace(config, inference=dataclasses.replace(config.inference, model=None))
            job.seen = None if (seen := infer.job(own, folder).seen()) is None else sorted(seen)
        if schedule.provisional and config.aims_at_scores:
            job.scored = aiming.scored(config, sources)
        with progress_bar(folder, schedule.steps):
            config.launcher.run_ranks(_RANK_MAIN, job, config.backend.ranks, folder.path)
    selected = folder.selected()
    last = selected or (folder.metrics() or [{}])[-1]
    # The summary of a finished run outlasts the end of a damaged metrics.jsonl.
    if last.get("step", 0) < folder.summary()["metrics"].get("step", 0):
        return
    # A score on the records that chose the step is the highest of several, and no estimate of the model's.
    biased = (f"{config.inference.name}/",) if scores_half else ()
    metrics = {name: value for name, value in last.items() if name != "rows" and not name.startswith(biased)}
    best = {"selected_step": selected["step"]} if selected else {}
    folder.update_summary(**folder.setup(), **best, metrics=metrics)
