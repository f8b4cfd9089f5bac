"""Start the model on every rank: load it, test its fast paths, estimate memory, and wrap it in a backend."""

import dataclasses
import functools
import os
from typing import Any, NamedTuple

import torch

from mixtune import console
from mixtune.config.ranks import BackendConfig
from mixtune.config.schema import Config
from mixtune.config.training import Train
from mixtune.data.prepared import PreparedSource
from mixtune.data.tokenizer import Tokenizer, load_tokenizer
from mixtune.launch.world import World
from mixtune.models import allocator, classifier, hub_kernels, load, lora, quantize, shared_rows, trials
from mixtune.models import precision as precisions
from mixtune.objectives import base as objectives
from mixtune.objectives import reference
from mixtune.runs.folder import RunFolder
from mixtune.runs.teachers import Found
from mixtune.training import device as devices
from mixtune.training import optim
from mixtune.training.accumulation import Accumulator
from mixtune.training.backends import base as backends
from mixtune.training.generating import Generator
from mixtune.training.initial import InitialModel
from mixtune.training.live import LiveModel
from mixtune.training.sizing import advice
from mixtune.training.sizing.activations import Blueprint
from mixtune.training.sizing.beside import Beside
from mixtune.training.sizing.budget import Budget, Choice, Device
from mixtune.training.sizing.shape import GB, Shape

Sources = dict[str, PreparedSource]
_TRIAL_TOKENS = 48  # Of the data, on which a precision is tried.


class Started(NamedTuple):
    policy: Accumulator
    spec: load.Spec
    tokenizer: Tokenizer | None  # Only rank 0 has it.
    embeddings: load.Embeddings
    shape: Shape
    fingerprint: Any  # On rank 0, if the initial model's outputs are cached: all that they depend on.
    live: LiveModel | None  # If the run generates.
    generator: Generator | None  # If a source has prompts.
    initial: InitialModel | None


def start(
    config: Config,
    folder: RunFolder,
    world: World,
    sources: Sources,
    optimizer: optim.Recipe,
    teachers: Found,
) -> Started:
    tokenizer, spec = load_tokenizer(config.model) if world.is_main else None, load.Spec.of(config, sources)
    beside = Beside.of(config, sources, teachers)
    model, embeddings, fingerprint = _load(
        spec, config.train, world, tokenizer, config.caches_initial_outputs
    )
    shape = Shape.of(model)
    allocator.tune(world.device, 4 * shape.layer.total)
    kind, setup = objectives.find(config.objective), objectives.Setup.of(spec, embeddings)
    probe = functools.partial(kind.probe, setup=setup)
    precision, paths = _trials(config.train, world, model, list(sources.values()), probe)
    paths, notes = trials.for_backend(paths, model, config.backend)
    dtype = precisions.DTYPES[precision]
    quantize.apply(model, dtype, empty_init=not world.is_main)
    load.cast_frozen(model, dtype, empty_init=not world.is_main)
    samples = any(source.train.are_prompts for source in sources.values())
    live = LiveModel(model) if samples or config.train.score_every else None
    first = LiveModel(model) if beside.lends_initial else None
    blueprint = Blueprint(spec, shape, paths, embeddings, config.optimizer.kind, beside=beside)
    blueprint.unshareable = shared_rows.why_not(model, paths.packed)
    blueprint.check_shared_rows(config.backend.ranks_per_row, world.size)
    choice = _choose_backend(blueprint, config.train, config.backend, precision, world)
    train = dataclasses.replace(config.train, precision=precision)
    if train.compile:
        load.compile_layers(model)
    objective = kind(model, paths, dtype, train.compile, setup)
    for note in notes + objective.notes:
        world.notice(note)
    settings = config.backend.with_changes(kind=choice.backend)
    backend = backends.create(objective, optimizer, train, settings, world)
    devices.tune(world.device)
    if world.is_main:
        folder.write_setup(
            backend=choice.backend,
            world_size=world.size,
            parameters=shape.parameters,
            trainable_parameters=shape.trainable,
            parameters_per_rank=backend.local_parameters,
            precision=precision,
            micro_batch_tokens=choice.micro_batch_tokens,
            estimated_memory_gb=choice.memory.total / GB,
        )
        console.say(_describe(backend, optimizer, choice.micro_batch_tokens, choice.reason))
    splitter = objective.splitter(
        world.in_groups(settings.ranks_per_row), choice.micro_batch_tokens, train.micro_batch_size
    )
    about = [fingerprint, spec.adapter.kind, precision, world.device.type]
    if spec.model.quantize:
        about.append(spec.model.quantize)
    policy, generator = Accumulator(backend, splitter), None
    if live and samples:
        stop_ids = load.locate(spec.model).stop_ids(spec.model, tokenizer.stop_ids) if tokenizer else []
        generator = Generator(live, backend, world.from_main(stop_ids))
    initial = InitialModel(first, policy, beside.keeps_initial) if first else None
    return Started(policy, spec, tokenizer, embeddings, shape, about, live, generator, initial)


