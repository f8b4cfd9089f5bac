"""Checkpoints: one format for every backend and number of ranks.

A checkpoint is a folder `step-N` of safetensors files that hold whole fp32 tensors under
`<part>/<parameter name>`, and a `manifest.json`. Only rank 0 touches it. On disk the folder is renamed into
place; on an object store, which has no rename, the manifest is written last.
"""

import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import safetensors
import safetensors.torch
import torch

from mixtune import console, files
from mixtune.config.training import Train
from mixtune.errors import JobFailed
from mixtune.training.backends import Backend
from mixtune.training.checkpoints import manifests
from mixtune.training.device import total_memory
from mixtune.training.world import World

_FILE_BYTES = 64 * 2**20


class WriteFailed(JobFailed):
    """The store did not take a checkpoint."""


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


class Checkpoints:
    def __init__(self, location: str, train: Train, world: World) -> None:
        self.location, self.train, self.world = location, train, world
        self.is_local = "://" not in location
        self.fs, self.root = fsspec.url_to_fs(location, use_listings_cache=False)
        self._writer = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._losses: list[float] = []  # Of the checkpoints so far. Every rank has the same.

    def _path(self, step: int) -> str:
        return f"{self.root}/step-{step:06d}"

    def _steps(self) -> list[int]:
        """Newest first."""
        names = self.fs.ls(self.root, detail=False) if self.fs.exists(self.root) else []
        found = (re.search(r"/step-(\d{6}|[1-9]\d{6,})/?$", name) for name in names)
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def _eval_losses(self, newest: int) -> dict[int, float | None]:
        """Of each checkpoint with a manifest, newest first. Any after `newest` was passed over as damaged."""
        losses = {}
        for step in self._steps():
            with suppress(manifests.Damaged):
                if step <= newest:
                    losses[step] = manifests.read(self.fs, self._path(step), step)["eval_loss"]
        return losses

    def is_among_best(self, eval_loss: float | None) -> bool:
        """Whether `train.keep_best` would keep a checkpoint with this loss."""
        return (
            eval_loss is not None and sum(loss <= eval_loss for loss in self._losses) < self.train.keep_best
        )

    def check_writable(self) -> None:
        """Find out now, and not at the first save."""
        if self.world.is_main:
            try:
                if self.is_local:
                    Path(self.root).mkdir(parents=True, exist_ok=True)
                    for leftover in Path(self.root).glob(".step-*"):
                        _remove(leftover)
                self.fs.pipe_file(f"{self.root}/.writable", b"")
                self.fs.rm(f"{self.root}/.writable")
            except Exception as error:  # Each store has errors of its own.
                raise JobFailed(f"cannot write checkpoints to {self.location}: {error!r}") from None

    def restore(self, backend: Backend) -> int:
        """Load the newest whole checkpoint, and return its step; 0 if there is none."""
        manifest = self.world.from_main(self._newest_whole() if self.world.is_main else None)
        if manifest is None:
            return 0
        losses = self._eval_losses(manifest["step"]) if self.world.is_main else {}
        self._losses = [loss for loss in self.world.from_main(losses).values() if loss is not None]
        backend.load_state_dict(self._state_dict(manifest, backend), manifest["step"])
        return manifest["step"]

    def _state_dict(self, manifest: dict[str, Any], backend: Backend) -> Iterator[tuple[str, torch.Tensor]]:
        """Rank 0 reads each tensor, and sends it to the others."""
        tensors, shapes = self._tensors(manifest), self._stored_shapes(manifest, backend)
        for part in backend.parts:
            for name, shape in shapes.items():
                value = tensors(f"{part}/{name}") if self.world.is_main else torch.empty(shape)
                if value.shape != shape:
                    raise JobFailed(f"the checkpoint does not fit {name}; did the model's files change?")
                yield f"{part}/{name}", self.world.broadcast(value)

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

    def _newest_whole(self) -> dict[str, Any] | None:
        for step in self._steps():
            try:
                manifest = manifests.read(self.fs, self._path(step), step)
                manifests.check_files(self.fs, self._path(step), manifest)
                return manifest
            except manifests.Damaged as damage:
                console.notice(f"checkpoint {self._path(step)} is damaged ({damage}) and is passed over.")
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
        self._write(self._gather(backend), backend, step, eval_loss)

    def save_last(self, backend: Backend, step: int, eval_loss: float | None) -> None:
        """Save and wait. A failed write only gets a notice, as the model is still to be exported."""
        gathered = self._gather(backend)
        with self._forgiving():
            self._write(gathered, backend, step, eval_loss)
            self.wait()
        deque(gathered, maxlen=0)  # After a failure, the other ranks are still sending.

    def settle(self) -> None:
        """Wait for the writes under way, once training is over."""
        with self._forgiving():
            self.wait()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except WriteFailed as error:
            self._pending.clear()
            console.notice(f"{error} Training is over, so the model is exported all the same.")

    def _write(
        self,
        gathered: Iterator[dict[str, torch.Tensor]],
        backend: Backend,
        step: int,
        eval_loss: float | None,
    ) -> None:
        self._losses += [] if eval_loss is None else [eval_loss]
        self.wait()
        manifest: manifests.Manifest = {
            "format_version": manifests.FORMAT_VERSION,
            "step": step,
            "eval_loss": eval_loss,
            "files": {},
        }
        self._folder = ExitStack()
        if self.world.is_main:
            target = files.atomic(Path(self._path(step))) if self.is_local else tempfile.TemporaryDirectory()
            scratch = Path(self._folder.enter_context(target))  # type: ignore[arg-type]
        # How far training may run ahead of the disk. On a CPU that memory is training's own.
        spare = total_memory(torch.device("cpu"), 1) // 8 if self.world.on_gpu else 0
        largest_file = _FILE_BYTES + 4 * max(shape.numel() for shape in backend.shapes.values())
        for tensors in gathered:
            self.wait(max(1, spare // largest_file))
            self._submit(self._write_file, scratch, tensors, manifest)
        if self.world.is_main:
            self._submit(self._publish, scratch, manifest)

    def _gather(self, backend: Backend) -> Iterator[dict[str, torch.Tensor]]:
        """Rank 0 gets one file's tensors at a time; the other ranks only take part."""
        tensors: dict[str, torch.Tensor] = {}
        size = 0
        for key, value in backend.state_dict():
            if self.world.is_main:
                tensors[key] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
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
                raise WriteFailed(
                    f"cannot write a checkpoint to {self.location}: {error}. Earlier ones are untouched."
                ) from None

        self._pending.append(self._writer.submit(guarded))

    def _write_file(self, scratch: Path, tensors: dict[str, torch.Tensor], manifest: dict[str, Any]) -> None:
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):
            raise JobFailed(f"the weights are not finite after step {manifest['step']}. Lower train.lr.")
        file = scratch / f"tensors-{len(manifest['files']):05d}.safetensors"
        scratch.mkdir(exist_ok=True)
        safetensors.torch.save_file(tensors, file)
        with file.open("rb") as written:
            entry = {
                "bytes": file.stat().st_size,
                "xxh3": manifests.digest(written),
                "tensors": list(tensors),
            }
        manifest["files"][file.name] = entry
        tensors.clear()
        if not self.is_local:
            self.fs.put_file(str(file), f"{self._path(manifest['step'])}/{file.name}")
            file.unlink()

    def _publish(self, scratch: Path, manifest: dict[str, Any]) -> None:
        if self.is_local:
            (scratch / manifests.NAME).write_bytes(manifests.encode(manifest))
            files.follow_umask(scratch)
            if (path := Path(self._path(manifest["step"]))).is_file():
                path.unlink()
        else:
            self.fs.pipe_file(f"{self._path(manifest['step'])}/{manifests.NAME}", manifests.encode(manifest))
        self._folder.close()
        self._prune(manifest["step"])

    def _prune(self, newest: int) -> None:
        losses = self._eval_losses(newest)
        best = [step for _, step in sorted((loss, step) for step, loss in losses.items() if loss is not None)]
        keep = {*list(losses)[: self.train.keep_last], *best[: self.train.keep_best]}
        for step in set(self._steps()) - keep:
            if self.is_local:
                _remove(Path(self._path(step)).rename(f"{self.root}/.step-{step}.removed"))
            else:
                self.fs.rm(self._path(step), recursive=True)

    def wait(self, leaving: int = 0) -> None:
        """Block until at most `leaving` writes are under way. A failed write is raised here."""
        while self._pending and (len(self._pending) > leaving or self._pending[0].done()):
            self._pending.popleft().result()

    def raise_if_failed(self) -> None:
        self.wait(len(self._pending))
