"""A function that is given as such becomes a name that every process can import."""

import hashlib
import inspect
import io
import os
import pkgutil
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.data.store import cache
from mixtune.errors import UserError
from mixtune.imports import STORED_CODE

_NAMING = ("_target_", "transform")  # The keys that take a name. Any other takes a section with a `_target_`.


def named(value: Any, cache_dir: str, key: str = "") -> Any:
    """Overrides, with a name in the place of each function or class."""
    if isinstance(value, Mapping):
        return {name: named(item, cache_dir, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [named(item, cache_dir, key) for item in value]
    if not callable(value):
        return value
    if re.search(r"(^|[._])args(\.|$)", key):
        raise TypeError(f"{key}: arguments are plain values. Bind a function with functools.partial instead.")
    target = _imported_as(value) or _stored(value, cache_dir, key)
    return target if key.rpartition(".")[2] in _NAMING else {"_target_": target}


def _imported_as(function: Any) -> str | None:
    with suppress(AttributeError, ImportError, ValueError):
        name = f"{function.__module__}:{function.__qualname__}"
        if function.__module__ != "__main__" and pkgutil.resolve_name(name) is function:
            return name
    return None


def _stored(function: Any, cache_dir: str, key: str) -> str:
    import cloudpickle
    from datasets.fingerprint import Hasher

    modules: set[str] = set()  # A change to any of the user's changes what the function does.

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            modules.add(getattr(inspect.getmodule(value), "__name__", "__main__"))
            return super().reducer_override(value)

    try:
        Pickler(pickled := io.BytesIO()).dump(function)
        # A pickle has the cell's number and the like. This is the same after a restart, so a run can resume.
        folder = Path(os.path.expanduser(cache_dir), "given", Hasher.hash(function)).absolute()
    except Exception as error:  # Whatever it uses may refuse in its own way.
        raise UserError(
            f"{key}: this function cannot be sent to the job's processes ({error}). Have it make such "
            "objects itself, as in a class's __init__, or put it in a module."
        ) from None
    content = cloudpickle.dumps((sorted(modules - {"__main__"}), pickled.getvalue()))
    stored = [x for x in sorted(folder.glob(f"*{STORED_CODE}")) if x.stem == _digest(x.read_bytes())]
    file = stored[0] if stored else folder / f"{_digest(content)}{STORED_CODE}"
    if not stored:
        with cache.writable(cache_dir), files.atomic(file) as scratch:
            scratch.touch(0o600)  # It holds the values that it uses, among which may be a key.
            scratch.write_bytes(content)
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return f"{file}:{name.strip('<>')}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
