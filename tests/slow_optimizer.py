"""Lets a test decide how long a run lasts, without changing its result."""

import time
from pathlib import Path

import torch


class Waiting(torch.optim.AdamW):
    """Each step takes a second while `file` exists."""

    def __init__(self, params, file, **options):
        super().__init__(params, **options)
        self._file = Path(file)

    def step(self, closure=None):
        time.sleep(self._file.exists())
        return super().step(closure)
