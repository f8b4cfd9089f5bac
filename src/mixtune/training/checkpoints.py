"""Checkpoints: one format for every backend and number of ranks.

A checkpoint is a folder `step-N` of safetensors files that hold whole fp32 tensors under
`<part>/<parameter name>`, and a `manifest.json`. Only rank 0 touches it. On disk the folder is renamed into
place; on an object store, which has no rename, the manifest is written last.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import fsspec
import safetensors
import safetensors.torch
import torch
import xxhash

from mixtune import console, files
from mixtune.config.training import Train
from mixtune.errors import JobFailed
from mixtune.training.backends import PARTS, Backend
from mixtune.training.device import total_memory
from mixtune.training.world import World

FORMAT_VERSION = 1
_FILE_BYTES = 64 * 2**20


def _digest(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


class Checkpoints:
    def __init__(self, location: str, train: Train, world: World) -> None:
        self.location, self.train, self.world = location, train, world
        self.is_local = "://" not in location
        self.fs, self.root = fsspec.url_to_fs(location, use_listings_cache=False)
        self._writer = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def _path(self, step: int) -> str:
        return f"{self.root}/step-{step:06d}"

    def _steps(self) -> list[int]:
        """Newest first."""
        names = self.fs.ls(self.root, detail=False) if self.fs.exists(self.root) else []
        found = (re.search(r"/step-(\d+)/?$", name) for name in names)
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def _manifest(self, step: int) -> dict[str, Any]:
        return json.loads(self.fs.cat_file(f"{self._path(step)}/manifest.json"))

    def check_writable(self) -> None:
        """Find out now, and not at the first save."""
        if self.world.is_main:
            try:
                if self.is_local:
                    Path(self.root).mkdir(parents=True, exist_ok=True)
                    for leftover in Path(self.root).glob(".step-*"):
                        shutil.rmtree(leftover)
                self.fs.pipe_file(f"{self.root}/.writable", b"")
                self.fs.rm(f"{self.root}/.writable")
            except Exception as error:  # Each store has errors of its own.
                raise JobFailed(f"cannot write checkpoints to {self.location}: {error!r}") from None

    def restore(self, backend: Backend) -> int:
        """Load the newest whole checkpoint, and return its step; 0 if there is none."""
        manifest = self.world.from_main(self._newest_whole() if self.world.is_main else None)
        if manifest is None:
            return 0
        tensors = self._tensors(manifest)
        for part in PARTS:
            for name, shape in backend.shapes.items():
                value = tensors(f"{part}/{name}") if self.world.is_main else torch.empty(shape)
                if value.shape != shape:
                    raise JobFailed(f"the checkpoint does not fit {name}; did the model's files change?")
                backend.write(name, part, self.world.broadcast(value))
            if part == "weight":
                backend.weights_written(manifest["step"])
        return manifest["step"]

    def _newest_whole(self) -> dict[str, Any] | None:
        for step in self._steps():
            if (damage := self._damage(step)) is None:
                return self._manifest(step)
            console.notice(f"checkpoint {self._path(step)} is damaged ({damage}) and is passed over.")
        return None

    def _damage(self, step: int) -> str | None:
        try:
            manifest = self._manifest(step)
        except (FileNotFoundError, ValueError):
            return "it has no readable manifest"
        files.check_version(manifest, FORMAT_VERSION, self._path(step))
        for name, entry in manifest["files"].items():
            path = f"{self._path(step)}/{name}"
            if not self.fs.exists(path) or self.fs.size(path) != entry["bytes"]:
                return f"{name} is missing or cut short"
            # Object stores keep checksums of their own.
            if self.is_local and _digest(path) != entry["xxh3"]:
                return f"{name} has changed"
        return None

    def _tensors(self, manifest: dict[str, Any]) -> Callable[[str], torch.Tensor]:
        """A look-up that holds one file at a time."""
        file_of = {key: name for name, entry in manifest["files"].items() for key in entry["tensors"]}
        held: dict[str, torch.Tensor] = {}

        def tensor(key: str) -> torch.Tensor:
            if key not in file_of:
                raise JobFailed(f"the checkpoint has no {key}; did the model's files change?")
            if key not in held:
                held.clear()
                path = f"{self._path(manifest['step'])}/{file_of[key]}"
                held.update(safetensors.torch.load(self.fs.cat_file(path)))
            return held.pop(key)

        return tensor

    def save(self, backend: Backend, step: int, eval_loss: float | None) -> None:
        """Copy the state out; it is written and published while training goes on."""
        self.wait()
        manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "step": step, "eval_loss": eval_loss}
        manifest["files"] = {}
        self._folder = ExitStack()
        if self.world.is_main:
            target = files.atomic(Path(self._path(step))) if self.is_local else tempfile.TemporaryDirectory()
            scratch = Path(self._folder.enter_context(target))  # type: ignore[arg-type]
            scratch.mkdir(exist_ok=True)
        # How far training may run ahead of the disk. On a CPU that memory is training's own.
        spare = total_memory(torch.device("cpu"), 1) // 8 if self.world.on_gpu else 0
        largest_file = _FILE_BYTES + 4 * max(shape.numel() for shape in backend.shapes.values())
        for tensors in self._gather(backend):
            self.wait(max(1, spare // largest_file))
            self._submit(self._write_file, scratch, tensors, manifest)
        if self.world.is_main:
            self._submit(self._publish, scratch, manifest)

    def _gather(self, backend: Backend) -> Iterator[dict[str, torch.Tensor]]:
        """Rank 0 gets one file's tensors at a time; the other ranks only take part."""
        tensors: dict[str, torch.Tensor] = {}
        size = 0
        for part in PARTS:
            for name in backend.shapes:
                value = backend.read(name, part)
                if self.world.is_main:
                    tensors[f"{part}/{name}"] = value.to(
                        "cpu", copy=True, memory_format=torch.contiguous_format
                    )
                    size += value.nbytes
                if size >= _FILE_BYTES:
                    yield tensors
                    tensors, size = {}, 0
        if tensors:
            yield tensors

    def _submit(self, function: Callable[..., None], *arguments: Any) -> None:
        earlier = self._pending[-1] if self._pending else None

        def guarded() -> None:
            if earlier is not None:
                earlier.result()  # After one failure, nothing more of this checkpoint is written.
            try:
                with ExitStack() as failing:
                    failing.push(self._folder)
                    function(*arguments)
                    failing.pop_all()
            except (OSError, safetensors.SafetensorError) as error:
                raise JobFailed(
                    f"cannot write a checkpoint to {self.location}: {error}. Earlier ones are untouched."
                ) from None

        self._pending.append(self._writer.submit(guarded))

    def _write_file(self, scratch: Path, tensors: dict[str, torch.Tensor], manifest: dict[str, Any]) -> None:
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):
            raise JobFailed(f"the weights are not finite after step {manifest['step']}. Lower train.lr.")
        file = scratch / f"tensors-{len(manifest['files']):05d}.safetensors"
        safetensors.torch.save_file(tensors, file)
        entry = {"bytes": file.stat().st_size, "xxh3": _digest(file), "tensors": list(tensors)}
        manifest["files"][file.name] = entry
        tensors.clear()
        if not self.is_local:
            self.fs.put_file(str(file), f"{self._path(manifest['step'])}/{file.name}")
            file.unlink()

    def _publish(self, scratch: Path, manifest: dict[str, Any]) -> None:
        if self.is_local:
            files.write_json(scratch / "manifest.json", manifest)
        else:
            self.fs.pipe_file(f"{self._path(manifest['step'])}/manifest.json", json.dumps(manifest).encode())
        self._folder.close()
        self._prune(manifest["step"])

    def _prune(self, newest: int) -> None:
        losses = {}
        for step in self._steps():
            try:
                if step <= newest:  # Any later one was passed over as damaged.
                    losses[step] = self._manifest(step)["eval_loss"]
            except (FileNotFoundError, ValueError):
                pass
        best = sorted((step for step in losses if losses[step] is not None), key=losses.__getitem__)
        keep = {*list(losses)[: self.train.keep_last], *best[: self.train.keep_best]}
        for step in set(self._steps()) - keep:
            if self.is_local:
                shutil.rmtree(Path(self._path(step)).rename(f"{self.root}/.step-{step}.removed"))
            else:
                self.fs.rm(self._path(step), recursive=True)

    def wait(self, leaving: int = 0) -> None:
        """Block until at most `leaving` writes are under way. A failed write is raised here."""
        while self._pending and (len(self._pending) > leaving or self._pending[0].done()):
            self._pending.popleft().result()

    def raise_if_failed(self) -> None:
        self.wait(len(self._pending))
