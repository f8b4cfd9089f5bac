"""The loop, its objectives and optimizers, the backends and checkpoints."""
