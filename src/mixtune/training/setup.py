"""What every rank does, from the job that the parent sent to the exported model."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import torch

from mixtune import console, files
from mixtune.config.schema import Config
from mixtune.data.prepared import PreparedSource
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import Interrupted, JobFailed, UserError
from mixtune.export import hf
from mixtune.imports import hide_deepspeed
from mixtune.launch import stop
from mixtune.launch.world import AllRanksFailed, World, join, leave
from mixtune.mixing.batches import Batch
from mixtune.mixing.calibration import Brief, Scored
from mixtune.models import lazy, load
from mixtune.objectives.transforms import Origin, Transform
from mixtune.runs import continuing, extending
from mixtune.runs.folder import RunFolder
from mixtune.scoring.groups import Rewarder
from mixtune.training import device as devices
from mixtune.training import model, optim, teachers
from mixtune.training.backends.base import WEIGHT
from mixtune.training.best_step import BestStep, Record
from mixtune.training.checkpoints import Checkpoints
from mixtune.training.checkpoints.space import DiskSpace
from mixtune.training.course import Course
from mixtune.training.evaluate import Evaluator, held_out
from mixtune.training.job import TrainingJob
from mixtune.training.loop import Loop
from mixtune.training.model import Sources, Started
from mixtune.training.saving import Saver
from mixtune.training.stepper import Stepper

_SMALL_FILES = 2**16  # The least that an export takes beside its weights.


class Scorer(Protocol):
    """For `train.score_every`. Training may not import inference, so `tasks/` passes this in."""

    def dtype(self, device: torch.device, trained_in: torch.dtype) -> torch.dtype: ...

    def __call__(self, model: Any, spec: load.Spec, tokenizer: Tokenizer) -> dict[str, float]: ...


def train(job: TrainingJob, scorer: Scorer | None, rewarder: Rewarder | None = None) -> None:
    config = job.config
    devices.allow_for_varying_shapes(config.train.seq_len)
    if not config.backend.imports_deepspeed:
        hide_deepspeed()
    optimizer = optim.create(config.optimizer, config.train)
    optimizer.check_backend(config.backend.kind)
    world = join(config.backend.needs_process_group)
    try:
        _train(job, world, _open_shared(job, world), optimizer, scorer, rewarder)
    except torch.OutOfMemoryError:
        raise JobFailed(
            f"rank {world.rank} ran out of device memory, where smaller micro-batches would not help. Try "
            "more devices with backend=fsdp, or adapter=lora; task=plan gives an estimate and further advice."
        ) from None
    leave(world)


def _train(
    job: TrainingJob,
    world: World,
    sources: Sources,
    recipe: optim.Recipe,
    scorer: Scorer | None,
    rewarder: Rewarder | None,
) -> None:
    """Returning from this frees all device memory."""
    config, folder, schedule = job.config, RunFolder(job.folder), job.schedule
    best_step = BestStep(config.train)
    location = folder.checkpoint_location(config.train)
    checkpoints = Checkpoints(location, config.train, world, standing=best_step)
    checkpoints.check_writable()
    started = model.start(config, folder, world, sources, recipe, job.teachers)
    backend = started.policy.backend
    origin = Origin(
        config.cache_dir,
        started.fingerprint,
        sources,
        list(config.mixture.trained),
        [name for name, source in config.mixture.sources.items() if source.is_rewarded],
        schedule.steps,
        started.generator.generating if started.generator else None,
        rewarder,
        started.initial.logprobs if started.initial else None,
    )
    transforms = teachers.transforms(config, job.teachers, started, origin)
    checkpoints.keep(_stateful(transforms))
    stepper = Stepper(started.policy, transforms, config.seed, checkpoints.wait_until_copied)

    # These two need the weights as they were before the first step.
    scored = Scored.from_dict(job.scored) if job.scored else None
    brief = Brief.of(config, schedule, sources, scored)
    course = Course(config, folder, stepper, brief)
    for notice in stepper.start(_AllBatches(config, course, sources, world)):
        world.notice(notice)
    checkpoints.keep({"course": course} if course.steering else {})

    steps = schedule.steps
    evaluator = Evaluator(backend.train, steps, stepper, sources, best_step)
    if scorer:
        evaluator.score = functools.partial(_score, started, scorer)
    done = checkpoints.restore(backend, updates=config.objective.updates_per_step)
    if not done and job.origin:
        done = _load_extended_run(job.origin, folder, evaluator)
    elif done or (world.is_main and folder.metrics_file.exists()):
        world.notice(f"continuing after step {done}." if done else "there is no checkpoint; starting again.")
    local = Path(checkpoints.root) if checkpoints.is_local else None
    space = DiskSpace(folder.path, local, 4 * started.shape.parameters + _SMALL_FILES, backend.state_bytes)
    if world.is_main:
        space.check(config.train, done, steps)

    saver = Saver(config.train, steps, backend, checkpoints, best_step, space)
    loop = Loop(backend.train, folder, list(sources), course, stepper, evaluator, saver, started.shape)
    last = loop.run(done)
    _export(started, last, best_step, checkpoints, folder, config.cache_dir)
    backend.close()


def _stateful(transforms: list[Transform]) -> dict[str, Transform]:
    return {transform.state_name: transform for transform in transforms if transform.state_name}


class _AllBatches:
    """Every batch of the run, held-out ones first. A transform that reads them gets a progress bar."""

    def __init__(self, config: Config, course: Course, sources: Sources, world: World) -> None:
        self._train, self._course, self._world = config.train, course, world
        self._sources = list(sources.values())

    def __iter__(self) -> Iterator[Batch]:
        yield from held_out(self._sources, self._train, self._world.size)
        batches = self._course.all_batches()
        steps, hidden = self._course.schedule.steps, not self._world.is_main
        with console.progress("references", steps, "step", iterable=batches, disable=hidden) as bar:
            yield from bar


def _score(started: model.Started, scorer: Scorer, step: int) -> dict[str, float]:
    """A collective, in which rank 0 runs the live model. If that fails, every rank raises."""
    assert started.live
    backend, scores, error = started.policy.backend, {}, None
    dtype = scorer.dtype(backend.world.device, backend.objective.compute_dtype)
    with started.live.whole(backend, dtype, keeps=started.tokenizer is not None) as live:
        try:
            with stop.deferred(False):  # It may take longer than a scheduler waits for the checkpoint.
                scores = scorer(live, started.spec, started.tokenizer) if started.tokenizer else {}
        except Interrupted:
            error = ""
        except (UserError, JobFailed) as failure:
            error = f"train.score_every: step {step} could not be scored: {failure}"
    if backend.world.on_gpu:  # The peak is reported as the training's, and FSDP plans by it.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(backend.world.device)
    scores, error = backend.world.from_main((scores, error))
    if error is not None:
        raise AllRanksFailed(error) if error else Interrupted()
    return scores


def _load_extended_run(origin: extending.Origin, folder: RunFolder, evaluator: Evaluator) -> int:
    """Load the state and the metrics of the run in `train.extend`, and return the step that they are of."""
    train, backend, world = evaluator.train, evaluator.stepper.backend, evaluator.stepper.world
    other = RunFolder(str(train.extend))
    if origin.id not in (None, continuing.noted(other, "id")):
        raise UserError(
            f"train.extend: {other.path} no longer holds the run that this one began to extend. Put that "
            "back, or start a new run in another hydra.run.dir."
        )
    checkpoints = Checkpoints(origin.checkpoints, train, world, **_stateful(evaluator.stepper.transforms))
    updates = backend.objective.settings.updates_per_step
    if not (done := checkpoints.restore(backend, origin.last, updates)):
        raise UserError(
            f"train.extend: {origin.checkpoints} has no checkpoint up to step {origin.last}, after which the "
            "rate of one of the two runs decays. Train longer, or lower train.decay."
        )
    if train.tracks_best_step:
        evaluator.measure(done)  # A wrong train.select_by shows now, and not after the training.
    if world.is_main:
        lines = (json.dumps(record) + "\n" for record in other.metrics() if record["step"] <= done)
        files.write_text(folder.metrics_file, "".join(lines))
    world.notice(f"going on from step {done} of {other.path}.")
    return done


def _open_shared(job: TrainingJob, world: World) -> Sources:
    """Open the token shards, and check on the way that every rank sees what must be shared."""
    config, folder, missing, sources = job.config, RunFolder(job.folder), [], {}
    if not folder.training_file.exists() or files.read_json(folder.training_file)["id"] != job.id:
        missing.append(f"the run folder {folder.path} (hydra.run.dir)")
    try:
        sources = {source["name"]: PreparedSource.from_dict(source) for source in job.sources}
    except JobFailed:
        missing.append(f"the token cache {config.cache_dir} (cache_dir)")
    if os.path.isabs(config.model.name) and not Path(config.model.name).is_dir():
        missing.append(f"the model {config.model.name} (model.name)")
    for rank, unseen in enumerate(world.gather(missing)):
        if unseen:
            raise UserError(
                f"rank {rank} cannot see {' or '.join(unseen)}. Use storage that all nodes share."
            )
    return sources


def _export(
    started: Started, last: int, best_step: BestStep, saved: Checkpoints, folder: RunFolder, cache_dir: str
) -> None:
    """A collective: export the step that `train.select` asks for.

    Only rank 0 gets the weights, and no rank holds more than one whole tensor."""
    backend, world, selected = started.policy.backend, started.policy.world, best_step.selected
    with ExitStack() as sending:
        if selected is not None and selected != last:
            weights = saved.weights(selected) if world.is_main else {}
        else:
            state = sending.enter_context(backend.gathered())
            weights = {name: state[f"{WEIGHT}/{name}"] for name in backend.shapes if world.is_main}
        if started.spec.adapter.kind == "lora":  # These are few, and the others need not wait for the merge.
            weights = {name: lazy.read(value) for name, value in weights.items()}
            sending.close()
        buffers = hf.buffers_of(backend.objective.model)
        trained = hf.Trained(started.embeddings, weights, buffers, world.device)
        if started.tokenizer is not None:
            if best_step.best:
                _announce(best_step, best_step.best, last, folder)
            hf.export(started.spec, folder, started.tokenizer, trained, cache_dir)


def _announce(best_step: BestStep, best: Record, last: int, folder: RunFolder) -> None:
    is_exported, by = best_step.selected is not None, best_step.metric(best)
    folder.write_training(selected=best if is_exported else None)
    where = "and is exported" if is_exported else "but train.select=last exports the last"
    console.notice(f"step {best['step']} of {last} has the best {by}, {best[by]:.4g}, {where}.")
    first = folder.before_training()
    if by in first and best_step.is_better(first, best):
        console.notice(f"the model was better before training, when {by} was {first[by]:.4g}.")
