"""Direct preference optimisation (Rafailov et al., 2023)."""

import torch
import torch.nn.functional as F

from mixtune.training.micro_batches import MicroBatch
from mixtune.training.objectives import preference


class Objective(preference.Objective):
    def judge(self, gains: torch.Tensor, tags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        margins = self.setup.settings.beta * gains
        return -F.logsigmoid(margins), margins

    def heaviest_batch(self, seq_len: int, rows: int) -> MicroBatch:
        """Each side of a pair may be as long as a row."""
        return super().heaviest_batch(seq_len, max(2, rows))
