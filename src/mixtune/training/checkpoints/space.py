"""Disk space for checkpoints and the exported model."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from mixtune.config.training import Train
from mixtune.errors import UserError


def _free(folder: Path) -> float:
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else float("inf")  # Some mounted stores report no size.


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:,.1f} MB"


@dataclass(frozen=True)
class DiskSpace:
    run: Path
    checkpoints: Path | None  # None on an object store.
    export_bytes: int
    checkpoint_bytes: int

    @property
    def _shared(self) -> bool:
        return self.checkpoints is not None and self.checkpoints.stat().st_dev == self.run.stat().st_dev

    def check(self, train: Train, done: int, steps: int) -> None:
        """Refuse a run that is sure to fill the disk before its model is written."""
        saves = train.sure_checkpoints(done, steps)
        kept = peak = 0
        if self.checkpoints and saves:
            held = len(list(self.checkpoints.glob("step-*")))
            limit = train.most_checkpoints
            kept = max(0, min(saves, limit - held)) * self.checkpoint_bytes
            # The oldest is removed only once the new one is whole.
            peak = max(1, min(saves, limit + 1 - held)) * self.checkpoint_bytes
        needs = {self.run: max(kept + self.export_bytes, peak) if self._shared else self.export_bytes}
        if self.checkpoints and not self._shared:
            needs[self.checkpoints] = peak
        for folder, needed in needs.items():
            if (free := _free(folder)) < needed:
                fewer = ", lower train.keep_last or set train.checkpoint_every=0" if peak else ""
                raise UserError(
                    f"the disk of {folder} has {_size(free)} free, and this run needs {_size(needed)}: "
                    f"the model takes {_size(self.export_bytes)} and each checkpoint "
                    f"{_size(self.checkpoint_bytes)}. Free some space{fewer}, or use another disk."
                )

    def leaves_no_room_for_export(self) -> bool:
        """Whether the model fits now, and would not after one more checkpoint."""
        return self._shared and 0 <= _free(self.run) - self.export_bytes < self.checkpoint_bytes
