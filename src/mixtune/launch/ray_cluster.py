"""Join a Ray cluster, or start a local one."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mixtune.errors import UserError


def start_ray(address: str | None, cpus: int, stack: ExitStack, key: str, show_logs: bool = True) -> None:
    """Join the cluster at `address`, or start one that talks to this machine only, until `stack` closes.

    Call it before importing Ray. `key` is the config key that gave the address.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options: dict[str, Any] = {"address": address}
    before = dict(os.environ)
    if not address:
        # Even with usage statistics off, a new cluster asks the clouds' metadata services where it runs,
        # unless its home folder describes it. And it listens on every interface unless it is told not to.
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="mixtune-ray-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # Ray would put a new token in that home, where workers, which get the real one, cannot find it.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        options = {"address": "local", "num_cpus": cpus, "include_dashboard": False}
        options["runtime_env"] = {"env_vars": {"HOME": os.path.expanduser("~")}}
        os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            ray.init(logging_level=logging.ERROR, log_to_driver=show_logs, **options)
    except ConnectionError as error:
        raise UserError(f"{key}: no Ray cluster answers at {address} ({error}).") from None
    finally:
        for name in ("HOME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            os.environ.pop(name, None)
            os.environ.update({name: before[name]} if name in before else {})
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray took it over.
