"""Load the sources' teachers, and put their transforms around the objective's."""

import dataclasses
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mixtune.config.schema import Config
from mixtune.config.sources import BASE
from mixtune.config.training import Train
from mixtune.launch.world import World
from mixtune.models import lazy, load, trials
from mixtune.models.precision import DTYPES
from mixtune.objectives.decoder import DecoderObjective
from mixtune.objectives.micro_batches import MicroBatch
from mixtune.objectives.teaching import Answering, Teacher, Teaching
from mixtune.objectives.transforms import Origin, Transform
from mixtune.runs.teachers import Found
from mixtune.training.model import Started, trial_ids
from mixtune.training.sizing.beside import spec_of


class _Frozen(DecoderObjective):
    def summed_loss(self, batch: MicroBatch, upstream: float) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError("a teacher only gives its states")


@dataclasses.dataclass
class _Loader:
    """Each rank has the whole teacher."""

    spec: load.Spec
    train: Train
    world: World
    ids: torch.Tensor  # Some of the data, on which a precision is tried.
    kept: _Frozen | None = None

    @contextmanager
    def lent(self, stays: bool) -> Iterator[_Frozen]:
        model = self.kept or self._load()
        self.kept = model if stays else self.kept
        try:
            yield model
        finally:
            if model is not self.kept:
                model.to("meta")  # Its hooks and patched methods refer to each other.
                gc.collect()
                torch.cuda.empty_cache()

    def _load(self) -> _Frozen:
        world, train = self.world, dataclasses.replace(self.train, kernels="eager")
        model = load.build(self.spec, 0).requires_grad_(False)
        tried: Any = (
            trials.on_host(model, self.ids, train, world.device, trials.probe) if world.is_main else None
        )
        precision, paths, notes = world.from_main(tried)
        paths, more = trials.on_device(paths, world.device, DTYPES[precision])
        for note in notes + more:
            world.notice(f"for the teacher {self.spec.model.name}: {note}")
        load.cast_frozen(model, DTYPES[precision], empty_init=False)
        return _Frozen(lazy.settle(model, world.device).to(world.device), paths, DTYPES[precision]).eval()


def transforms(config: Config, found: Found, started: Started, origin: Origin) -> list[Transform]:
    """All of the run's, in order."""
    objective, world = started.policy.backend.objective, started.policy.world
    own, sources = objective.transforms(origin), list(origin.sources.values())
    by_name: dict[str, Teacher] = {}
    if initial := started.initial:
        by_name[BASE] = Teacher(BASE, started.fingerprint, lambda _: initial.lent())
    teachers: dict[int, Teacher] = {}
    for at, source in enumerate(config.mixture.sources.values()):
        if name := source.teacher:
            if name not in by_name:
                ids = trial_ids(sources[at], config.train)
                loader = _Loader(spec_of(config, found[name]), config.train, world, ids)
                identity = [found[name]["identity"], config.train.precision, world.device.type]
                by_name[name] = Teacher(name, identity, loader.lent)
            teachers[at] = by_name[name]
    if not teachers:
        return own
    assert isinstance(objective, DecoderObjective)
    asking = [at for at in teachers if sources[at].train.are_prompts]
    return [*([Answering(origin, asking)] if asking else []), *own, Teaching(origin, teachers, objective)]
