"""Count CPUs and GPUs, and keep jobs that run side by side off each other's GPUs."""

import itertools
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from mixtune import console


def gpu_count() -> int:
    # Importing torch takes seconds, so look for a driver first.
    if not (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")):
        return 0
    import torch

    return torch.cuda.device_count()


def visible_gpus() -> list[str]:
    count = gpu_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


def cpu_count(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The CPUs that this process may run on, within the quota of its cgroup and of every one above it."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    groups = [Path()]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[-1].lstrip("/")) for line in membership.read_text().splitlines()]
    for group in {parent for leaf in groups for parent in (leaf, *leaf.parents)}:
        version_2 = [cgroups / group / "cpu.max"]
        version_1 = [cgroups / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for paths in (version_2, version_1):
            with suppress(OSError, ValueError):  # No such file, or the quota is "max".
                quota, period = map(int, " ".join(path.read_text() for path in paths).split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


@contextmanager
def claim_gpus(gpus: Sequence[str], count: int) -> Iterator[list[str]]:
    """Hold `count` of `gpus`, waiting while this user's other jobs have them."""
    # Slurm numbers every job's GPUs from 0, so its jobs must not share locks.
    locks = Path(tempfile.gettempdir()) / f"mixtune-gpus-{os.getuid()}{os.environ.get('SLURM_JOB_ID', '')}"
    locks.mkdir(exist_ok=True)
    with ExitStack() as held:
        for attempt in itertools.count():
            claimed: list[str] = []
            with filelock.FileLock(locks / "claiming"):
                for gpu in gpus:
                    if len(claimed) < count:
                        with suppress(filelock.Timeout):
                            held.enter_context(filelock.FileLock(locks / gpu.replace("/", "_"), timeout=0))
                            claimed.append(gpu)
                if len(claimed) == count:
                    break
                held.close()
            if not attempt:
                console.notice(f"waiting for {count} GPU(s) that other mixtune jobs are using.")
            time.sleep(1)
        yield claimed
