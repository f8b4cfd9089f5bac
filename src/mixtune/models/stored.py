"""A model's safetensors files as lazy tensors.

Those in FP8 or MXFP4 are dequantised here, as transformers can do that only all at once and in memory.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers.pytorch_utils import Conv1D
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from mixtune import files
from mixtune.errors import UserError
from mixtune.models import hub_kernels, lazy, quantize, tensor_files

Tensor = torch.Tensor


def tensors(
    name: str, commit: str | None, quantization: dict[str, Any] | None = None
) -> dict[str, torch.Tensor] | None:
    """By their names in the files, and not quantised. None if the model has only files of another kind."""

    def find(file: str, needed: bool = False) -> Any:
        return cached_file(name, file, revision=commit, _raise_exceptions_for_missing_entries=needed)

    paths = [find(SAFE_WEIGHTS_NAME)]
    if not paths[0]:
        if not (index := find(SAFE_WEIGHTS_INDEX_NAME)):
            return None
        paths = [find(file, True) for file in sorted({*files.read_json(Path(index))["weight_map"].values()})]
    # A memory-mapped file's pages would count as this process's memory until the whole file is closed.
    opened = [safetensors.safe_open(path, "pt", backend="pread") for path in paths]
    state = {key: _tensor(file, key) for file in opened for key in file.offset_keys()}
    if quantization and quantization.get("quant_method") in hub_kernels.WIDENED:
        return _dequantised(state, quantization)
    return quantize.widened(state)


def names(name: str, commit: str | None) -> list[str]:
    """The tensors' names, from local or cached files only."""
    for file in (SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME):
        with suppress(OSError, safetensors.SafetensorError):
            if path := cached_file(name, file, revision=commit, local_files_only=True):
                if file == SAFE_WEIGHTS_INDEX_NAME:
                    return list(files.read_json(Path(path))["weight_map"])
                return safetensors.safe_open(path, "pt", backend="pread").offset_keys()
    return []


def _tensor(file: Any, key: str) -> torch.Tensor:
    part = file.get_slice(key)
    return lazy.of(part.get_shape(), lambda: file.get_tensor(key), tensor_files.DTYPES[part.get_dtype()])


def model(skeleton: Any, state: dict[str, torch.Tensor], **options: Any) -> tuple[Any, Any]:
    """What `from_pretrained` gives for the class and config of `skeleton`, with lazy matrices."""
    if any(map(lazy.origin, state.values())) and any(isinstance(part, Conv1D) for part in skeleton.modules()):
        raise UserError(
            f"model.name: a quantised {type(skeleton).__name__} cannot be read. Name its original."
        )
    loaded, report = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, **options)
    loaded.name_or_path = loaded.config.name_or_path = skeleton.config.name_or_path
    for module in loaded.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = lazy.read(buffer)
    read_vectors(loaded)
    return loaded, report


def read_vectors(model: Any) -> None:
    """Load biases and norms eagerly: they are small, and models use them in many different ways."""
    for parameter in model.parameters():
        if parameter.ndim < 2:
            lazy.assign(parameter, lazy.read(parameter))


def _dequantised(state: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """`settings` is the checkpoint's `quantization_config`."""
    plain = {key: state[key] for key in state if not key.endswith(("activation_scale", "input_scale"))}
    for name in state:
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            plain[stem] = _from_mxfp4(plain.pop(name), plain.pop(f"{stem}_scales"))
        elif name.endswith("_scale_inv"):
            stem = name.removesuffix("_scale_inv")
            plain[stem] = _from_fp8(stem, state[stem], plain.pop(name), settings.get("weight_block_size"))
    if left := [name for name, value in plain.items() if value.is_floating_point() and value.itemsize == 1]:
        raise UserError(
            f"model.name: {left[0]} is in FP8, with no scale that mixtune knows. Name the original model."
        )
    return plain


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, outputs, groups, size = blocks.shape
    return lazy.of(
        (experts, groups * size * 2, outputs),
        lambda: convert_moe_packed_tensors(lazy.read(blocks), lazy.read(scales), dtype=torch.float32),
    )


def _from_fp8(name: str, codes: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    if not (codes.is_floating_point() and scales.is_floating_point()):
        raise UserError(
            f"model.name: {name} is packed in a way that mixtune cannot read. Name the original model."
        )

    def read() -> Tensor:
        factors = lazy.read(scales).float()
        for axis, size in zip((-2, -1), block or (), strict=False):
            if factors.ndim > 1:  # The last block may be partial.
                factors = factors.repeat_interleave(size, axis).narrow(axis, 0, codes.shape[axis])
        return lazy.read(codes).float() * factors

    return lazy.of(codes.shape, read)
