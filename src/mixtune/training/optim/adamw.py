"""AdamW (Loshchilov and Hutter, 2019), with torch's fused kernel."""

import torch

from mixtune.config.training import Train
from mixtune.training.optim import NamedParameters

STATE = ("exp_avg", "exp_avg_sq")


def build(named_parameters: NamedParameters, train: Train) -> torch.optim.Optimizer:
    """Biases and norms get no weight decay."""
    parameters = [value for _, value in named_parameters]
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]], train.lr, betas=(0.9, 0.999), eps=1e-8, fused=True
    )
