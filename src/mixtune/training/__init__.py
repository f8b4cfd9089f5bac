"""The loop, the loss, checkpoints, export and the backends."""
