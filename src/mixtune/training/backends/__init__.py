"""A backend spreads the model over the ranks. Each is a folder here, and has a YAML file in conf/backend/.

<name>/__init__.py   a subclass of `BackendConfig`: its keys, and what it cannot do
<name>/backend.py    a subclass of `base.Backend`, and `create`, which names it
<name>/memory.py     `state`, its formula in the memory estimate
"""

from typing import Any

from mixtune.config.keys import key


def offload_key() -> Any:
    return key(False, "Keep optimizer state in host memory.")
