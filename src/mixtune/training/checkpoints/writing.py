"""Write one checkpoint from all ranks, through `torch.distributed.checkpoint`.

It decides which rank writes a piece that several hold, checks that the pieces make whole tensors, and tells
every rank of any rank's failure. The storage is ours, as its own keeps a pickle and no checksums.
"""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from mixtune import files
from mixtune.models import lazy, tensor_files
from mixtune.training.backends.base import WEIGHT, Shards
from mixtune.training.checkpoints import manifests

_FILE_BYTES = 2**30


class _Planner(dcp.DefaultSavePlanner):
    """Plans every tensor as flat, which DeepSpeed's shards need."""

    def __init__(self, pieces: Shards, shapes: dict[str, list[int]]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces, self._shapes = pieces, shapes

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, (start, values) in self._pieces.items():
            chunk = dcp.ChunkStorageMetadata(torch.Size([start]), torch.Size([values.numel()]))
            size = torch.Size([torch.Size(self._shapes[key]).numel()])
            data = TensorWriteData(chunk, dcp.metadata.TensorProperties(values.dtype), size)
            index = dcp.metadata.MetadataIndex(key, [start])
            if values.numel():
                items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)


@dataclasses.dataclass
class Writer(dcp.StorageWriter):
    fs: Any
    path: str
    is_local: bool
    manifest: manifests.Manifest
    pieces: Shards
    room: int  # Bytes of host memory that this rank may copy its pieces to.
    release: Callable[[], None]  # Called once training may change the pieces.
    _folder: ExitStack = dataclasses.field(default_factory=ExitStack)

    def save(self, group: Any) -> None:
        """A collective of `group`, if there is one. Raises the first error of any rank."""
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        planner = _Planner(self.pieces, self.manifest["shapes"])
        with self._folder:
            try:
                dcp.save({}, storage_writer=self, planner=planner, process_group=group, no_dist=not group)
            except dcp.CheckpointException as failed:
                raise next(iter(failed.failures.values()))[0] from None

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        self._scratch = self.path
        if self.is_local:
            self._scratch = str(self._folder.enter_context(files.atomic(Path(self.path))))
            os.mkdir(self._scratch)
        return [dataclasses.replace(plan, storage_data=(self._scratch, at)) for at, plan in enumerate(plans)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[Any]:
        folder, rank = plan.storage_data
        staged = {item.index.fqn: self.pieces[item.index.fqn].values for item in plan.items}
        if sum(value.nbytes for value in staged.values()) <= self.room:
            staged = {key: lazy.read(value).to("cpu", copy=True) for key, value in staged.items()}
            self.release()
        entries = {}
        for index, tensors in enumerate(_files(staged)):
            name = f"tensors-{rank:05d}-{index:05d}.safetensors"
            entries[name] = self._write_file(f"{folder}/{name}", tensors)
        self.release()
        for name in entries if self.is_local else ():
            files.sync(Path(folder, name))
        done: torch.futures.Future[Any] = torch.futures.Future()
        results = [WriteResult(dcp.metadata.MetadataIndex(name), 0, entry) for name, entry in entries.items()]
        done.set_result(results)
        return done

    def _write_file(self, path: str, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        digest, size, step = xxhash.xxh3_64(), 0, self.manifest["step"]
        checked = {key: tensor_files.finite(value, f"after step {step}") for key, value in tensors.items()}
        with self.fs.open(path, "wb") as file:
            for part in tensor_files.content(checked):
                file.write(part)
                digest.update(part)
                size += len(part)
        starts = [self.pieces[key].start for key in tensors]
        return {"bytes": size, "xxh3": digest.hexdigest(), "tensors": list(tensors), "starts": starts}

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        entries = {result.index.fqn: result.storage_data for of_rank in results for result in of_rank}
        manifest = manifests.encode(self.manifest | {"files": entries})
        self.fs.pipe_file(f"{self._scratch}/{manifests.NAME}", manifest)
        if self.is_local and os.path.isfile(self.path):
            os.unlink(self.path)
        self._folder.close()

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _files(tensors: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """The weights come first, so that an export reads few files."""
    held: dict[str, torch.Tensor] = {}
    size = 0
    for key in sorted(tensors, key=lambda key: not key.startswith(f"{WEIGHT}/")):
        held[key], size = tensors[key], size + tensors[key].nbytes
        if size >= _FILE_BYTES:
            yield held
            held, size = {}, 0
    if held:
        yield held
