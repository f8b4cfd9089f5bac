"""One job: the stages of a task, in order, in one run folder."""

import dataclasses
from contextlib import ExitStack, nullcontext
from typing import Any

from mixtune import console
from mixtune.config.schema import Config
from mixtune.data import labels
from mixtune.errors import JobFailed, UserError
from mixtune.inference.entries import read_through
from mixtune.report import results
from mixtune.runs import base, benchmarks, continuing, status
from mixtune.runs.folder import TRAIN, RunFolder
from mixtune.tasks import benchmark, infer, preload, prepare, remote, snapshots, train
from mixtune.tracking.tracker import Tracker, tracking_uri


def run(
    config: Config,
    folder: RunFolder,
    command: list[str],
    parent: RunFolder | None = None,
    run_name: str | None = None,
) -> dict[str, Any]:
    """Run or continue `config.task` in `folder`, and return its summary. `command` would continue it."""
    if remote.is_wanted(config, folder):
        return _run_elsewhere(config, folder, command, Tracker(config.tracking, folder, parent, run_name))
    if config.inference.baseline and config.task == "run" and (reason := infer.why_no_baseline(config)):
        console.notice(f"inference.baseline is skipped, as {reason}.")
        config = dataclasses.replace(config, inference=dataclasses.replace(config.inference, baseline=False))
    if config.task in ("run", "train") and not folder.model.exists():
        preload.for_training(config.launcher, config.adapter)
    if scores(config) and config.inference.is_local:
        preload.for_inference()
    with folder.claim(), ExitStack() as stack:
        config = continuing.as_begun(config, folder, parent)
        scored, checkpoint = stack.enter_context(infer.readable(config, folder))
        # Refusals come first, so that a refused command leaves the folder as it was.
        check(scored, folder)
        if config.task in ("plan", "prepare"):
            prepare.run(config, folder, command, parent)
            return folder.summary()
        recorded = continuing.to_record(config, folder)
        folder.write_config(recorded)
        owns = not config.only_scores or not folder.training_file.exists()
        with (
            Tracker(recorded.tracking, folder, parent, run_name, owns),
            status.command(folder, command, owns),
        ):
            if not config.only_scores:
                planned = prepare.prepare_and_plan(config, folder, parent)
                folder.write_config(scored := planned.config)
                _train(planned, folder, command)
            if scores(config):
                _infer(scored, folder, checkpoint=checkpoint)
            elif config.task == "run" and config.inference.is_on and not config.benchmarks:
                console.notice("there is nothing to score, as inference.data.path is not set.")
            if config.benchmarks:
                with status.stage(folder, benchmarks.NAME):
                    benchmark.run(scored, folder, checkpoint)
    results.show(folder, recorded.inference, tracking_uri(recorded.tracking))
    return folder.summary()


def _run_elsewhere(config: Config, folder: RunFolder, command: list[str], tracker: Tracker) -> dict[str, Any]:
    config.launcher.check_environment()
    with folder.claim():
        begun = continuing.as_begun(config, folder)
        if folder.summary().get("remote") == remote.identity(config) and is_finished(begun, folder):
            console.say(f"{folder.path} is finished, so no machine is started.")
            notice_changed_data(begun, folder)
            tracker.catch_up(config.tracking.patience)
        else:
            with infer.readable(begun, folder) as (scored, _):
                check(scored, folder)  # Before a machine is paid for.
            remote.run(config, folder, command, tracker)
    return folder.summary()


def _train(planned: prepare.Plan, folder: RunFolder, command: list[str]) -> None:
    config = continuing.pinned(planned.config, folder)
    folder.update_summary(training_command=command)
    planned.show()
    heads = labels.heads(config.objective.examples, config.mixture, planned.sources)
    if heads and scores(config) and (scoring := infer.job(config, folder)).will_train:
        scoring.check_labels(heads[0].classes, len(heads) > 1)
    if scores(config) and config.inference.baseline:
        before = dataclasses.replace(config.inference, name=config.inference.baseline_name, model=None)
        try:
            _infer(dataclasses.replace(config, inference=before), folder, model=config.model.name)
        except (UserError, JobFailed) as error:
            if "inference.baseline" not in planned.choices:
                raise
            # Nobody asked for it, so it must not stand in the way of the training.
            console.notice(f"there is no score before training: {error}")
    with status.stage(folder, TRAIN):
        train.run(planned._replace(config=config), folder)


def _infer(
    config: Config, folder: RunFolder, model: str | None = None, checkpoint: str | None = None
) -> None:
    stage = f"inference/{config.inference.name}"
    with nullcontext() if config.inference.is_dry_run else status.stage(folder, stage):
        infer.job(config, folder, checkpoint).run(model)


def scores(config: Config) -> bool:
    wanted = config.inference.is_on and config.inference.data.location is not None
    return config.task == "infer" or (config.task == "run" and wanted)


def is_finished(config: Config, folder: RunFolder) -> bool:
    """The same job may be asked for more: a baseline, a real run after a dry one, or fewer errors."""
    summary, inference = folder.summary(), config.inference
    needed = [folder.config_file] if config.only_scores else [folder.config_file, folder.plan_file]
    if summary["status"] != "finished" or not all(path.exists() for path in needed):
        return False
    names = [inference.name] if scores(config) else []
    if names and inference.baseline and config.task == "run" and not infer.why_no_baseline(config):
        names.append(inference.baseline_name)
    allowed = 0 if inference.retry_errors else inference.max_errors
    return all(entry and entry.get("errors", 0) <= allowed for entry in map(summary["inference"].get, names))


def notice_changed_data(config: Config, folder: RunFolder) -> None:
    """For a finished job of a sweep or a search, which is not run again."""
    try:
        if not config.only_scores:
            continuing.check(config, folder)
        # A checkpoint never changes, and reading one takes long.
        if scores(config) and snapshots.step_of(config.inference.model) is None:
            infer.job(config, folder).check_unchanged()
    except UserError as error:
        # Its config is the same, so the reason is its data; the advice that follows is for a single run.
        reason = " ".join(line.strip() for line in str(error).splitlines()[1:-1]) or error
        console.notice(f"{folder.path} is kept as it is ({reason}). Remove it to run the job again.")


def check(config: Config, folder: RunFolder) -> None:
    if kind := folder.summary().get("kind"):
        raise UserError(f"{folder.path} holds a {kind}, not a run. Choose another hydra.run.dir.")
    for name in (config.model.name, config.inference.model):
        base.check_adapter(name, config.cache_dir)
    if not config.only_scores:
        if not config.mixture.sources:
            raise UserError("mixture.sources is empty. Choose a mixture, such as mixture=file.")
        continuing.check(config, folder)
    if config.task in ("run", "train", "plan") and not folder.model.exists():
        train.check_model(continuing.pinned(config, folder))
    if config.task in ("run", "train"):
        train.check(config, folder)
    if config.benchmarks:
        benchmark.check(config, folder)
    if scores(config):
        infer.job(config, folder).check()
    elif config.task == "plan" and scores(dataclasses.replace(config, task="run")):
        read_through(config.inference, before_training=True)
