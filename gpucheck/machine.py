"""This machine's Python, with mixtune and the carried wheels on its path, and its GPUs."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
_NEEDED = "torch transformers accelerate peft hydra omegaconf orjson zstandard psutil pyarrow rich xxhash"
_SHOWN = "torch triton transformers accelerate huggingface-hub peft trl liger-kernel"
_GB_FOR_A_CHECK = 18


def set_up(scratch: Path, wheels: Path) -> list[str]:
    """Set the path and the variables that all cases share. Returns the wheels that are used."""
    used = _unpack(wheels, scratch / "site")
    sys.path[:0] = path = [str(ROOT / "src"), str(scratch / "site")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, os.environ.get("PYTHONPATH")]))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    # Each case has a TMPDIR of its own, but what one has compiled is of use to the next.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch / "inductor"))
    from mixtune.launch.environment import library_defaults

    os.environ.update(library_defaults() | dict(os.environ))
    return used


def _unpack(wheels: Path, site: Path) -> list[str]:
    used = []
    for wheel in sorted(wheels.glob("*.whl")):
        from packaging import tags, utils

        if utils.parse_wheel_filename(wheel.name)[3].isdisjoint(tags.sys_tags()):
            print(f"{wheel.name} is for another Python or platform, and is not used.")
            continue
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        used.append(wheel.name)
    return used


def missing() -> list[str]:
    return [name for name in _NEEDED.split() if not importlib.util.find_spec(name)]


def has_driver() -> bool:
    return os.path.exists("/dev/nvidiactl")


def describe() -> dict[str, Any]:
    """It starts CUDA, so call it in a process of its own."""
    gpus = []
    if has_driver() or os.path.exists("/dev/kfd"):
        import torch

        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            gpus.append({"name": gpu.name, "memory_gb": gpu.total_memory / 2**30, "bf16": gpu.major >= 8})
    versions = {"python": platform.python_version()}
    for name in _SHOWN.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {"gpus": gpus, "cpus": len(os.sched_getaffinity(0)), "versions": versions}


def jobs(facts: dict[str, Any]) -> int:
    """Most of a check's time on a GPU goes to importing, compiling and saving, which overlap well."""
    if not facts["gpus"]:
        return min(2, facts["cpus"]) if facts["size"] == "toy" else 1
    return max(1, min(facts["cpus"] // 4, int(facts["gpus"][0]["memory_gb"] // _GB_FOR_A_CHECK)))


def preload(toy: bool) -> None:
    """Import once for all processes. Not with a GPU: a library might start CUDA, which a fork cannot use."""
    if toy:
        os.environ["OMP_NUM_THREADS"] = "1"
    modules = ["mixtune.cli", "mixtune.tasks.job", "mixtune.training.rank", "mixtune.training.backends.fsdp"]
    for module in [*modules, "gpucheck.stock", "gpucheck.peers", "peft"]:
        importlib.import_module(module)
    importlib.import_module("mixtune.tasks.preload").load_transformers()
