"""The model that is being trained, in the form that the engines of `generation/` take."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mixtune.models import quantize
from mixtune.training.backends.base import Backend

Weights = dict[str, torch.Tensor]


class LiveModel:
    """A copy of the module tree, which borrows the training's parameters while it is in use.

    It is made before an objective and a backend change the model. So it has the stock head and layers, and
    no hook of FSDP or DeepSpeed."""

    def __init__(self, model: Any) -> None:
        empty = {
            id(value): torch.nn.Parameter(torch.empty(value.shape, dtype=value.dtype, device="meta"), False)
            for value in model.parameters()
        }
        self.model = copy.deepcopy(model, empty).eval()
        self._places: dict[str, list[tuple[Any, str]]] = {}  # A tied tensor has several.
        names = {value: name for name, value in self.model.named_parameters()}
        for module in self.model.modules():
            for attribute, value in module.named_parameters(recurse=False):
                self._places.setdefault(names[value], []).append((module, attribute))

    @contextmanager
    def whole(
        self, backend: Backend, dtype: torch.dtype, keeps: bool = True, instead: Weights | None = None
    ) -> Iterator[Any]:
        """A collective. A tensor is copied only if it is sharded or of another type.

        Without `keeps`, a rank only sends its shards. `instead` has other values for some of them."""
        kept_in_fp32 = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        empty = dict(self.model.named_parameters())
        try:
            for name, value in backend.whole_weights():
                if keeps:
                    value = (instead or {}).get(name, value).to(backend.world.device)
                    is_cast = value.is_floating_point() and not any(part in name for part in kept_in_fp32)
                    self._put(name, torch.nn.Parameter(value.to(dtype) if is_cast else value, False))
            for module in self.model.modules() if keeps else ():
                for attribute, buffer in module.named_buffers(recurse=False):
                    setattr(module, attribute, buffer.to(backend.world.device))
                if isinstance(module, quantize.Linear):
                    module.compute_dtype = dtype
            yield self.model
        finally:
            for name, value in empty.items():
                self._put(name, value)

    def _put(self, name: str, value: torch.nn.Parameter) -> None:
        for module, attribute in self._places[name]:
            setattr(module, attribute, value)
