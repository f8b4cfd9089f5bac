"""Weights that stay where they are stored until their values are needed, so that no host holds them all.

To transformers and peft a `Lazy` is a tensor. What they compute from lazy tensors alone, as when they stack
experts or merge an adapter, is lazy again. Where one meets a real tensor, as in a forward pass, it is read,
used and dropped.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Tensor = torch.Tensor
Read = Callable[[], Tensor]  # Its result must not be modified.

_HOST = torch.device("cpu")
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


@dataclass
class _Source:
    """Shared by a tensor and its `.data`, so that a change to one is a change to both."""

    read: Read
    origin: Any = None
    base: "_Source | None" = None  # Of a view.


class Lazy(Tensor):
    _source: _Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, source: _Source) -> "Lazy":
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=_HOST)
        tensor._source = source
        return tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            assign(self, value)

    def data_ptr(self) -> int:
        return id(self._source)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), torch.nn.Parameter(read(self).clone(), self.requires_grad))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = (args, kwargs or {})
        if function in _ALIASES:
            return Lazy(args[0], args[0]._source)
        # A random result must be the same at every reading.
        deterministic = torch.Tag.nondeterministic_seeded not in function.tags
        if function._schema.is_mutable and args and isinstance(args[0], Lazy):
            return _mutate(function, call, deterministic)
        tensors = [leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)]
        on_cpu = str(call[1].get("device") or "cpu") == "cpu"
        if deterministic and on_cpu and all(isinstance(leaf, Lazy) for leaf in tensors):
            try:
                shapes = _call(function, tree_map_only(Lazy, _on_meta, _without_device(call)))
            except RuntimeError:  # It needs the values, as `item` does.
                shapes = None
            if isinstance(shapes, Tensor | list | tuple):
                return _derived(function, call, shapes)
        return _call(function, tree_map_only(Lazy, read, call))


def _call(function: Any, call: Any) -> Any:
    return function(*call[0], **call[1])


def _without_device(call: Any) -> Any:
    return call[0], {name: value for name, value in call[1].items() if name != "device"}


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _defer_call(function: Any, call: Any, reading: Callable[[Read], Tensor]) -> Callable[[], Any]:
    """A function that makes the call later, on the values that its tensors have now."""

    def snapshot(tensor: Tensor) -> _Source:
        return _Source((tensor if isinstance(tensor, Lazy) else defer(tensor.clone()))._source.read)

    held = tree_map_only(Tensor, snapshot, call)
    return lambda: _call(function, tree_map_only(_Source, lambda source: reading(source.read), held))


@functools.lru_cache(maxsize=2)
def _read_once(read: Read) -> Tensor:
    return read()


def forget() -> None:
    """Drop the tensors that were kept while their parts were read."""
    _read_once.cache_clear()


def _derived(function: Any, call: Any, shapes: Any) -> Any:
    first = shapes if isinstance(shapes, Tensor) else shapes[0]
    base = call[0][0]._source if function.is_view else None
    # A stack of experts would otherwise be put together again for each of them.
    is_part = function.is_view and first.numel() < call[0][0].numel()
    result = _defer_call(function, call, _read_once if is_part else lambda read: read())
    if isinstance(shapes, Tensor):
        return Lazy(shapes, _Source(result, base=base))
    return type(shapes)(
        Lazy(shape, _Source(functools.partial(lambda at: result()[at], index), base=base))
        for index, shape in enumerate(shapes)
    )


def _changed_through_a_view() -> Tensor:
    raise RuntimeError("a part of this weight was changed while it was not in memory.")


def _mutate(function: Any, call: Any, repeats: bool) -> Tensor:
    target, *others = call[0]
    if function is torch.ops.aten.set_.source_Tensor and others[0] is target:  # As parametrizations do.
        return target
    viewed = target._source
    while viewed := viewed.base:  # Most are temporary, and are never read again.
        viewed.read = _changed_through_a_view
    result = _defer_call(lambda x, *args, **kwargs: function(x.clone(), *args, **kwargs), call, lambda f: f())
    target._source.read, target._source.origin = result if repeats else defer(result())._source.read, None
    return target


def of(shape: Any, read: Read, dtype: torch.dtype = torch.float32, origin: Any = None) -> Lazy:
    """`read` gives a contiguous tensor on the host. `origin` stays with it for as long as it is unchanged."""
    return Lazy(torch.empty(shape, dtype=dtype, device="meta"), _Source(read, origin))


def defer(tensor: Tensor) -> Lazy:
    """Wrap `tensor`, so that operations on it are lazy and take no memory yet."""
    kept = tensor.detach()
    return kept if isinstance(kept, Lazy) else Lazy(kept, _Source(lambda: kept))


def read(tensor: Tensor) -> Tensor:
    """The values of any tensor."""
    return tensor._source.read() if isinstance(tensor, Lazy) else tensor.detach()


def origin(tensor: Tensor) -> Any:
    return tensor._source.origin if isinstance(tensor, Lazy) else None


def assign(parameter: Tensor, value: Tensor) -> None:
    """`parameter.data = value`, where either may be lazy or on any device."""
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(value.detach(), parameter.requires_grad))


def settle(module: torch.nn.Module, device: torch.device | str = "cpu") -> Any:
    """Read the lazy weights of `module` onto `device`, one at a time."""
    for parameter in module.parameters():
        if isinstance(parameter, Lazy):
            assign(parameter, read(parameter).to(device).contiguous())
    forget()
    return module
