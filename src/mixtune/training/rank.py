"""What every rank runs, from the job that the parent sent to the exported model."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch

from mixtune import console, files
from mixtune.config.objective import PREFERENCES
from mixtune.config.schema import Config
from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.data.tokenizer import Tokenizer, load_tokenizer
from mixtune.errors import JobFailed, UserError
from mixtune.imports import hide_deepspeed
from mixtune.mixing import steering
from mixtune.mixing.samplers import adaptive
from mixtune.mixing.schedule import Schedule
from mixtune.models import classifier, hub_kernels, load, lora, quantize, trials
from mixtune.models import precision as precisions
from mixtune.runs import continuing, decision
from mixtune.runs.folder import RunFolder
from mixtune.training import backends, objectives, optim, references, sizing
from mixtune.training import device as devices
from mixtune.training.accumulation import Accumulator
from mixtune.training.checkpoints import Checkpoints
from mixtune.training.checkpoints.space import DiskSpace
from mixtune.training.loop import Loop
from mixtune.training.pilot import Pilot
from mixtune.training.result import Result
from mixtune.training.sizing import startup
from mixtune.training.sizing.activations import Blueprint
from mixtune.training.world import World, join, leave

_TRIAL_TOKENS = 48  # Of the data, on which a precision is tried.
_SMALL_FILES = 2**16  # The least that an export takes beside its weights.


def main(job: dict[str, Any]) -> None:
    config, folder = Config.from_dict(job["config"]), RunFolder(job["folder"])
    devices.allow_for_varying_shapes(config.train.seq_len)
    if config.backend.kind != "deepspeed":
        hide_deepspeed()
    optimizer = optim.create(config.optimizer, config.train)
    optimizer.check_backend(config.backend.kind)
    world = join(needs_group=config.backend.kind not in ("auto", "single"))
    sources = _open_shared(job, config, folder, world)
    tokenizer = load_tokenizer(config.model) if world.is_main else None
    spec = load.Spec.of(config, {source.name: source for source in sources})
    try:
        _train(job, config, spec, folder, world, sources, optimizer, tokenizer)
    except torch.OutOfMemoryError:
        raise JobFailed(
            f"rank {world.rank} ran out of device memory, where smaller micro-batches would not help. Try "
            "more devices with backend=fsdp, or adapter=lora; task=plan gives an estimate and further advice."
        ) from None
    leave(world)


def _train(
    job: dict[str, Any],
    config: Config,
    spec: load.Spec,
    folder: RunFolder,
    world: World,
    sources: list[PreparedSource],
    optimizer: optim.Recipe,
    tokenizer: Tokenizer | None,
) -> None:
    """All that is on the device is dropped when this returns."""
    checkpoints = Checkpoints(folder.checkpoint_location(config.train), config.train, world)
    checkpoints.check_writable()
    model, embeddings, fingerprint = _model(spec, config.train, world, tokenizer)
    loop = _assemble(job, config, spec, folder, world, sources, model, embeddings, optimizer, checkpoints)
    if config.objective.kind in PREFERENCES:
        about = [fingerprint, spec.adapter.kind, loop.train.precision, world.device.type]
        about += filter(None, [spec.model.quantize])
        loop.references = references.References(loop.accumulator, config.cache_dir, about)
    # These two need the weights as they were before the first step.
    if loop.schedule.provisional:
        _steer(config, loop)
    loop.gather_references()
    done = checkpoints.restore(loop.backend)
    if not done and job["origin"]:
        done = _take_over(job["origin"], loop)
    elif done or (world.is_main and folder.metrics_file.exists()):
        world.notice(f"continuing after step {done}." if done else "there is no checkpoint; starting again.")
    result = Result(config, spec, embeddings, tokenizer, loop)
    loop.score = functools.partial(result.scores, job["scorer"]) if config.train.score_every else None
    result.export(loop.run(done))
    loop.backend.close()


def _take_over(origin: dict[str, Any], loop: Loop) -> int:
    """Load the state and the metrics of the run in `train.extend`, and return the step that they are of."""
    other, last = RunFolder(str(loop.train.extend)), origin["last"]
    if origin.get("id") not in (None, continuing.noted(other, "id")):
        raise UserError(
            f"train.extend: {other.path} no longer holds the run that this one began to extend. Put that "
            "back, or start a new run in another hydra.run.dir."
        )
    if not (done := Checkpoints(origin["checkpoints"], loop.train, loop.world).restore(loop.backend, last)):
        raise UserError(
            f"train.extend: {origin['checkpoints']} has no checkpoint up to step {last}, after which the "
            "rate of one of the two runs decays. Train longer, or lower train.decay."
        )
    if loop.train.judges:
        loop.measured(done)  # A wrong train.select_by shows now, and not after the training.
    if loop.world.is_main:
        lines = (json.dumps(record) + "\n" for record in other.metrics() if record["step"] <= done)
        files.write_text(loop.folder.metrics_file, "".join(lines))
    loop.world.notice(f"going on from step {done} of {other.path}.")
    return done


def _steer(config: Config, loop: Loop) -> None:
    """Give the loop the schedule that a pilot chooses."""
    world, sources = loop.world, dict(zip(loop.schedule.names, loop.sources, strict=True))
    # Ray restarts the ranks with the job as it was first sent, when there may be a decision by now.
    decided = world.from_main(decision.read(loop.folder) if world.is_main else None)
    if decided is None:
        world.notice("choosing the shares in a pilot, whose steps are undone afterwards.")
        pilot = Pilot(loop, adaptive.targets(config.train, sources))
        findings = pilot.findings()
        stages = steering.arrange(steering.amounts(findings, pilot.run), findings, pilot.run)
        decided = world.from_main(decision.make(config.mixture, loop.schedule, stages, findings, pilot.cost))
    loop.schedule = decision.schedule(config, sources, decided)
    if world.is_main:
        decision.store(loop.folder, decided, loop.schedule)


def _open_shared(
    job: dict[str, Any], config: Config, folder: RunFolder, world: World
) -> list[PreparedSource]:
    """Open the token shards, and check on the way that every rank sees what must be shared."""
    missing, sources = [], []
    if not folder.training_file.exists() or files.read_json(folder.training_file)["id"] != job["id"]:
        missing.append(f"the run folder {folder.path} (hydra.run.dir)")
    try:
        sources = [PreparedSource.from_dict(source) for source in job["sources"].values()]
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


def _assemble(
    job: dict[str, Any],
    config: Config,
    spec: load.Spec,
    folder: RunFolder,
    world: World,
    sources: list[PreparedSource],
    model: Any,
    embeddings: load.Embeddings,
    optimizer: optim.Recipe,
    checkpoints: Checkpoints,
) -> Loop:
    shape = sizing.Shape.of(model)
    devices.tune_allocator(world.device, 4 * shape.layer.total)
    kind, setup = objectives.find(config.objective.kind), objectives.Setup.of(spec, embeddings)
    precision, paths = _trials(
        config.train, world, model, sources, functools.partial(kind.probe, setup=setup)
    )
    paths, notes = trials.for_backend(paths, model, config.backend)
    dtype = precisions.DTYPES[precision]
    quantize.apply(model, dtype, empty_init=not world.is_main)
    load.cast_frozen(model, dtype, empty_init=not world.is_main)
    blueprint = Blueprint(spec, shape, paths, embeddings, config.optimizer.kind)
    choice = startup.choose(blueprint, config.train, config.backend, precision, world)
    config = dataclasses.replace(
        config,
        train=dataclasses.replace(config.train, precision=precision),
        backend=dataclasses.replace(config.backend, kind=choice.backend),
    )
    tokens, reason = choice.micro_batch_tokens, choice.reason
    if config.train.compile:
        load.compile_layers(model)
    objective = kind(model, paths, dtype, config.train.compile, setup)
    for note in notes + objective.notes:
        world.notice(note)
    backend = backends.create(objective, optimizer, config.train, config.backend, world)
    devices.tune(world.device)
    if world.is_main:
        folder.write_setup(
            backend=config.backend.kind,
            world_size=world.size,
            parameters=shape.parameters,
            trainable_parameters=shape.trainable,
            parameters_per_rank=backend.local_parameters,
            precision=precision,
            micro_batch_tokens=tokens,
            estimated_memory_gb=choice.memory.total / sizing.GB,
        )
        console.say(_describe(config, world, objective, optimizer, tokens, reason))
    splitter = objective.splitter(world, tokens, config.train.micro_batch_size)
    accumulator = Accumulator(backend, splitter, len(sources))
    schedule = Schedule.from_dict(job["schedule"])
    local = Path(checkpoints.root) if checkpoints.is_local else None
    checkpoint_bytes = backend.state_bytes
    space = DiskSpace(folder.path, local, 4 * shape.parameters + _SMALL_FILES, checkpoint_bytes)
    return Loop(
        config.train,
        config.seed,
        world,
        folder,
        sources,
        schedule,
        backend,
        accumulator,
        checkpoints,
        shape,
        space,
    )


def _model(
    spec: load.Spec, train: Train, world: World, tokenizer: Tokenizer | None
) -> tuple[Any, load.Embeddings, Any]:
    """Rank 0, which alone has the tokenizer, reads the weights. The others follow its shapes.

    Rank 0 of a preference run also gets a fingerprint of the model."""
    embeddings: Any = None
    found, is_compared = load.locate(spec.model), world.is_main and spec.objective.kind in PREFERENCES
    if tokenizer is not None:
        model = load.build(spec, tokenizer.vocab_size)
        embeddings = load.embeddings_of(model, spec, tokenizer)
    embeddings = world.from_main(embeddings)
    if tokenizer is None:
        model = load.build(spec, embeddings.rows, empty_init=True, tied=embeddings.tied)
    if embeddings.new_ids and spec.model.init == "pretrained":
        world.notice(
            f"{len(embeddings.new_ids)} token(s) are new to the model; their embeddings are trained."
        )
    if spec.heads:
        world.notice(classifier.describe(spec.heads, found.classes * (spec.model.init == "pretrained")))
    # A new adapter changes nothing yet, so runs that differ in theirs share a fingerprint.
    fingerprint: Any = is_compared and references.fingerprint(model)
    _mark_quantized(model, spec, world)
    if spec.adapter.kind == "lora":
        wrapper = lora.add(model, spec, embeddings.new_ids, empty_init=not world.is_main)
        if found.adapter:
            fingerprint = is_compared and [references.fingerprint(model), lora.describe(wrapper)]
            world.notice(f"going on from the adapter {spec.model.name}: {lora.describe(wrapper)}.")
    if train.activation_checkpointing:
        load.enable_activation_checkpointing(model)
    for buffer in model.buffers():
        buffer.data = world.broadcast(buffer.data).cpu()
    return model, embeddings, fingerprint


def _mark_quantized(model: Any, spec: load.Spec, world: World) -> None:
    if (method := load.locate(spec.model).stored_as) in hub_kernels.WIDENED:
        world.notice(f"this model is stored as {method}, and is widened for training. So is its export.")
    if not (kind := spec.model.quantize):
        for stored in quantize.stored_kinds(model):
            kept = f" With adapter=lora, model.quantize={stored} keeps it so." * (stored in quantize.BYTES)
            world.notice(f"this model is stored as {stored}, and is widened for training.{kept}")
        return
    names = world.from_main(quantize.choose(model, load.layers(model), kind) if world.is_main else [])
    modules = [model.get_submodule(name) for name in names]
    share = sum(each.weight.numel() for each in modules) / model.num_parameters()
    world.notice(f"{share:.0%} of the weights, those of the linear layers, are kept as {kind}.")
    for module in modules:
        # DoRA starts from the lengths of the rows. The trials would only be slowed by rounding.
        quantize.mark(module, kind, world.device, rounds=spec.adapter.dora and world.is_main)


def _trials(
    train: Train, world: World, model: Any, sources: list[PreparedSource], probe: trials.Probe
) -> tuple[str, trials.FastPaths]:
    ids = torch.tensor(sources[0].train.tokens[: min(_TRIAL_TOKENS, train.seq_len)].tolist())
    found: Any = trials.on_host(model, ids, train, world.device, probe) if world.is_main else None
    precision, paths, notes = world.from_main(found)
    paths, device_notes = trials.on_device(paths, world.device, precisions.DTYPES[precision])
    for note in notes + device_notes:
        world.notice(note)
    return precision, paths


def _describe(
    config: Config,
    world: World,
    objective: objectives.Objective,
    optimizer: optim.Recipe,
    tokens: int,
    reason: str,
) -> str:
    backend = config.backend.kind + (
        f" (ZeRO-{config.backend.stage})" if config.backend.kind == "deepspeed" else ""
    )
    taken = [
        config.train.precision,
        f"up to {tokens:,} tokens a micro-batch",
        *objective.describe(config.train.precision),
        optimizer.name,
        *["compiled layers"] * config.train.compile,
    ]
    why = f", because {reason}" if reason else ""
    where = f"{world.size} {world.device.type} process(es)"
    return f"Training with backend={backend} on {where}{why}.\n  {', '.join(taken)}"
