"""The host's memory allocator, for a process that runs a model."""

import ctypes
import sys

import torch

_LARGE_LAYER, _MMAP_THRESHOLD = 2**26, 2**22


def tune(device: torch.device, layer_bytes: int) -> None:
    """glibc maps each large tensor afresh and unmaps it when freed, so a step faults in all of its memory."""
    if sys.platform != "linux" or not (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        return
    m_trim_threshold, m_mmap_threshold, m_mmap_max = -1, -3, -4
    if layer_bytes > _LARGE_LAYER:
        # Memory that is kept fragments, to several times what such a model needs.
        mallopt(m_mmap_threshold, _MMAP_THRESHOLD)
    elif device.type == "cpu":
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, -1)
