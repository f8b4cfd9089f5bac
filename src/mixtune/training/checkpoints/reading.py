"""Read the tensors of a checkpoint, or any slice of them, whichever ranks wrote it."""

import functools
import math
from typing import Any, NamedTuple

import fsspec
import torch

from mixtune.errors import JobFailed, UserError
from mixtune.models import lazy, tensor_files
from mixtune.training.backends.base import WEIGHT
from mixtune.training.checkpoints import manifests

_READ_BYTES = 2**26


class _Stored(NamedTuple):
    """A piece in a file."""

    path: str
    offset: int
    start: int
    count: int  # type: ignore[assignment]
    dtype: torch.dtype


class Reader:
    def __init__(self, fs: Any, folder: str, manifest: manifests.Manifest) -> None:
        self._fs, self._pieces = fs, dict[str, list[_Stored]]()
        self.shapes: dict[str, torch.Size] = {}
        for name, entry in manifest["files"].items():
            header, data_at = tensor_files.header(fs, path := f"{folder}/{name}")
            starts = entry.get("starts") or [0] * len(entry["tensors"])  # In version 1 each tensor is whole.
            for key, start in zip(entry["tensors"], starts, strict=True):
                info = header[key]
                offset, dtype = data_at + info["data_offsets"][0], tensor_files.DTYPES[info["dtype"]]
                piece = _Stored(path, offset, start, math.prod(info["shape"]), dtype)
                self._pieces.setdefault(key, []).append(piece)
                self.shapes[key] = torch.Size(manifest.get("shapes", {}).get(key, info["shape"]))

    def take_for(self, key: str, other: str) -> None:
        """If there is no tensor `key`, make it an alias of `other`."""
        if key not in self.shapes and other in self.shapes:
            self.shapes[key], self._pieces[key] = self.shapes[other], self._pieces[other]

    def stretch(self, key: str, start: int, count: int) -> torch.Tensor:
        """`count` values of the flattened tensor, from `start` on."""
        values = torch.empty(count, dtype=self._pieces[key][0].dtype)
        target, width = values.view(torch.uint8).numpy().data, values.itemsize
        for piece in self._pieces[key]:
            end = width * min(start + count, piece.start + piece.count)
            for at in range(width * max(start, piece.start), end, _READ_BYTES):
                size, offset = min(_READ_BYTES, end - at), piece.offset + at - width * piece.start
                data = self._fs.cat_file(piece.path, start=offset, end=offset + size)
                target[at - width * start :][:size] = data
        return values

    def whole(self, key: str) -> torch.Tensor:
        return self.stretch(key, 0, self.shapes[key].numel()).view(self.shapes[key])


def weights(checkpoint: str) -> dict[str, torch.Tensor]:
    """The trained parameters, lazy and by name, from a checkpoint's folder or URL."""
    fs, folder = fsspec.url_to_fs(checkpoint, use_listings_cache=False)
    location, _, name = folder.rpartition("/")
    if not fs.exists(folder):
        others = sorted(path.rpartition("/")[2] for path in fs.glob(f"{location}/step-*"))
        raise UserError(f"there is no checkpoint {checkpoint}. That run has: {', '.join(others) or 'none'}.")
    try:
        manifest = manifests.read(fs, folder, int(name.removeprefix("step-")))
        wanted = {
            file: entry
            for file, entry in manifest["files"].items()
            if any(key.startswith(f"{WEIGHT}/") for key in entry["tensors"])
        }
        manifests.check_files(fs, folder, manifest, wanted)
    except manifests.Damaged as damage:
        raise JobFailed(f"checkpoint {checkpoint} is damaged ({damage}).") from None
    reader = Reader(fs, folder, manifest | {"files": wanted})
    return {
        key.partition("/")[2]: lazy.of(shape, functools.partial(reader.whole, key))
        for key, shape in reader.shapes.items()
        if key.startswith(f"{WEIGHT}/")
    }
