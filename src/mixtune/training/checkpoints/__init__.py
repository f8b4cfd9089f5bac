"""Checkpoints: one format for every backend and number of ranks.

A checkpoint is a folder `step-N` with a `manifest.json`, and safetensors files in which each rank has put its
pieces of the tensors `<part>/<parameter name>`. On disk the folder is renamed into place; on an object store,
which has no rename, the manifest is written last.
"""

import copy
import functools
import math
import os
import re
import shutil
import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

import fsspec
import torch

from mixtune.config.training import Train
from mixtune.errors import JobFailed, UserError
from mixtune.launch.world import World
from mixtune.models import wrappers
from mixtune.training.backends.base import Backend, Shards
from mixtune.training.checkpoints import manifests, reading, writing
from mixtune.training.device import total_memory
from mixtune.training.shards import Shard

_ROOM_ON_CPU = 2**26  # On a CPU, the staging copy competes with training for memory.


class WriteFailed(JobFailed):
    """The store did not take a checkpoint."""


class Stateful(Protocol):
    """What is saved and restored beside the tensors. Its state is JSON."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def steps_needed(self, state: dict[str, Any]) -> list[int]:
        """The earlier checkpoints without which that state is of no use."""


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


class Checkpoints:
    def __init__(self, location: str, train: Train, world: World, **stateful: Stateful) -> None:
        """Each of `stateful` is stored in the manifest under its name."""
        self.location, self.train, self.world = location, train, world
        self.is_local = "://" not in location
        self.fs, self.root = fsspec.url_to_fs(location, use_listings_cache=False)
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._released = threading.Event()
        self._released.set()
        self._group: Any = None  # Of the threads that write.
        self._all_have_access = False  # Whether every rank can use the location. If not, rank 0 does for all.
        self._losses: list[float] = []  # Of the checkpoints so far. Every rank has the same.
        self._stateful = stateful
        self.pinned: set[int] = set()  # Steps that are never removed.

    def keep(self, parts: Mapping[str, Stateful]) -> None:
        self._stateful |= parts

    def _path(self, step: int) -> str:
        return f"{self.root}/step-{step:06d}"

    def _steps(self) -> list[int]:
        """Newest first."""
        names = self.fs.ls(self.root, detail=False) if self.fs.exists(self.root) else []
        matches = (re.search(r"/step-(\d{6}|[1-9]\d{6,})/?$", name) for name in names)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _eval_losses(self, newest: int) -> dict[int, float | None]:
        """By step, newest first. Any checkpoint after `newest` was skipped as damaged."""
        losses = {}
        for step in self._steps():
            with suppress(manifests.Damaged):
                if step <= newest:
                    losses[step] = manifests.read(self.fs, self._path(step), step)["eval_loss"]
        return losses

    def is_among_best(self, eval_loss: float | None) -> bool:
        """Whether `train.keep_best` would keep a checkpoint with this loss."""
        keep = self.train.keep_best
        return eval_loss is not None and sum(loss <= eval_loss for loss in self._losses) < keep

    def check_writable(self) -> None:
        """A collective. Fail now if the location is not writable, and not at the first save."""
        world = self.world
        mark = f"{self.root}/.step-{world.from_main(uuid.uuid4().hex)}"
        if world.is_main:
            try:
                if self.is_local:
                    Path(self.root).mkdir(parents=True, exist_ok=True)
                    for leftover in Path(self.root).glob(".step-*"):
                        _remove(leftover)
                self.fs.pipe_file(mark, b"")
            except Exception as error:  # Each store has errors of its own.
                raise JobFailed(f"cannot write checkpoints to {self.location}: {error!r}") from None
        world.gather(None)
        reaches = False
        with suppress(Exception):
            if self.fs.exists(mark):
                self.fs.pipe_file(mark, b"")
                reaches = True
        self._all_have_access = all(world.gather(reaches))
        if world.is_main:
            self.fs.rm(mark)
        if self._all_have_access:
            self._group = world.side_group()
        else:
            world.notice(
                f"not all ranks can write to {self.location}, so checkpoints go through rank 0 while "
                "training waits. Shared storage is faster."
            )

    def restore(self, backend: Backend, last: float = math.inf, updates: int = 1) -> int:
        """Load the newest intact checkpoint up to step `last`, and return its step; 0 if there is none.

        The optimizer makes so many `updates` in a step."""
        if (manifest := self._newest_intact(last)) is None:
            return 0
        world, step = self.world, manifest["step"]
        for name, stateful in self._stateful.items():
            stateful.load_state_dict(manifest.get(name, {}))
        losses = self._eval_losses(step) if world.is_main else {}
        self._losses = [loss for loss in world.from_main(losses).values() if loss is not None]
        reads = self._all_have_access or world.is_main
        reader: Any = reads and reading.Reader(self.fs, self._path(step), manifest)
        names = self._stored_shapes(manifest, backend)
        for key, shape in backend.layout.items() if reads else ():
            reader.take_for(key, wrappers.text_only_name(key))  # As the second release trained some wrappers.
            if key.partition("/")[2] in names and reader.shapes.get(key) != shape:
                problem = f"does not fit {key}" if key in reader.shapes else f"has no {key}"
                raise JobFailed(f"the checkpoint {problem}; did the model's files change?")

        def fill(pieces: Shards) -> None:
            for key, shard in pieces.items():
                if key.partition("/")[2] not in names:
                    continue
                if self._all_have_access:
                    Shard(0, shard.values).take(reader.stretch(key, shard.start, shard.values.numel()))
                else:
                    empty = shard.values.new_empty(backend.layout[key], device="cpu")
                    shard.take(world.broadcast(reader.whole(key) if reads else empty))

        backend.load(fill, step * updates)
        return step

    def _stored_shapes(self, manifest: dict[str, Any], backend: Backend) -> dict[str, torch.Size]:
        """The backend's tensors, less those that the first release left out of an adapter."""
        stored = {key.partition("/")[2] for entry in manifest["files"].values() for key in entry["tensors"]}
        is_lora = all(".lora_" in name for name in stored)
        if not (manifests.is_of_first_release(manifest) and is_lora and stored < backend.shapes.keys()):
            return backend.shapes
        self.world.notice(
            "the adapter's added tokens or experts were frozen so far, and are trained from here."
        )
        return {name: shape for name, shape in backend.shapes.items() if name in stored}

    def _newest_intact(self, last: float) -> manifests.Manifest | None:
        """The newest undamaged checkpoint whose best step, if it needs one, is undamaged too."""
        world, checked = self.world, functools.cache(self._checked)
        steps = [step for step in self._steps() if step <= last] if world.is_main else []
        for step in world.from_main(steps):
            manifest, damage = checked(step)
            if damage:
                world.notice(f"checkpoint {self._path(step)} is damaged ({damage}) and is passed over.")
                continue
            if not (lost := [needed for needed in self._needed(manifest) if checked(needed)[1]]):
                return manifest
            world.notice(
                f"checkpoint {self._path(step)} is passed over, as that of its best step, {lost[0]}, is "
                f"damaged ({checked(lost[0])[1]}) and has to be trained again."
            )
        return None

    def _needed(self, manifest: manifests.Manifest) -> list[int]:
        parts = self._stateful.items()
        return [step for name, part in parts for step in part.steps_needed(manifest.get(name, {}))]

    def _checked(self, step: int) -> tuple[Any, str]:
        """The manifest, or else the damage. The ranks share the work of checking the files."""
        world, manifest, damage = self.world, None, ""
        readers = world.size if self._all_have_access else 1
        try:
            if world.rank < readers:
                manifest = manifests.read(self.fs, self._path(step), step)
                share = dict(list(manifest["files"].items())[world.rank :: readers])
                manifests.check_files(self.fs, self._path(step), manifest, share)
        except manifests.Damaged as error:
            damage = str(error)
        damage = max(world.gather(damage))
        return None if damage else world.from_main(manifest), damage

    def weights(self, step: int) -> dict[str, torch.Tensor]:
        """The weights of the best step, `step`."""
        try:
            return reading.weights(f"{self.location}/step-{step:06d}")
        except (UserError, JobFailed) as error:
            raise JobFailed(
                f"step {step} is the best, and cannot be exported: {error} Remove the later checkpoints to "
                "train those steps again, or take another with task=export export.model=CHECKPOINT."
            ) from None

    def save(self, backend: Backend, step: int, eval_loss: float | None) -> None:
        """A collective. The state is written while training goes on; see `wait_until_copied`."""
        self.wait()
        if eval_loss is not None:
            self._losses.append(eval_loss)
        manifest: manifests.Manifest = {
            "format_version": manifests.FORMAT_VERSION,
            "step": step,
            "eval_loss": eval_loss,
            "shapes": {key: list(shape) for key, shape in backend.layout.items()},
        }
        manifest |= {name: copy.deepcopy(part.state_dict()) for name, part in self._stateful.items()}
        if not self._all_have_access:
            with backend.gathered() as state:
                if self.world.is_main:
                    self._write(manifest, {key: Shard(0, whole) for key, whole in state.items()}, 0)
            return
        room, stream = _ROOM_ON_CPU, None
        if self.world.on_gpu:
            room = total_memory(torch.device("cpu"), int(os.environ.get("LOCAL_WORLD_SIZE", 1))) // 4
            torch.cuda.synchronize()
            stream = torch.cuda.Stream()  # So that the copies do not hold up training's kernels.
        self._released.clear()
        self._pending = self._thread.submit(self._write, manifest, backend.shards(), room, stream)

    def _write(self, manifest: manifests.Manifest, pieces: Shards, room: int, stream: Any = None) -> None:
        path = self._path(manifest["step"])
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                release = self._released.set
                writing.Writer(self.fs, path, self.is_local, manifest, pieces, room, release).save(
                    self._group
                )
            if self.world.is_main:
                self._prune(manifest["step"], self._needed(manifest))
        except OSError as error:
            raise WriteFailed(
                f"cannot write a checkpoint to {self.location}: {error}. Earlier ones are untouched."
            ) from None
        finally:
            self._released.set()

    def wait_until_copied(self) -> None:
        """Block until no save reads the state any more."""
        self._released.wait()

    def _prune(self, newest: int, needed: list[int]) -> None:
        losses = self._eval_losses(newest)
        best = [step for _, step in sorted((loss, step) for step, loss in losses.items() if loss is not None)]
        latest = list(losses)[: self.train.keep_last]
        keep = {*latest, *best[: self.train.keep_best], *needed, *self.pinned}
        for step in set(self._steps()) - keep:
            if self.is_local:
                _remove(Path(self._path(step)).rename(f"{self.root}/.step-{step}.removed"))
            else:
                self.fs.rm(self._path(step), recursive=True)

    def wait(self) -> None:
        """Block until the last save is published. A failed write is raised here."""
        pending, self._pending = self._pending, None
        if pending:
            # The thread holds the state until it turns to another task, which is after the result is set.
            self._thread.submit(lambda: None).result()
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()