def _load(
    spec: load.Spec, train: Train, world: World, tokenizer: Tokenizer | None, is_cached: bool
) -> tuple[Any, load.Embeddings, Any]:
    """Rank 0, which alone has the tokenizer, reads the weights. The others follow its shapes.

    Where what it computes `is_cached`, rank 0 also gets a fingerprint of the model."""
    embeddings: Any = None
    located, is_compared = load.locate(spec.model), world.is_main and is_cached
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
        known = located.classes if spec.model.init == "pretrained" else []
        world.notice(classifier.describe(spec.heads, known))
    # A new adapter changes nothing yet, so runs that differ in theirs share a fingerprint.
    fingerprint: Any = is_compared and reference.fingerprint(model)
    _mark_quantized(model, spec, world)
    if spec.adapter.kind == "lora":
        wrapper = lora.add(model, spec, embeddings.new_ids, empty_init=not world.is_main)
        if located.adapter:
            fingerprint = is_compared and [reference.fingerprint(model), lora.describe(wrapper)]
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
            hint = f" With adapter=lora, model.quantize={stored} keeps it so."
            kept = hint if stored in quantize.BYTES else ""
            world.notice(f"this model is stored as {stored}, and is widened for training.{kept}")
        return
    names = world.from_main(quantize.choose(model, load.layers(model), kind) if world.is_main else [])
    modules = [model.get_submodule(name) for name in names]
    share = sum(layer.weight.numel() for layer in modules) / model.num_parameters()
    world.notice(f"{share:.0%} of the weights, those of the linear layers, are kept as {kind}.")
    for module in modules:
        # DoRA is initialised from the row norms. The trials would only be slowed by rounding.
        quantize.mark(module, kind, world.device, rounds=spec.adapter.dora and world.is_main)


def trial_ids(source: PreparedSource, train: Train) -> torch.Tensor:
    return torch.tensor(source.train.tokens[: min(_TRIAL_TOKENS, train.seq_len)].tolist())


def _trials(
    train: Train, world: World, model: Any, sources: list[PreparedSource], probe: trials.Probe
) -> tuple[str, trials.FastPaths]:
    ids = trial_ids(sources[0], train)
    result: Any = trials.on_host(model, ids, train, world.device, probe) if world.is_main else None
    precision, paths, notes = world.from_main(result)
    paths, device_notes = trials.on_device(paths, world.device, precisions.DTYPES[precision])
    for note in notes + device_notes:
        world.notice(note)
    return precision, paths


def _describe(backend: backends.Backend, optimizer: optim.Recipe, tokens: int, reason: str) -> str:
    train, world = backend.train, backend.world
    taken = [train.precision, f"up to {tokens:,} tokens a micro-batch"]
    taken += [*backend.objective.describe(train.precision), optimizer.name]
    if (sharers := backend.settings.ranks_per_row) > 1:
        taken.append(f"{sharers} ranks to a row")
    if train.compile:
        taken.append("compiled layers")
    why = f", because {reason}" if reason else ""
    where = f"{world.size} {world.device.type} process(es)"
    return f"Training with backend={backend.settings.description} on {where}{why}.\n  {', '.join(taken)}"


def _choose_backend(
    model: Blueprint, train: Train, backend: BackendConfig, precision: str, world: World
) -> Choice:
    """A collective. Rank 0 chooses for the smallest of the devices, and warns if that may be too small."""
    local = Device.of(world.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    device = min(world.gather(local), key=lambda d: d.memory)
    choice = None
    if world.is_main:
        if train.precision == "auto":  # The model failed the trial of any faster one, so none is advised.
            device = dataclasses.replace(device, fastest=precision)
        budget = Budget(model, train, backend, world.size, device)
        choice = budget.choose()
        if backend.device:
            world.notice(
                f"backend.device={backend.device} is only for task=plan. This training is sized for the "
                f"device that it runs on: {device.name}, with {device.memory / GB:.1f} GB."
            )
        if caveat := budget.usage(choice.backend).caveat:
            world.notice(caveat)
        if not choice.fits:
            remedies = advice.describe(advice.advise(budget))
            world.notice(f"a device may need {choice.memory.total / GB:.1f} GB. {remedies}")
    return world.gather(choice)[0]  # type: ignore[return-value]
