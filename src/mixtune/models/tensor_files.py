"""Write safetensors files one tensor at a time, and read parts of them from any store.

The library's own writer needs all of a file's tensors in memory, and its reader a local file.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mixtune.errors import JobFailed
from mixtune.models import lazy

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def raw(tensor: torch.Tensor) -> memoryview:
    """The bytes of a tensor, which may be lazy or on any device."""
    return lazy.read(tensor).cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def content(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """The bytes of a file of `tensors`, each read only in its turn."""
    # The widest first, so that each is aligned for a reader that maps the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, value in ordered:
        start, end = end, end + value.nbytes
        entries[name] = {"dtype": _NAMES[value.dtype], "shape": value.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, value in ordered:
        yield raw(value)
    lazy.forget()


def finite(tensor: torch.Tensor, when: str) -> torch.Tensor:
    """A lazy `tensor` that raises when it is read, if it has NaN or an infinity."""

    def read() -> torch.Tensor:
        values = lazy.read(tensor).cpu().contiguous()
        if values.is_floating_point() and not values.sum().isfinite():
            raise JobFailed(f"the weights are not finite {when}. Lower train.lr.")
        return values

    return lazy.of(tensor.shape, read, tensor.dtype)


def header(fs: Any, path: str) -> tuple[dict[str, Any], int]:
    """A file's entries, as `content` writes them, and the offset from which their `data_offsets` count."""
    end = 8 + int.from_bytes(fs.cat_file(path, start=0, end=8), "little")
    return json.loads(fs.cat_file(path, start=8, end=end)), end
