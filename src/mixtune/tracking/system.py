"""This machine's CPU, memory, disk, network and GPU use, as MLflow's own collectors measure it.

MLflow's monitor thread is not used, as it ends at the first failed request. The collectors under it are not
a documented interface.
"""

import contextlib
from typing import Any

from mlflow.system_metrics.metrics import cpu_monitor, disk_monitor, gpu_monitor, network_monitor


class SystemMonitor:
    def __init__(self) -> None:
        monitors = cpu_monitor.CPUMonitor, disk_monitor.DiskMonitor, network_monitor.NetworkMonitor
        self._monitors: list[Any] = [monitor() for monitor in monitors]
        with contextlib.suppress(ImportError, RuntimeError):  # No nvidia-ml-py, or no GPU.
            self._monitors.append(gpu_monitor.GPUMonitor())

    def sample(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for monitor in self._monitors:
            monitor.collect_metrics()
            values |= monitor.aggregate_metrics()
            monitor.clear_metrics()
        return values
