"""The training loop, the optimizers, the backends and checkpoints."""
